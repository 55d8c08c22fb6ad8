"""Section 5.4: each image is labelled by its digit or by its colour, and nobody says which."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from leadnet_ext.data import EpisodeSampler, Labels, RowStore, choose_preprocessing, split_dataset
from leadnet_ext.nn.mixed_options import MIXED_MINUS, MIXED_PAPER
from leadnet_ext.recipes.matching import best_matching
from leadnet_ext.recipes.stages import ModelChoice, Objective, save_figure, train_stage
from leadnet_ext.training import (
    AttributeModel,
    BaseConfig,
    Inputs,
    Progress,
    Run,
    Schedule,
    distributed,
    encode_rows,
    load_attribute_model,
)
from leadnet_ext.training.config import DataSection
from leadnet_ext.training.inputs import Encoder
from leadnet_ext.training.pretraining import ClassificationLoss
from leadnet_ext.training.run_data import decode, open_section
from leadnet_ext.training.seeding import derive_seed, seeded

logger = logging.getLogger(__name__)

INKS = {
    "red": (1, 0, 0),
    "yellow": (1, 1, 0),
    "lime": (0, 1, 0),
    "cyan": (0, 1, 1),
    "blue": (0, 0, 1),
    "magenta": (1, 0, 1),
}
_ATTRIBUTES = ("color", "digit")
_PRESETS = {"default": {}, "paper": MIXED_PAPER, "minus": MIXED_MINUS}
_PROTOTYPE_SHOTS, _PICTURED = 128, 600


class MixedModelChoice(ModelChoice):
    backbone: str = "conv3"
    preset: Literal["default", "paper", "minus"] = "default"
    n_attributes: int = Field(default=2, ge=len(_ATTRIBUTES))


class MixedSchedule(Schedule):
    steps: PositiveInt = 1000
    n_shot: PositiveInt = 8
    n_query: PositiveInt = 8


class ColoredDigitsConfig(BaseConfig):
    procedure: str = "colored-digits"
    baselines: bool = True
    data: DataSection = DataSection()
    model: MixedModelChoice = MixedModelChoice()
    train: MixedSchedule = MixedSchedule()


@dataclass(frozen=True)
class Inked:
    """Grey images, each in its own ink."""

    store: RowStore
    ink: Tensor  # [R, 3] of 0 and 1

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.store[rows] * self.ink[rows][..., None, None]


class ColoredDigits:
    """Construction checks the recipe and the data, and writes nothing.

    Training and validation see only `labels`, one for each image. `truth` serves the test.
    """

    def __init__(self, config: ColoredDigitsConfig, progress: Progress | None) -> None:
        self.config, self.progress = config, progress
        self.device = distributed.select_device(config.runtime.device)
        dataset = open_section(config.data)
        if dataset.kind != "images" or len(dataset.labels.columns) != 1:
            raise ValueError(
                f"colored-digits needs images with one label column, such as MNIST; got {dataset}"
            )
        grey = choose_preprocessing(dataset, channels=1)
        self.store = decode(dataset, grey, progress)
        data = config.data
        self.splits = split_dataset(
            dataset, self.store, by="row", fractions=data.fractions, seed=data.split_seed
        )
        for note in self.splits.notes:
            logger.info(note)
        with seeded(derive_seed(data.split_seed, "inks")):
            colour, shown = (torch.randint(n, (len(dataset),)) for n in (len(INKS), 2))
        self.truth = torch.stack([colour, len(INKS) + dataset.labels.codes[:, 0]], 1)
        names = (*INKS, *dataset.labels.classes[0])
        self.labels = Labels(self.truth.gather(1, shown[:, None]), ("label",), (names,))
        preprocessing = replace(grey, channels=3, mean=[0.0], std=[0.5])
        ink = torch.tensor(list(INKS.values()), dtype=torch.uint8)[colour]
        self.inputs = Inputs(Inked(self.store, ink), preprocessing)
        self.sampler = EpisodeSampler(
            self.labels,
            len(names),
            config.train.n_shot,
            config.train.n_query,
            rows=self.splits["train"],
            seed=derive_seed(config.seed, "episodes"),
        )
        head = _PRESETS[config.model.preset] | config.model.head_config | {"n_labels": len(names)}
        with seeded(derive_seed(config.seed, "weights")):
            self.model = AttributeModel(
                preprocessing, config.model.backbone_spec, "mixed", head, list(names)
            ).to(self.device)

    def train(self, run: Run) -> dict[str, Any]:
        config, train = self.config, self.config.train
        untrained = copy.deepcopy(self.model.backbone)
        encoder = Encoder(self.model.backbone, self.inputs, config.runtime, self.device)

        def loss(step: int) -> Tensor:
            task = self.sampler.batch(step * distributed.world_size() + distributed.rank())
            rows, classes = torch.cat([task.support, task.query], 1), task.classes[0]
            support, query = encoder(rows).split([task.support.shape[1], task.query.shape[1]], 1)
            labels = (classes[y].to(self.device) for y in (task.support_labels, task.query_labels))
            return self.model.head.loss(support, next(labels), query, next(labels))

        def validate() -> float:
            self._remember()
            return self._explained(lambda rows: self._predict(self.model, rows))

        context = config, run, self.progress
        score = train_stage("leadnet", Objective(self.model, loss), train, validate, *context)
        metrics, baseline = {"leadnet_val": score}, None
        if config.baselines:
            supervised = ClassificationLoss(
                Encoder(untrained, self.inputs, config.runtime, self.device),
                self.labels,
                self.splits["train"],
                self.sampler.n_way * (train.n_shot + train.n_query),
                config.seed,
            )

            def baseline(rows: Tensor) -> Tensor:
                features = encode_rows(untrained, self.inputs, rows)
                return supervised.classifier(features).argmax(-1, keepdim=True).cpu()

            metrics["baseline_val"] = train_stage(
                "baseline", supervised, train, lambda: self._explained(baseline), *context
            )
        return distributed.on_rank_zero(lambda: run.finish(self._test(run, baseline, metrics)))

    def _predict(self, model: AttributeModel, rows: Tensor) -> Tensor:
        return model.head.predict(encode_rows(model.backbone, self.inputs, rows)).cpu()

    def _remember(self) -> None:
        rows = self.splits["train"]
        labels = self.labels.codes[rows, 0]
        rows = torch.cat([rows[labels == y][:_PROTOTYPE_SHOTS] for y in labels.unique()])
        features = encode_rows(self.model.backbone, self.inputs, rows)
        self.model.head.remember(features, self.labels.codes[rows, 0].to(self.device))

    def _explained(self, predict: Callable[[Tensor], Tensor]) -> float:
        """The percentage of validation images whose one label is among the predictions."""
        rows = self.splits["val"]
        return 100 * float((predict(rows) == self.labels.codes[rows]).any(-1).double().mean())

    def _accuracy(self, predicted: Tensor, rows: Tensor) -> Tensor:
        """Of each prediction `[R, C]` as the colour and as the digit: `[2, C]`, in percent."""
        return 100 * (self.truth[rows].unsqueeze(-1) == predicted.unsqueeze(-2)).double().mean(0)

    @torch.no_grad()
    def _test(self, run: Run, baseline: Any, validation: dict[str, float]) -> dict[str, Any]:
        """Of the saved file. Validation rows settle which space is scored as which attribute."""
        from leadnet_ext.training.figures import attribute_spaces

        self.model.save(run.model_path)
        model = load_attribute_model(run.model_path, self.device)
        val, test, names = self.splits["val"], self.splits["test"], self.labels.classes[0]
        spaces = best_matching(self._accuracy(self._predict(model, val), val))
        accuracy = self._accuracy(self._predict(model, test), test)
        metrics = {name: float(accuracy[a, spaces[a]]) for a, name in enumerate(_ATTRIBUTES)}
        if baseline is not None:
            accuracy = self._accuracy(baseline(test), test)
            metrics |= {f"baseline_{n}": float(accuracy[a]) for a, n in enumerate(_ATTRIBUTES)}

        owned = [[names[y] for y in space.nonzero()[:, 0]] for space in model.head.offered.T.cpu()]
        rows = test[:: max(1, len(test) // _PICTURED)]
        figure = attribute_spaces(
            model.head.spaces(encode_rows(model.backbone, self.inputs, rows)),
            {n: [names[y] for y in self.truth[rows, a]] for a, n in enumerate(_ATTRIBUTES)},
            [f"space {space}: {len(labels)} labels" for space, labels in enumerate(owned)],
        )
        save_figure(figure, run.picture_path)
        return {"metrics": metrics | validation, "labels_of_spaces": owned}


def run_colored_digits(
    config: ColoredDigitsConfig,
    run: Run,
    *,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> dict[str, Any]:
    experiment = ColoredDigits(config, progress)
    with run.writing(config, fingerprint=experiment.store.fingerprint, overwrite=overwrite):
        return experiment.train(run)
