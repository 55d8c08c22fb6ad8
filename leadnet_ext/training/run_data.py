"""The data of a run: opened and split for training, and reopened for evaluation."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leadnet_ext.data import (
    Dataset,
    EpisodeSampler,
    Preprocessing,
    RowStore,
    cache_rows,
    open_dataset,
)
from leadnet_ext.training import distributed
from leadnet_ext.training.config import DataSection, EpisodeSection, TrainSection
from leadnet_ext.training.inputs import Inputs
from leadnet_ext.training.loop import Progress
from leadnet_ext.training.model_file import TrainedModel, load_model
from leadnet_ext.training.run import Run
from leadnet_ext.training.storage import read_tensors, write_tensors

logger = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
_KIND = "record of splits"
_NAMED_SKIPS = 4


def open_section(section: DataSection) -> Dataset:
    if section.path is None:
        raise ValueError("no data: pass --data PATH, or set data.path in the recipe")
    dataset = open_dataset(
        **section.model_dump(include={"path", "label_columns", "path_column", "images", "bgr"})
    )
    for note in dataset.notes:
        logger.info(note)
    return dataset


def decode(dataset: Dataset, preprocessing: Preprocessing, progress: Progress | None) -> RowStore:
    return cache_rows(dataset, preprocessing, progress=progress and partial(progress, "Decoding"))


def episode_sampler(
    dataset: Dataset,
    name: str,
    rows: Tensor,
    sizes: EpisodeSection | TrainSection,
    **options: Any,
) -> EpisodeSampler:
    """A sampler whose errors and omissions say which rows, ``name``, they are about."""
    try:
        sampler = EpisodeSampler(
            dataset.labels, sizes.n_way, sizes.n_shot, sizes.n_query, rows=rows, **options
        )
    except ValueError as error:
        raise type(error)(f"in the {name} rows, {error}") from None
    if skipped := sampler.skipped:
        more = f"; and {len(skipped) - _NAMED_SKIPS} more" * (len(skipped) > _NAMED_SKIPS)
        logger.warning(
            f"Too small for {name} episodes, left out: {'; '.join(skipped[:_NAMED_SKIPS])}{more}"
        )
    return sampler


def save_splits(run: Run, splits: dict[str, Tensor], store: RowStore) -> None:
    """The rows of each split, and a hash of each row that shaped the model."""
    seen = store.digests[torch.cat([splits["train"], splits["val"]])]
    write_tensors(run.splits_path, _KIND, {**splits, "seen": seen}, {})


@dataclass(frozen=True)
class Beginning:
    """What a resumed run keeps from its start, whatever a new run would choose today."""

    ranks: int
    fingerprint: str
    splits: dict[str, Tensor]

    @classmethod
    def of(cls, run: Run) -> "Beginning | None":
        if not (run.has_checkpoints and run.splits_path.exists()):
            return None
        record, (saved, _) = run.record(), read_tensors(run.splits_path, _KIND)
        return cls(record["ranks"], record["fingerprint"], {name: saved[name] for name in SPLITS})


def resumed(run: Run, overwrite: bool) -> Beginning | None:
    """How ``run`` began, if it is being resumed. Every rank gets the answer."""
    return None if overwrite else distributed.on_rank_zero(lambda: Beginning.of(run))


@dataclass(frozen=True)
class Selection:
    """Some rows of a data set, read as a trained model expects them."""

    dataset: Dataset
    inputs: Inputs
    rows: Tensor


def select_rows(
    run: Run | str | Path,
    data: str | Path | Dataset | None = None,
    *,
    split: str = "test",
    trained: TrainedModel | None = None,
    progress: Progress | None = None,
    **layout: Any,
) -> Selection:
    """A split of the run's own data, or of other ``data``; ``split="all"`` is every row.

    Other data with no splits of its own is taken whole. Its ``"test"`` leaves out rows identical
    to any that the run trained or validated on. ``layout`` holds keywords of ``open_dataset``.
    """
    if split not in (*SPLITS, "all"):
        raise ValueError(f"split must be train, val, test or all, got {split!r}")
    run = run if isinstance(run, Run) else Run(run)
    trained = trained or load_model(run.path)
    if trained.preprocessing is None:
        raise ValueError(f"the model of {run.path} holds no preprocessing")
    if isinstance(data, Dataset):
        dataset = data
    else:
        section = run.data()
        if data is not None and str(Path(data).resolve()) != run.config().data.path:
            section = DataSection(path=str(data))
        dataset = open_section(section.model_copy(update=layout))
    store = decode(dataset, trained.preprocessing, progress)
    inputs = Inputs(store, trained.preprocessing, trained.augmentation)
    rows = torch.arange(len(dataset))
    if split == "all":
        return Selection(dataset, inputs, rows)
    saved, _ = read_tensors(run.splits_path, _KIND)
    if store.fingerprint == run.record()["fingerprint"]:
        return Selection(dataset, inputs, saved[split])
    if data is None and not layout:
        raise ValueError(
            f"{section.path} has changed since the run. Name it with --data to use the rows "
            "that the run has not seen"
        )
    if dataset.splits and split not in dataset.splits:
        raise ValueError(
            f"the data has no {split} split: choose all or {' or '.join(dataset.splits)}"
        )
    rows = dataset.splits.get(split, rows)
    if split == "test":
        unseen = rows[~torch.isin(store.digests[rows], saved["seen"])]
        if not len(unseen):
            raise ValueError(
                "the run trained or validated on all these rows; --split all takes them"
            )
        if len(unseen) < len(rows):
            logger.warning(
                f"Left out {len(rows) - len(unseen)} rows that the run trained or validated on"
            )
        rows = unseen
    return Selection(dataset, inputs, rows)
