"""One or several label columns, as integer codes with their names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

MISSING = -1
_MAX_CODE = 1_000_000


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts `img2` before `img10`."""
    parts = re.split(r"([0-9]{1,18})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], text


def _name(value: object) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (
        value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    ).strip()


def label_names(values: np.ndarray) -> list[str]:
    """An array's labels as text. NaN and None are missing, and so is -1 beside a class 0."""
    names = list(map(_name, values.tolist()))
    if values.dtype.kind in "if" and values.size and np.nanmin(values) == MISSING and 0 in values:
        return ["" if name == str(MISSING) else name for name in names]
    return names


@dataclass(frozen=True, eq=False)
class Labels:
    """`codes[r, a]` indexes `classes[a]`, the class names of `columns[a]`; -1 is missing.

    With `groups`, `[R]` counted from 0, an episode takes all its rows of a class from one group.
    """

    codes: Tensor
    columns: tuple[str, ...]
    classes: tuple[tuple[str, ...], ...]
    groups: Tensor | None = None

    def grouped(self, groups: ArrayLike) -> "Labels":
        """With a group for each row, by any name."""
        names = np.asarray(groups)
        if names.shape != (len(self),):
            raise ValueError(f"groups must have shape [{len(self)}], got {list(names.shape)}")
        return replace(self, groups=torch.from_numpy(np.unique(names, return_inverse=True)[1]))

    @classmethod
    def from_names(cls, columns: Mapping[str, Sequence[str]], rows: int = 0) -> "Labels":
        """From each column's text; only "" is missing. `rows` counts when there is no column."""
        if not columns:
            return cls(torch.empty(rows, 0, dtype=torch.int64), (), ())
        classes, codes = [], []
        for values in columns.values():
            names = tuple(sorted(set(values) - {""}, key=natural_key))
            code = {name: index for index, name in enumerate(names)} | {"": MISSING}
            classes.append(names)
            codes.append(np.fromiter(map(code.__getitem__, values), np.int64, len(values)))
        return cls(torch.from_numpy(np.stack(codes, axis=1)), tuple(columns), tuple(classes))

    @classmethod
    def from_codes(cls, codes: Tensor | np.ndarray) -> "Labels":
        """From integers `[R]` or `[R, A]`; negative ones are missing."""
        table = np.asarray(codes.cpu() if isinstance(codes, Tensor) else codes)
        if table.dtype.kind not in "iu" or table.ndim not in (1, 2):
            raise TypeError(
                f"labels must be integers [R] or [R, A], got {table.dtype} {table.shape}"
            )
        table = (table[:, None] if table.ndim == 1 else table).astype(np.int64)
        if table.max(initial=0) > max(len(table), _MAX_CODE):
            raise ValueError(
                f"labels must number the classes from 0, got {table.max()}; "
                "for arbitrary ids use Labels.from_names"
            )
        names = [f"label{a}" for a in range(table.shape[1])] if table.shape[1] > 1 else ["label"]
        classes = tuple(tuple(map(str, range(top + 1))) for top in table.max(0, initial=MISSING))
        return cls(torch.from_numpy(table.clip(MISSING)), tuple(names), classes)

    def __len__(self) -> int:
        return len(self.codes)

    def names(self, column: int = 0) -> list[str]:
        """Each row's class name in one column; the empty string where it is missing."""
        names = (*self.classes[column], "")
        return [names[code] for code in self.codes[:, column].tolist()]
