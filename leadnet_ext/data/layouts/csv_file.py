"""Reading a CSV file that lists images, as spreadsheets and people save it."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from leadnet_ext.data.errors import DataError, NoLabelsError
from leadnet_ext.data.files import clean, fold, is_image
from leadnet_ext.data.layouts.columns import find_column
from leadnet_ext.data.layouts.image_finder import ImageFinder

_SAMPLE_ROWS = 60
_PATH_WORDS = ("path", "file", "image", "img")
_ID_NAMES = ("id", "cid")
_FEAT_CUB_HEADER = ["filename", "label", "concept_label"]  # the last spreads over 28 cells

Row = tuple[int, list[str]]  # a line number and its cells


@dataclass(frozen=True)
class Table:
    """Text cells by column. `path_column` is the one that names the images."""

    columns: dict[str, list[str]]
    lines: list[int]
    path_column: str


def image_name(column: str, cell: str) -> str:
    """UT-Zappos50K's CID `100627-72` is the file `100627.72.jpg`; id `7.0` is `7.jpg`."""
    if fold(column) == "cid" and not is_image(cell):
        return cell.replace("-", ".")
    return cell[:-2] if cell.endswith(".0") and cell[:-2].isdigit() else cell


def _rows(text: str, separator: str) -> Iterator[Row]:
    """Rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        cells = list(map(clean, row))
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (line == 1 and fold(cells[0]).startswith("sep=")):
            yield line, cells
        line = reader.line_num + 1


def _read_rows(path: Path) -> list[Row]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f'{path} is not UTF-8 text; save it as "CSV UTF-8" ({error})') from None

    def rows_divided(separator: str) -> int:
        sample = itertools.islice(_rows(text, separator), _SAMPLE_ROWS)
        # A wrong separator leaves the header whole, or cuts a path off from its extension.
        return sum((len(cells) > 1) + any(map(is_image, cells)) for _, cells in sample)

    try:
        separator = max("\t,;|", key=rows_divided)
        rows = list(_rows(text, separator))
    except csv.Error as error:
        raise DataError(f"{path} is not a CSV file, or has an unclosed quote: {error}") from None
    for line, cells in rows:  # a cell may hold a line break, but not whole rows of the table
        later = [part for cell in cells if "\n" in cell for part in cell.split("\n")[1:]]
        if later and all(part.count(separator) >= max(1, len(cells) - 1) for part in later if part):
            raise DataError(f"{path}, line {line}: a quote opens here and swallows later rows")
    return rows


def _header_index(rows: list[Row]) -> int:
    """The last row above the first that names an image file; -1 if there is none above.

    Where ids stand for the files, it is the first row that is as wide as most.
    """
    sample = [cells for _, cells in rows[:_SAMPLE_ROWS]]
    filled = [sum(map(bool, cells)) for cells in sample]
    naming = [index for index, cells in enumerate(sample) if any(map(is_image, cells))]
    if 2 * len(naming) < len(sample) - 5 or not naming:
        usual = Counter(filled).most_common(1)[0][0]
        return next(index for index, count in enumerate(filled) if count >= usual)
    above = range(naming[0])
    least = min(2, max(filled[naming[0] :]))
    headers = [index for index in above if filled[index] >= least]
    # Rows whose path is blank or misspelt may stand between the header and that first row.
    column = next(i for i, cell in enumerate(sample[naming[0]]) if is_image(cell))
    titled = [i for i in headers if _sounds_like_paths("".join(sample[i][column : column + 1]))]
    return (titled or headers or [-1])[-1]


def _sounds_like_paths(name: str) -> bool:
    return any(word in fold(name) for word in _PATH_WORDS) or fold(name) in _ID_NAMES


def _columns(header: list[str], body: list[Row]) -> dict[str, list[str]]:
    """Cells by column. One without a name, such as a data frame's index, is dropped."""
    return {
        name: [cells[index] if index < len(cells) else "" for _, cells in body]
        for index, name in enumerate(header)
        if name
    }


def _check_shape(path: Path, header: list[str], body: list[Row]) -> None:
    if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
        raise DataError(f"{path} has two columns called {twice[0]!r}")
    for line, cells in body:
        if len(cells) > len(header):
            raise DataError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                "Name every column, and put quotes around a cell that holds the separator."
            )


def _path_column(path: Path, columns: dict[str, list[str]], finder: ImageFinder) -> str:
    """The column whose cells are image files, or else ids that match image files."""
    samples = {n: cells[:: max(1, len(cells) // _SAMPLE_ROWS)] for n, cells in columns.items()}
    named = [name for name, cells in samples.items() if any(map(is_image, cells))]
    if len(named) == 1:
        return named[0]
    likely, possible = [], []
    for name in named or columns:
        matches = [len(finder.candidates(image_name(name, cell))) for cell in set(samples[name])]
        if any(matches) and _sounds_like_paths(name):
            likely.append(name)
        elif 2 * matches.count(1) > len(samples[name]):
            possible.append(name)
    found = likely or possible
    if not found:
        raise NoLabelsError(
            f"{path}: none of its columns ({', '.join(columns)}) names images in "
            f"{finder.roots[0]}. If they are elsewhere, give their folder as `images`."
        )
    if len(found) > 1:
        raise DataError(f"{path}: both {found[0]} and {found[1]} name images; set `path_column`")
    return found[0]


def read_table(path: Path, finder: ImageFinder, path_column: str | None = None) -> Table:
    """Find the separator, the header and the column of images. Every cell stays text."""
    rows = _read_rows(path)
    if not rows:
        raise NoLabelsError(f"{path} is empty")
    index = _header_index(rows)
    if index >= 0:
        header = rows[index][1]
    else:
        rows = list(itertools.dropwhile(lambda row: not any(map(is_image, row[1])), rows))
        header = [f"column{n + 1}" for n in range(max(len(cells) for _, cells in rows))]
    body = [row for row in rows[index + 1 :] if row[1] != header]  # tables pasted together
    if not body:
        raise NoLabelsError(f"{path} has no rows below its header")
    if list(map(fold, header)) == _FEAT_CUB_HEADER:
        header, body = header[:2], [(line, cells[:2]) for line, cells in body]
    columns = _columns(header, body)
    path_column = find_column(path_column or _path_column(path, columns, finder), columns, path)
    _check_shape(path, header, body)
    return Table(columns, [line for line, _ in body], path_column)
