"""A folder per class, alone or inside train, val and test folders."""

import os
from collections.abc import Sequence
from pathlib import Path

from leadnet_ext.data.dataset import Dataset, rows_by_split
from leadnet_ext.data.errors import DataError, NoLabelsError, listing
from leadnet_ext.data.files import clean, entries, image_folders, is_image, split_named, walk
from leadnet_ext.data.layouts.columns import choose_labels
from leadnet_ext.data.sources import ImageFiles


def _class_name(folder: str) -> str:
    return clean(os.fsencode(folder).decode(errors="backslashreplace"))


def _split_folders(root: Path) -> dict[str, str | None]:
    """Subfolders that are splits. A class may be called "train", but holds no class folders."""
    names = image_folders(root)
    splits = {name: split_named(name) for name in names}
    splits = {name: split for name, split in splits.items() if split and entries(root / name)[0]}
    only_splits = all(map(split_named, names))
    if only_splits and len(names) > 1 and not splits:
        raise NoLabelsError(f"{root} has split folders, but no class folders inside them")
    return splits if len(splits) > 1 or only_splits else {}


def open_class_folders(
    root: Path, label_columns: Sequence[str] | None = None, *, support: bool = False
) -> Dataset:
    """Each image below `root/<class>/`. The column `subfolder` has its whole folder instead.

    As a `support` set, it may have no splits, and no class or image may go unused.
    """
    if not root.is_dir():
        raise DataError(f"{root} is not a folder")
    splits = _split_folders(root)
    if splits and support:
        raise DataError(f"{root} holds splits, not classes: give {root / next(iter(splits))}")
    paths: list[str] = []
    columns: dict[str, list[str]] = {"label": [], "subfolder": []}
    split_of_row: list[str | None] = []
    unused: list[str] = []
    others: list[str] = []
    if splits:
        unused += [
            f"{root / n}: not a split of class folders" for n in entries(root)[0] if n not in splits
        ]
    for top, split in (splits or {"": None}).items():
        classes, files = entries(root / top)
        unused += [f"{root / top / name}: in no class folder" for name in files if is_image(name)]
        for name in classes:
            folder, before = str(root / top / name), len(paths)
            for path in walk(folder):
                (paths if is_image(path) else others).append(path)
            if len(paths) == before:
                unused.append(f"{folder}: holds no image")
            for path in paths[before:]:
                columns["label"].append(_class_name(name))
                columns["subfolder"].append(
                    _class_name(os.path.dirname(name + path[len(folder) :]))
                )
                split_of_row.append(split)
    if not paths:
        raise DataError(f"{root} has no class folders with images, as in {root / 'cat' / '1.jpg'}")
    if unused and support:
        raise DataError(f"Every class needs a folder of its own images:{listing(unused)}")
    notes = [f"Left out:{listing(unused, 5)}"] if unused else []
    if others:
        notes.append(f"Left out {len(others):,} files that are not images, such as {others[0]}.")
    if label_columns is None and not support and columns["label"] != columns["subfolder"]:
        notes.append("The top folders are the classes; for the inner ones use column 'subfolder'.")
    wanted = ["label"] if label_columns is None else label_columns
    labels = choose_labels(columns, wanted, len(paths), root, notes, typed=bool(splits))
    return Dataset(ImageFiles(paths, root), labels, paths, rows_by_split(split_of_row), notes)
