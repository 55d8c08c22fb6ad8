"""The ``omniglot`` procedure: the episodic one, split by alphabet, then the official runs."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt
from torch import Tensor

from leadnet_ext.data import DataError, Dataset
from leadnet_ext.data.dataset import rows_by_split
from leadnet_ext.data.splits import shuffled
from leadnet_ext.data.stored_arrays import arrays_in
from leadnet_ext.recipes.omniglot_runs import OfficialRuns
from leadnet_ext.training import Config, Inputs, Progress, Run, load_model
from leadnet_ext.training.experiment import Experiment, Results
from leadnet_ext.training.run_data import decode, open_section, resumed
from leadnet_ext.training.run_evaluation import evaluate_saved
from leadnet_ext.training.settings import Section

_FOLDERS = ("images_background", "images_evaluation")
_RUNS = "omniglot_runs.npz"


class OmniglotSection(Section):
    val_alphabets: PositiveInt = 4
    runs: str | None = None


class OmniglotConfig(Config):
    procedure: str = "omniglot"
    omniglot: OmniglotSection = OmniglotSection()


def _alphabets(path: Path, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each row's alphabet, and which of ``_FOLDERS`` it belongs in."""
    if path.is_dir():
        parts = [(*Path(name).parts, "", "") for name in dataset.labels.names()]
        return np.array([part[1] for part in parts]), np.array([part[0] for part in parts])
    arrays = arrays_in(path) if path.suffix.lower() == ".npz" else {}
    characters = (len(dataset.labels.classes[0]),)
    if not all(
        key in arrays and arrays[key].shape == characters for key in ("alphabet", "background")
    ):
        raise DataError(
            f"{path} is not Omniglot: expected a folder that holds {' and '.join(_FOLDERS)}, or "
            "an npz file with x [characters, drawings, H, W] and, for each character, alphabet "
            "and background"
        )
    character = dataset.labels.codes[:, 0].numpy()
    return arrays["alphabet"].load()[character], np.where(
        arrays["background"].load()[character], *_FOLDERS
    )


def split_by_alphabet(config: OmniglotConfig, dataset: Dataset) -> dict[str, Tensor]:
    """Test on the evaluation alphabets, and validate on a few whole background ones."""
    alphabet, folder = _alphabets(Path(str(config.data.path)), dataset)
    background, evaluation = (folder == name for name in _FOLDERS)
    if not evaluation.any():
        raise DataError(f"{config.data.path} has no evaluation alphabets to test on")
    names, wanted = np.unique(alphabet[background]), config.omniglot.val_alphabets
    if wanted >= len(names):
        raise DataError(
            f"omniglot.val_alphabets is {wanted}, which leaves none of the {len(names)} "
            "background alphabets to train on"
        )
    held_out = np.isin(alphabet, names[shuffled(len(names), config.data.split_seed)[:wanted]])
    conditions = [evaluation, background & held_out, background]
    return rows_by_split(np.select(conditions, ["test", "val", "train"], "").tolist())


def _runs_path(config: OmniglotConfig) -> Path | None:
    if config.omniglot.runs is not None:
        return Path(config.omniglot.runs)
    if config.data.path is not None and (path := Path(config.data.path).parent / _RUNS).is_file():
        return path
    return None


def omniglot_experiment(config: OmniglotConfig, **options: Any) -> Experiment:
    """``options`` are those of ``Experiment``."""
    if config.data.path is not None and (path := Path(config.data.path)).is_dir():
        if missing := [name for name in _FOLDERS if not (path / name).is_dir()]:
            raise DataError(f"{path} is not Omniglot: it has no folder {missing[0]}")
        config = config.with_defaults({"data": {"label_columns": ["subfolder"]}})
    dataset = open_section(config.data)
    return Experiment(config, dataset, splits=split_by_alphabet(config, dataset), **options)


def run_omniglot(
    config: OmniglotConfig, run: Run, *, overwrite: bool = False, progress: Progress | None = None
) -> Results:
    """The official runs have no part in training or selection, but are checked before either."""
    official = None if (path := _runs_path(config)) is None else OfficialRuns(path)
    experiment = omniglot_experiment(config, beginning=resumed(run, overwrite), progress=progress)

    def test_on_runs(results: Results) -> Results:
        if official is None:
            return results
        trained = load_model(run.path, experiment.device)
        assert trained.preprocessing is not None
        store = decode(official.dataset, trained.preprocessing, progress)
        inputs = Inputs(store, trained.preprocessing, trained.augmentation)
        evaluation = evaluate_saved(run, trained, inputs, official, official.count, progress)
        return evaluation.added_to(results, "runs")

    return experiment.complete(run, overwrite, test_on_runs)
