"""Seeded N-way K-shot episodes, as row indices."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from leadnet_ext.data.errors import DataError, listing
from leadnet_ext.data.labels import MISSING, Labels


class SmallClassesError(DataError):
    """Some classes or columns cannot fill an episode; `skip_small=True` leaves them out."""


@dataclass(frozen=True, eq=False)
class Episodes:
    """B episodes of N classes, K shots and Q queries each, class by class. All are int64."""

    support: Tensor  # [B, N * K] rows of the data set
    support_labels: Tensor  # [B, N * K] in 0..N-1
    query: Tensor  # [B, N * Q]
    query_labels: Tensor  # [B, N * Q]
    column: Tensor  # [B] the label column that each episode is labelled by
    classes: Tensor  # [B, N] the class, within that column, that each label stands for

    def __len__(self) -> int:
        return len(self.column)

    def to(self, device: torch.device | str) -> "Episodes":
        return Episodes(*(getattr(self, field.name).to(device) for field in fields(self)))


def _distinct(uniform: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turn uniforms `[k, n]` into k distinct draws from each `range(sizes[i])`, in random order."""
    draws = (uniform * (sizes - np.arange(len(uniform))[:, None])).astype(np.int32, order="C")
    for index in range(len(draws) - 2, -1, -1):  # decode the Lehmer code
        later = draws[index + 1 :]
        later += later >= draws[index]
    return draws


class EpisodeSampler:
    """Each episode picks a label column, `n_way` of its classes and distinct rows of each.

    Episode i depends only on `seed` and i: not on the batch size, the order of calls or any
    global generator. So a resumed run, or each of several ranks, can ask for exactly its own.

    `labels` is a `Labels`, or integers `[R]` or `[R, A]` where negative means missing. `rows`
    limits the draw to one split. Classes with too few rows, and columns with too few classes,
    raise `SmallClassesError`; with `skip_small` they are left out and listed in `skipped`.
    Where the labels have `groups`, each class of an episode also picks one of its groups.
    """

    def __init__(
        self,
        labels: Labels | Tensor | np.ndarray,
        n_way: int,
        n_shot: int,
        n_query: int,
        *,
        rows: Tensor | None = None,
        batch_size: int = 1,
        seed: int = 0,
        skip_small: bool = False,
    ) -> None:
        sizes = {"n_way": n_way, "n_shot": n_shot, "n_query": n_query, "batch_size": batch_size}
        for name, value in sizes.items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        self.labels = labels if isinstance(labels, Labels) else Labels.from_codes(labels)
        self.n_way, self.n_shot, self.n_query = n_way, n_shot, n_query
        self.batch_size, self.seed = batch_size, seed
        self.skipped: list[str] = []
        everything = np.arange(len(self.labels))
        self._index(everything if rows is None else np.unique(everything[np.asarray(rows)]))
        need = f"{n_way}-way episodes need {n_shot + n_query} rows per class "
        need += f"({n_shot} support + {n_query} query)"
        if not self.columns:
            raise DataError(
                f"{need}, and no label column has {n_way} such classes. "
                f"Lower n_way, n_shot or n_query.{listing(self.skipped)}"
            )
        if self.skipped and not skip_small:
            raise SmallClassesError(
                f"{need}, but:{listing(self.skipped)}\n"
                "Leave these out with skip_small, or lower n_way, n_shot or n_query."
            )

    def _index(self, rows: np.ndarray) -> None:
        """Lay the usable classes of all columns end to end; their groups and rows likewise."""
        self.columns: list[int] = []
        members, classes, groups_in, counts, small_classes = [], [], [], [], []
        groups = np.zeros(len(self.labels), np.int64)
        if self.labels.groups is not None:
            groups = self.labels.groups.numpy()
        n_groups = groups.max(initial=0) + 1
        where = " in one group" * (self.labels.groups is not None)
        for column, name in enumerate(self.labels.columns):
            codes = self.labels.codes[:, column].numpy()[rows]
            labelled, codes = rows[codes != MISSING], codes[codes != MISSING]
            cells, cell, count = np.unique(
                codes * n_groups + groups[labelled], return_inverse=True, return_counts=True
            )
            owner = cells // n_groups
            usable = count >= self.n_shot + self.n_query
            small_classes += [
                f"class {self.labels.classes[column][code]!r} of {name!r} has {size} rows{where}"
                for code, size in zip(owner[~usable], count[~usable], strict=True)
            ]
            kept, kept_groups = np.unique(owner[usable], return_counts=True)
            if len(kept) < self.n_way:
                self.skipped.append(f"column {name!r} has {len(kept)} large enough classes")
                continue
            order = np.argsort(cell, kind="stable")
            self.columns.append(column)
            members.append(labelled[order][usable[cell[order]]])
            classes.append(kept)
            groups_in.append(kept_groups)
            counts.append(count[usable])
        self.skipped += small_classes
        if self.columns:
            self._members, self._classes, self._groups_in, self._rows_in = map(
                np.concatenate, (members, classes, groups_in, counts)
            )
            self._classes_in = np.array([len(part) for part in classes])
            self._first_class = self._classes_in.cumsum() - self._classes_in
            self._first_group = self._groups_in.cumsum() - self._groups_in
            self._first_row = self._rows_in.cumsum() - self._rows_in

    def usable_classes(self, column: int) -> Tensor:
        """The sorted codes of the classes that episodes draw from one label column."""
        if column not in self.columns:
            return torch.empty(0, dtype=torch.int64)
        index = self.columns.index(column)
        return torch.tensor(self._classes[self._first_class[index] :][: self._classes_in[index]])

    def batch(self, index: int) -> Episodes:
        """Episodes `index * batch_size` up to the next batch."""
        return self.episodes(index * self.batch_size, self.batch_size)

    def episodes(self, start: int, count: int) -> Episodes:
        """Episodes `start` to `start + count - 1`."""
        if start < 0 or count < 0:
            raise ValueError(f"start and count must not be negative, got {start} and {count}")
        way, per_class = self.n_way, self.n_shot + self.n_query
        # Every episode takes the same number of draws, so the stream can jump to any of them.
        grouped = self.labels.groups is not None
        ungrouped_draws = 1 + way + way * per_class
        draws = ungrouped_draws + way * grouped
        stream = np.random.PCG64(self.seed % 2**64).advance(int(start) * int(draws))
        uniform = np.random.Generator(stream).random((count, draws))

        column = (uniform[:, 0] * len(self.columns)).astype(np.int64)
        picked = _distinct(uniform[:, 1 : 1 + way].T, self._classes_in[column])
        slots = (picked + self._first_class[column]).T.ravel()
        cells = self._first_group[slots]
        if grouped:
            cells += (uniform[:, ungrouped_draws:].ravel() * self._groups_in[slots]).astype(
                np.int64
            )
        of_rows = uniform[:, 1 + way : ungrouped_draws].reshape(-1, per_class)
        within = _distinct(of_rows.T, self._rows_in[cells])
        rows = torch.from_numpy(self._members[within + self._first_row[cells]]).T
        labels = torch.arange(way)
        return Episodes(
            support=rows[:, : self.n_shot].reshape(count, way * self.n_shot).contiguous(),
            support_labels=labels.repeat_interleave(self.n_shot).repeat(count, 1),
            query=rows[:, self.n_shot :].reshape(count, way * self.n_query).contiguous(),
            query_labels=labels.repeat_interleave(self.n_query).repeat(count, 1),
            column=torch.from_numpy(np.array(self.columns)[column]),
            classes=torch.from_numpy(self._classes[slots].reshape(count, way)),
        )
