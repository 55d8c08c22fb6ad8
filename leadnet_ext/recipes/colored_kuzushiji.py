"""The ``colored-kuzushiji`` procedure (section 5.3): characters whose colour misleads."""

from dataclasses import replace
from typing import Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from leadnet_ext.data import DataError, Dataset, choose_preprocessing, dataset_from_arrays
from leadnet_ext.data.dataset import rows_by_split
from leadnet_ext.data.layouts.array_files import GROUP_KEY
from leadnet_ext.data.splits import shuffled
from leadnet_ext.nn import Head
from leadnet_ext.recipes.stages import save_figure
from leadnet_ext.training import Config, Progress, Run, encode_rows, load_model
from leadnet_ext.training.experiment import Experiment, Results
from leadnet_ext.training.run_data import decode, open_section, resumed
from leadnet_ext.training.settings import Section
from leadnet_ext.training.storage import write_arrays

_DRAWN_CLASSES, _DRAWN_ROWS = 5, 60


class ColorsSection(Section):
    plan: Literal["DrawClass", "DrawTask"] = "DrawClass"
    std: NonNegativeFloat = 0.001
    candidates: PositiveInt = 3
    base_classes: PositiveInt = 30
    val_classes: PositiveInt = 7
    images_per_class: PositiveInt = 1000


class ColoredKuzushijiConfig(Config):
    procedure: str = "colored-kuzushiji"
    colors: ColorsSection = ColorsSection()


def _grey_rows(
    config: ColoredKuzushijiConfig, progress: Progress | None
) -> tuple[np.ndarray, np.ndarray]:
    """Images ``[R, S, S, 1]`` and their characters: distinct ones, class by class."""
    source = open_section(config.data)
    if source.kind != "images" or len(source.labels.columns) != 1:
        raise DataError(
            f"colored-kuzushiji takes images with one label column, but {config.data.path} holds "
            f"{source.kind} labelled by {', '.join(source.labels.columns)}"
        )
    store = decode(source, choose_preprocessing(source, channels=1), progress)
    codes = source.labels.codes[:, 0].numpy()
    rows = np.sort(np.unique(store.digests.numpy(), return_index=True)[1])
    rows = rows[shuffled(len(rows), config.data.split_seed)]
    limit = config.colors.images_per_class
    rows = np.concatenate([rows[codes[rows] == code][:limit] for code in range(codes.max() + 1)])
    return store[rows].movedim(1, -1).numpy(), np.array(source.labels.names())[rows]


def colored_arrays(
    grey: np.ndarray, characters: np.ndarray, colors: ColorsSection, seed: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The arrays of an npz data set, and each row's candidate colour. Rows come class by class.

    A class's images take its candidate colours in turn. Those of base classes lie in 0..0.5, and
    the others in 0.5..1. Under DrawTask a candidate is a group, so an episode keeps to one.
    """
    names, first, code = np.unique(characters, return_index=True, return_inverse=True)
    n_test = len(names) - colors.base_classes - colors.val_classes
    if n_test < 2:
        raise DataError(
            f"colors.base_classes ({colors.base_classes}) and colors.val_classes "
            f"({colors.val_classes}) leave too few of the {len(names)} classes to test on"
        )
    splits = np.repeat(["train", "val", "test"], [colors.base_classes, colors.val_classes, n_test])
    splits = splits[shuffled(len(names), seed)]
    random = np.random.default_rng(seed)
    palette = (
        random.random((len(names), colors.candidates, 3)) + (splits != "train")[:, None, None]
    ) / 2
    candidate = (np.arange(len(code)) - first[code]) % colors.candidates
    ink = random.normal(palette[code, candidate], colors.std).clip(0, 1).astype(np.float32)
    arrays = {
        "images": np.rint(grey * ink[:, None, None]).astype(np.uint8),
        "character": characters,
        "split": splits[code],
    }
    return arrays | ({GROUP_KEY: candidate} if colors.plan == "DrawTask" else {}), candidate


def _dataset(arrays: dict[str, np.ndarray]) -> Dataset:
    """What ``open_dataset`` makes of these arrays once they are saved."""
    labels = {"character": arrays["character"]}
    dataset = dataset_from_arrays(
        arrays["images"], labels, splits=rows_by_split(arrays["split"].tolist())
    )
    if GROUP_KEY not in arrays:
        return dataset
    return replace(dataset, labels=dataset.labels.grouped(arrays[GROUP_KEY]))


def _draw(experiment: Experiment, run: Run, candidate: np.ndarray) -> None:
    """Figure 6: a few novel characters in each of LeadNet's spaces, and in ProtoNet's."""
    from leadnet_ext.training.figures import attribute_spaces  # scikit-learn is slow to import.

    codes, rows = experiment.dataset.labels.codes[:, 0], experiment.splits["test"]
    rows = torch.cat(
        [rows[codes[rows] == c][:_DRAWN_ROWS] for c in codes[rows].unique()[:_DRAWN_CLASSES]]
    )
    spaces: dict[str, Tensor] = {}
    for name, path in (("LeadNet", run.model_path), ("ProtoNet", run.protonet_path)):
        if path.exists():
            model = load_model(path, experiment.device).model
            own = cast(Head, model.head).spaces(
                encode_rows(model.backbone, experiment.inputs, rows)
            )
            for index, space in enumerate(own.unbind(1)):
                spaces[name + f", space {index}" * (own.shape[1] > 1)] = space
    columns = {
        "character": [f"class {code}" for code in codes[rows].tolist()],
        "ink": [f"its class's colour {index + 1}" for index in candidate[rows]],
    }
    width = max(space.shape[1] for space in spaces.values())
    padded = torch.stack(
        [F.pad(space, (0, width - space.shape[1])) for space in spaces.values()], 1
    )
    save_figure(attribute_spaces(padded, columns, list(spaces)), run.picture_path)


def run_colored_kuzushiji(
    config: ColoredKuzushijiConfig,
    run: Run,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Results:
    grey, characters = _grey_rows(config, progress)
    arrays, candidate = colored_arrays(grey, characters, config.colors, config.data.split_seed)
    experiment = Experiment(
        config, _dataset(arrays), beginning=resumed(run, overwrite), progress=progress
    )

    def illustrate(results: Results) -> Results:
        write_arrays(run.data_path, arrays)
        _draw(experiment, run, candidate)
        return results

    return experiment.complete(run, overwrite, illustrate)
