"""Train, validation and test rows, with no row or copy of one in two of them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from leadnet_ext.data.cache import RowStore
from leadnet_ext.data.dataset import Dataset
from leadnet_ext.data.errors import DataError
from leadnet_ext.data.files import SPLITS
from leadnet_ext.data.labels import MISSING

_UNUSED, _TRAIN = -1, 0


class Splits(Mapping[str, Tensor]):
    """The sorted rows of `"train"`, `"val"` and `"test"`.

    `by` is `"class"` if no test class is a training class, else `"row"`.
    """

    def __init__(self, rows: dict[str, Tensor], by: str, notes: list[str]) -> None:
        self._rows, self.by, self.notes = rows, by, notes

    def __getitem__(self, name: str) -> Tensor:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


def shuffled(count: int, seed: int) -> np.ndarray:
    """A permutation from raw generator output, which NumPy keeps the same in every release."""
    # Salted, or labels drawn from `default_rng(seed)` would share this stream and split by value.
    stream = np.random.PCG64([0x5117, seed % 2**64])
    return np.argsort(stream.random_raw(count), kind="stable")


def _deal(count: int, shares: np.ndarray, least: int) -> np.ndarray:
    """A split for each of `count` items. Each split with a share gets `least`, if all can."""
    wanted = shares > 0
    least = min(least, count // wanted.sum())
    sizes = np.maximum(np.rint(count * shares).astype(int), least * wanted)
    sizes[_TRAIN] = max(count - sizes[1:].sum(), least)
    while sizes.sum() > count:
        sizes[1 + sizes[1:].argmax()] -= 1
    return np.repeat(np.arange(len(SPLITS)), sizes)


def _by_class(
    codes: np.ndarray, large: np.ndarray, shares: np.ndarray, way: int, seed: int
) -> np.ndarray:
    """Deal out the `large` classes. The others could not be tested on, and go to training."""
    split_of_class = np.full(codes.max() + 2, _TRAIN)
    split_of_class[large[shuffled(len(large), seed)]] = _deal(len(large), shares, way)
    split_of_class[MISSING] = _UNUSED
    return split_of_class[codes]


def _by_row(
    codes: np.ndarray, content: np.ndarray, shares: np.ndarray, least: int, seed: int
) -> np.ndarray:
    """Divide each class in the same proportions. Equal content goes where its first row does."""
    _, firsts, group = np.unique(content, return_index=True, return_inverse=True)
    rows = np.sort(firsts)[shuffled(len(firsts), seed)]
    rows = rows[np.argsort(codes[rows], kind="stable")]
    sizes = np.unique(codes[rows], return_counts=True)[1].tolist()
    dealt = {size: _deal(size, shares, least) for size in set(sizes)}
    split = np.empty(len(codes), int)
    split[rows] = np.concatenate([dealt[size] for size in sizes])
    return split[firsts[group]]


def _shares_a_class(codes: np.ndarray, split: np.ndarray, others: Sequence[int]) -> bool:
    trained = codes[(split == _TRAIN) & (codes != MISSING)]
    return bool(np.isin(codes[np.isin(split, others)], trained).any())


def split_dataset(
    data: Dataset,
    store: RowStore,
    *,
    by: str = "auto",
    fractions: Sequence[float] = (0.6, 0.2, 0.2),
    seed: int = 0,
    n_way: int = 5,
    min_rows: int = 1,
) -> Splits:
    """Keep the splits that the layout gave, and take the missing ones from its training rows.

    `by="class"` holds out classes of the first label column, at least `n_way` for each split.
    `by="row"` holds out rows of every class, at least `min_rows` (an episode's shots plus
    queries) where the class has enough. `"auto"` is by class if there is one column, it has
    enough classes of `min_rows` rows, and the given splits do not share classes.
    """
    if by not in ("auto", "class", "row"):
        raise ValueError(f"by must be 'auto', 'class' or 'row', got {by!r}")
    if (
        len(fractions) != 3
        or min(fractions) < 0
        or not fractions[0]
        or abs(sum(fractions) - 1) > 1e-6
    ):
        raise ValueError(
            f"fractions must be train, val and test shares that sum to 1, got {fractions}"
        )
    if data.splits and "train" not in data.splits:
        raise DataError(
            f"The data has the splits {' and '.join(data.splits)}, but none to train on"
        )
    table = data.labels.codes.numpy()
    content = np.unique(store.digests.numpy(), return_inverse=True)[1]
    split = np.full(len(data), _UNUSED if data.splits else _TRAIN)
    for index, name in enumerate(SPLITS):
        if name in data.splits:
            split[data.splits[name].numpy()] = index
    notes = []
    if outside := (split == _UNUSED).sum():
        notes.append(f"Left out {outside:,} rows that are in no split.")
    unlabelled = (table == MISSING).all(1)
    if unlabelled.any():
        split[unlabelled] = _UNUSED
        notes.append(f"Left out {unlabelled.sum():,} rows with no label.")

    shares = np.array(
        [
            fractions[0],
            *(0 if n in data.splits else f for n, f in zip(SPLITS[1:], fractions[1:], strict=True)),
        ]
    )
    pool = np.flatnonzero(split == _TRAIN)
    if not len(pool):
        raise DataError("The data has no labelled rows to train on")
    shared = _shares_a_class(table[:, 0], split, [1, 2])
    if by == "class" and shared:
        raise DataError("The data's own splits share classes, so it cannot be split by class")
    before = split != _UNUSED
    if shares[1:].any():
        # A copy with the same labels could be its own query, so only the first is kept.
        firsts = np.unique(np.column_stack([content, table])[pool], axis=0, return_index=True)[1]
        split[pool] = _UNUSED
        pool = pool[np.sort(firsts)]
        codes = table[pool, 0]
        large = np.flatnonzero(np.bincount(codes[codes != MISSING]) >= max(min_rows, 1))
        needed = n_way * np.count_nonzero(shares)
        if by == "class" and len(large) < needed:
            raise DataError(
                f"A split by class needs {needed} classes of {min_rows} rows or more, and "
                f"{data.labels.columns[0]!r} has {len(large)}. Split by row, or lower n_way."
            )
        if by == "class" or (
            by == "auto" and table.shape[1] == 1 and len(large) >= needed and not shared
        ):
            split[pool] = _by_class(codes, large, shares, n_way, seed)
        else:
            finest = int(np.argmax([len(classes) for classes in data.labels.classes]))
            split[pool] = _by_row(table[pool, finest], content[pool], shares, min_rows, seed)
        before &= (table[:, 0] != MISSING) | (split != _UNUSED)

    # Content that is still in several splits stays in the one held out furthest.
    furthest = np.full(len(data), _UNUSED)
    np.maximum.at(furthest, content, split)
    split[split < furthest[content]] = _UNUSED
    if len(copies := np.flatnonzero(before & (split == _UNUSED))):
        notes.append(
            f"Left out {len(copies):,} copies of other rows, such as {data.ids[copies[0]]}."
        )
    rows = {name: torch.from_numpy(np.flatnonzero(split == i)) for i, name in enumerate(SPLITS)}
    return Splits(rows, "row" if _shares_a_class(table[:, 0], split, [2]) else "class", notes)
