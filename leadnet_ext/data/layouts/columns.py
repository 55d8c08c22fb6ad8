"""Choosing the label columns of a table or an array file."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from leadnet_ext.data.errors import DataError, NoLabelsError, listing
from leadnet_ext.data.files import fold, split_named
from leadnet_ext.data.labels import Labels

_SPLIT_COLUMNS = ("split", "set", "subset", "partition")
_LABEL_COLUMNS = ("label", "class", "y")


def find_column(name: str, columns: Iterable[str], where: object) -> str:
    """The column called `name`, in any case."""
    columns = list(columns)
    matches = [name] if name in columns else [c for c in columns if fold(c) == fold(name)]
    if len(matches) != 1:
        raise DataError(f"{where} has no column {name!r}; it has {', '.join(columns)}")
    return matches[0]


def take_split_column(columns: dict[str, list[str]], places: Sequence[str]) -> list[str | None]:
    """Remove the column that assigns rows to splits, and return its values; `[]` if none does.

    A row with an empty cell is in no split.
    """
    for name, values in columns.items():
        if fold(name) in _SPLIT_COLUMNS:
            meaning = {value: split_named(value) for value in set(values)}
            if fold(name) != "split" and not any(meaning.values()):
                continue
            for place, value in zip(places, values, strict=True):
                if value and not meaning[value]:
                    raise DataError(f"{place}: {name} must be train, val or test, got {value!r}")
            return [meaning[value] for value in columns.pop(name)]
    return []


def _groups_rows(values: Sequence[str]) -> bool:
    """False for ids, free text, measurements and constants."""
    counts = Counter(filter(None, values))
    alone = sum(count == 1 for count in counts.values())
    return len(counts) > 1 and alone < counts.total() and alone <= max(counts.total() / 2, 20)


def _one_spelling(column: str, values: Sequence[str], notes: list[str]) -> list[str]:
    """Typed labels that differ only in spacing, case or width become their commonest spelling.

    In names of one or two letters, case is likely to be the point, and is kept.
    """
    chosen: dict[str, str] = {}
    spelling = {}
    for value, _ in Counter(values).most_common():
        text = " ".join(value.replace("\0", " ").split())
        key = unicodedata.normalize("NFKC", text).casefold() if len(text) > 2 else text
        spelling[value] = chosen.setdefault(key, text)
    if merged := [f"{a!r} as {b!r}" for a, b in spelling.items() if a.split() != b.split()]:
        notes.append(f"In {column}, read:{listing(merged, 5)}")
    return [spelling[value] for value in values]


def choose_labels(
    columns: Mapping[str, Sequence[str]],
    wanted: Sequence[str] | None,
    rows: int,
    where: object,
    notes: list[str],
    typed: bool = False,
) -> Labels:
    """The `wanted` columns; by default, all that sort the rows into classes."""
    if wanted is not None:
        names = [find_column(name, columns, where) for name in wanted]
    else:
        filled = [name for name, values in columns.items() if any(values)]
        if not filled:
            raise NoLabelsError(f"{where} has no labels")
        names = [n for n in filled if fold(n) in _LABEL_COLUMNS or _groups_rows(columns[n])]
        names = names or filled
        if unused := [name for name in columns if name not in names]:
            notes.append(f"Not used as labels, as they form no classes: {', '.join(unused)}.")
    return Labels.from_names(
        {n: _one_spelling(n, columns[n], notes) if typed else columns[n] for n in names}, rows
    )
