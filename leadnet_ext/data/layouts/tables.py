"""Images listed in one CSV file, or in one for each split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from leadnet_ext.data.dataset import Dataset, rows_by_split
from leadnet_ext.data.errors import DataError, listing
from leadnet_ext.data.files import fold
from leadnet_ext.data.layouts.columns import choose_labels, find_column, take_split_column
from leadnet_ext.data.layouts.csv_file import Table, image_name, read_table
from leadnet_ext.data.layouts.image_finder import ImageFinder
from leadnet_ext.data.sources import ImageFiles


def _locate(table: Table, finder: ImageFinder, places: list[str], problems: list[str]) -> list[str]:
    paths = []
    rows = zip(*table.columns.values(), strict=True)
    for place, cell, row in zip(places, table.columns[table.path_column], rows, strict=True):
        try:
            paths.append(finder.find(image_name(table.path_column, cell), row))
        except DataError as error:
            problems.append(f"{place}: {error}")
    return paths


def _blank_joined_cells(columns: dict[str, list[str]], notes: list[str]) -> None:
    """A UT-Zappos50K shoe of `Leather;Suede` is a fair example of neither against the other."""
    count = sum(";" in cell for cells in columns.values() for cell in cells)
    for name, cells in columns.items():
        columns[name] = ["" if ";" in cell else cell for cell in cells]
    if count:
        notes.append(f"{count:,} cells join several values with ';' and count as missing.")


def _check_repeats(data: Dataset, split_of_row: Sequence[str | None], places: list[str]) -> None:
    first: dict[tuple[str, str | None], int] = {}
    clashes = []
    for row, key in enumerate(zip(data.ids, split_of_row, strict=True)):
        earlier = first.setdefault(key, row)
        if earlier != row and not data.labels.codes[row].equal(data.labels.codes[earlier]):
            clashes.append(f"{places[row]}: {key[0]} is also at {places[earlier]}")
    if clashes:
        raise DataError(f"Images are listed twice with different labels:{listing(clashes)}")


def open_tables(
    files: Mapping[Path, str | None],
    label_columns: Sequence[str] | None,
    path_column: str | None,
    images: Path | None,
) -> Dataset:
    """`files` maps each table to its split, or to None."""
    paths: list[str] = []
    places: list[str] = []
    problems: list[str] = []
    notes: list[str] = []
    split_of_row: list[str | None] = []
    columns: dict[str, list[str]] = {}
    first = next(iter(files))
    for file, split in files.items():
        finder = ImageFinder(file, images)
        table = read_table(file, finder, path_column)
        here = [f"{file}, line {line}" for line in table.lines]
        paths += _locate(table, finder, here, problems)
        places += here
        others = {name: cells for name, cells in table.columns.items() if name != table.path_column}
        split_of_row += take_split_column(others, here) or [split] * len(here)
        if fold(table.path_column) == "cid":
            _blank_joined_cells(others, notes)
        if file == first:
            wanted = others if label_columns is None else label_columns
            columns = {find_column(name, others, file): [] for name in wanted}
        for name, cells in columns.items():
            cells += others[find_column(name, others, file)]
    if problems:
        raise DataError(
            f"{len(problems):,} of {len(places):,} images cannot be found:{listing(problems)}\n"
            f"Looked in {finder.roots[0]}. If they are elsewhere, give their folder as `images`."
        )
    labels = choose_labels(columns, label_columns, len(paths), first, notes, typed=True)
    data = Dataset(ImageFiles(paths, first), labels, paths, rows_by_split(split_of_row), notes)
    _check_repeats(data, split_of_row, places)
    return data
