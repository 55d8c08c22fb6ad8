"""Choosing the label columns of a table or an array file."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from leadnet_ext.data.errors import DataError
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
    """Remove the column that assigns rows to splits, and return its values; `[]` if none does."""
    for name, values in columns.items():
        if fold(name) in _SPLIT_COLUMNS:
            meaning = {value: split_named(value) for value in set(values)}
            if fold(name) != "split" and not any(meaning.values()):
                continue
            for place, value in zip(places, values, strict=True):
                if not meaning[value]:
                    raise DataError(f"{place}: {name} must be train, val or test, got {value!r}")
            return [meaning[value] for value in columns.pop(name)]
    return []


def _groups_rows(values: Sequence[str]) -> bool:
    """False for ids, free text, measurements and constants."""
    counts = Counter(filter(None, values))
    return len(counts) > 1 and 2 * sum(n == 1 for n in counts.values()) <= counts.total()


def choose_labels(
    columns: Mapping[str, Sequence[str]],
    wanted: Sequence[str] | None,
    rows: int,
    where: object,
    notes: list[str],
) -> Labels:
    """The `wanted` columns; by default, all that sort the rows into classes."""
    if wanted is not None:
        names = [find_column(name, columns, where) for name in wanted]
    else:
        names = [n for n, v in columns.items() if fold(n) in _LABEL_COLUMNS or _groups_rows(v)]
        names = names or [name for name, values in columns.items() if any(values)]
        if not names:
            raise DataError(f"{where} has no labels")
        if unused := [name for name in columns if name not in names]:
            notes.append(f"Not used as labels, as they form no classes: {', '.join(unused)}.")
    labels = Labels.from_names({name: columns[name] for name in names}, rows)
    for name, classes in zip(labels.columns, labels.classes, strict=True):
        spellings = Counter(map(str.casefold, classes))
        if alike := [repr(text) for text in classes if spellings[text.casefold()] > 1]:
            notes.append(f"Classes of {name} that differ only in case: {', '.join(alike[:6])}.")
    return labels
