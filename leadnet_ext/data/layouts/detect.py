"""From a path to the reader of its layout."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from leadnet_ext.data.dataset import Dataset
from leadnet_ext.data.errors import DataError, NoLabelsError, listing
from leadnet_ext.data.files import (
    SPLITS,
    entries,
    fold,
    image_folders,
    is_image,
    split_within,
    walk,
)
from leadnet_ext.data.labels import Labels
from leadnet_ext.data.layouts.array_files import SUFFIXES, labels_file, open_arrays
from leadnet_ext.data.layouts.csv_file import read_table
from leadnet_ext.data.layouts.folders import open_class_folders
from leadnet_ext.data.layouts.idx import idx_files, is_idx, open_idx
from leadnet_ext.data.layouts.image_finder import ImageFinder
from leadnet_ext.data.layouts.tables import open_tables
from leadnet_ext.data.sources import ImageFiles

_TABLES = (".csv", ".tsv")
_PREDICTIONS = ["path", "label", "score"]


def _files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    return [folder / name for name in entries(folder)[1] if name.lower().endswith(tuple(suffixes))]


def _by_split(files: Sequence[Path]) -> dict[Path, str | None]:
    """The files named alike but for their split, if there is exactly one such family."""
    families: dict[str, dict[Path, str | None]] = {}
    for file in files:
        split, rest = split_within(file.name)
        if split:
            families.setdefault(rest, {})[file] = split
    whole = [family for family in families.values() if len(family) > 1]
    if len(whole) != 1:
        return {}
    return dict(sorted(whole[0].items(), key=lambda item: SPLITS.index(item[1])))


def _only(files: Sequence[Path], folder: Path) -> Path:
    if len(files) > 1:
        raise DataError(f"{folder} holds several data sets; give the path of one:{listing(files)}")
    return files[0]


def _tables_in(
    folder: Path, path_column: str | None, images: Path | None, passed_over: list[str]
) -> dict[Path, str | None]:
    """The tables that describe `folder`."""
    subfolders = [folder / name for name in entries(folder)[0]]
    files = _files(folder, _TABLES)
    for sub in subfolders:
        if fold(sub.name) in ("split", "splits"):
            files += _files(sub, _TABLES)
    if family := _by_split(files):
        return family
    for place in (folder, folder / "ut-zap50k-data"):
        if (place / "meta-data.csv").is_file():
            return {place / "meta-data.csv": None}
    usable = []
    for file in files:
        try:
            columns = list(read_table(file, ImageFinder(file, images), path_column).columns)
        except NoLabelsError as error:
            passed_over.append(str(error))
        else:
            if columns[:3] != _PREDICTIONS:  # never train on the output of `leadnet predict`
                usable.append(file)
    return {_only(usable, folder): None} if usable else {}


def _open_folder(
    folder: Path,
    label_columns: Sequence[str] | None,
    path_column: str | None,
    images: Path | None,
    bgr: bool,
) -> Dataset:
    arrays = _files(folder, SUFFIXES)
    arrays = [file for file in arrays if file not in set(map(labels_file, arrays))]
    if family := _by_split(arrays):
        return open_arrays(list(family), label_columns, bgr)
    passed_over: list[str] = []
    if tables := _tables_in(folder, path_column, images, passed_over):
        data = open_tables(tables, label_columns, path_column, images)
        data.notes.insert(0, f"Labels come from {', '.join(map(str, tables))}.")
        return data
    names, files = entries(folder)
    filled = image_folders(folder)
    if len(filled) > 1:
        return open_class_folders(folder, label_columns)
    if arrays:
        return open_arrays([_only(arrays, folder)], label_columns, bgr)
    if idx_files(folder):
        return open_idx(folder, label_columns)
    inner = filled or names
    if (
        len(inner) == 1
        and not any(map(is_image, files))
        and not (folder / inner[0]).samefile(folder)
    ):
        with suppress(NoLabelsError):  # an unpacked archive often adds one level
            return _open_folder(folder / inner[0], label_columns, path_column, images, bgr)
    raise NoLabelsError(
        f"{folder} holds no data set: expected two or more class folders of images, a CSV file "
        f"that lists images, an npz file or IDX files.{listing(passed_over)}"
    )


def open_dataset(
    path: str | os.PathLike[str],
    *,
    label_columns: Sequence[str] | None = None,
    path_column: str | None = None,
    images: str | os.PathLike[str] | None = None,
    bgr: bool = False,
) -> Dataset:
    """Open a folder, CSV file or array file in any of the layouts of docs/data.md.

    `label_columns` defaults to every column that sorts the rows into classes. `path_column` and
    `images` name a table's column of images and their folder, where those are not found unaided.
    `bgr` says that an array's colour channels are reversed.
    """
    path = Path(path).expanduser()
    folder = None if images is None else Path(images).expanduser()
    if isinstance(label_columns, str):
        label_columns = [label_columns]
    if path.is_dir():
        return _open_folder(path, label_columns, path_column, folder, bgr)
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if is_idx(path.name):
        raise DataError(f"{path} is one of several IDX files: give their folder, {path.parent}")
    if path.suffix.lower() in SUFFIXES:
        return open_arrays([path], label_columns, bgr)
    if path.suffix.lower() in (*_TABLES, ".txt"):
        return open_tables({path: None}, label_columns, path_column, folder)
    raise NoLabelsError(
        f"{path} is not a folder, nor a {', '.join(_TABLES + SUFFIXES)} file. "
        "Unpack an archive first, and save a workbook as CSV."
    )


def open_inputs(path: str | os.PathLike[str]) -> Dataset:
    """Rows that need no labels: an image, every image below a folder, or a CSV or array file."""
    path = Path(path).expanduser()
    if path.is_dir():
        paths = list(filter(is_image, walk(path)))
        if not paths:
            raise DataError(f"{path} holds no images")
    elif path.exists() and is_image(path.name):
        paths = [str(path)]
    else:
        return open_dataset(path, label_columns=())
    return Dataset(ImageFiles(paths, path), Labels.from_names({}, len(paths)), paths)
