"""A data set: its rows, their labels, and the splits that came with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from leadnet_ext.data.errors import DataError
from leadnet_ext.data.files import SPLITS
from leadnet_ext.data.labels import Labels, label_names
from leadnet_ext.data.sources import Arrays, ImageFiles


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `open_dataset` found. It holds no pixels: `cache_rows` reads those."""

    source: ImageFiles | Arrays
    labels: Labels
    ids: list[str]  # each row's path, or its id or number in an array file
    splits: dict[str, Tensor] = field(default_factory=dict)  # only those the layout gave
    notes: list[str] = field(default_factory=list)  # choices made in reading it, for the user

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        classes = dict(zip(self.labels.columns, map(len, self.labels.classes), strict=True))
        return f"Dataset({len(self)} rows of {self.kind}, {classes=}, splits={list(self.splits)})"

    @property
    def kind(self) -> str:
        """`"images"` or `"features"`."""
        return self.source.kind


def rows_by_split(split_of_row: Sequence[str | None]) -> dict[str, Tensor]:
    """The rows of each split; nothing if all rows are in the same one, which divides nothing."""
    names = np.array([split or "" for split in split_of_row])
    splits = {name: torch.from_numpy(np.flatnonzero(names == name)) for name in SPLITS}
    splits = {name: rows for name, rows in splits.items() if len(rows)}
    return splits if len(set(split_of_row)) > 1 else {}


def _array(values: ArrayLike | Tensor) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    return np.asarray(values)


def dataset_from_arrays(
    inputs: ArrayLike | Tensor,
    labels: Mapping[str, ArrayLike | Tensor] | ArrayLike | Tensor,
    *,
    splits: Mapping[str, ArrayLike | Tensor] | None = None,
) -> Dataset:
    """A data set in memory: images or features `[R, ...]`, with one label per row and column.

    `splits` maps `"train"`, `"val"` or `"test"` to rows.
    """
    source = Arrays([_array(inputs)], "inputs")
    columns = labels if isinstance(labels, Mapping) else {"label": labels}
    arrays = {name: _array(values) for name, values in columns.items()}
    for name, values in arrays.items():
        if values.shape != (len(source),):
            raise DataError(f"labels {name!r} must have shape [{len(source)}], got {values.shape}")
    if unknown := set(splits or {}) - set(SPLITS):
        raise DataError(f"splits must be named {', '.join(SPLITS)}; got {sorted(unknown)}")
    everything = np.arange(len(source))
    return Dataset(
        source,
        Labels.from_names({name: label_names(v) for name, v in arrays.items()}, len(source)),
        list(map(str, everything)),
        {name: torch.from_numpy(everything[_array(rows)]) for name, rows in (splits or {}).items()},
    )
