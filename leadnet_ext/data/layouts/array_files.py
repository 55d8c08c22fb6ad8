"""Images or features in npz, npy and pickle files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leadnet_ext.data.dataset import Dataset, rows_by_split
from leadnet_ext.data.errors import DataError, check_version
from leadnet_ext.data.files import fold, split_within
from leadnet_ext.data.labels import label_names
from leadnet_ext.data.layouts.columns import choose_labels, find_column, take_split_column
from leadnet_ext.data.pickles import load_pickle
from leadnet_ext.data.sources import Arrays, rows_per_entry
from leadnet_ext.data.stored_arrays import PickledArray, StoredArray, arrays_in

EMBEDDINGS_VERSION = 1  # of the files that `leadnet embed` writes
GROUP_KEY = "episode_group"
PICKLES = (".pkl", ".pickle")
SUFFIXES = (".npz", ".npy", *PICKLES)
_INPUT_KEYS = ("x", "images", "imgs", "image_data", "features", "embeddings", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_0", "arr_1")
_ID_KEYS = ("path", "paths", "filename", "filenames", "id", "ids")
_NAME_KEYS = ("classes", "class_names", "label_names", "target_names")


@dataclass
class _Part:
    """One array of inputs, with the text of each array that has an entry per row."""

    inputs: StoredArray
    split: str | None
    columns: dict[str, list[str]]
    rows: int


def labels_file(path: Path) -> Path | None:
    """`train_labels.pkl` for `train_images.npz`, if it is there."""
    stem = re.sub(r"images|imgs|features", "labels", path.stem)
    siblings = (path.with_name(stem + suffix) for suffix in SUFFIXES if stem != path.stem)
    return next((sibling for sibling in siblings if sibling.is_file()), None)


def _contents(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in PICKLES:
        return arrays_in(path)
    loaded = load_pickle(path)
    contents: dict[str, Any] = {}
    for key, value in (loaded if isinstance(loaded, dict) else {"arr_0": loaded}).items():
        try:
            contents[str(key)] = value if isinstance(value, dict) else np.asarray(value)
        except ValueError:  # lists of uneven length hold neither inputs nor labels
            continue
    return contents


def _load(array: np.ndarray | StoredArray) -> np.ndarray:
    return array.load() if isinstance(array, StoredArray) else array


def _first(keys: Sequence[str], contents: Mapping[str, Any]) -> str | None:
    return next((name for key in keys for name in contents if fold(name) == key), None)


def _input_key(contents: Mapping[str, Any]) -> str | None:
    tables = {key: value for key, value in contents.items() if len(getattr(value, "shape", ())) > 1}
    return _first(_INPUT_KEYS, tables) or (next(iter(tables)) if len(tables) == 1 else None)


def _class_dict_names(path: Path, classes: Mapping[Any, Any], rows: int) -> list[str]:
    names = [""] * rows
    for name, members in classes.items():
        for row in np.asarray(members).ravel().tolist():
            if not isinstance(row, int) or not 0 <= row < rows:
                raise DataError(f"{path}: class {name!r} lists row {row!r}, of {rows} images")
            names[row] = str(name)
    return names


def _label_columns(path: Path, key: str, values: np.ndarray, named: Any) -> dict[str, list[str]]:
    """The main labels: one column, one-hot rows, or several columns side by side."""
    if values.ndim == 2 and values.shape[1] > 1:
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            return {f"{key}{n}": label_names(column) for n, column in enumerate(values.T)}
        values = values.argmax(1)
    texts = label_names(values.ravel())
    if named is None or values.dtype.kind not in "iu":
        return {key: texts}
    names = {str(code): name for code, name in enumerate(label_names(_load(named)))} | {"": ""}
    if unnamed := set(texts) - set(names):
        raise DataError(
            f"{path}: {key} holds {min(unnamed)}, but {len(names) - 1} classes are named"
        )
    return {key: [names[text] for text in texts]}


def _part(path: Path, contents: dict[str, Any], key: str, split: str | None) -> _Part:
    inputs = contents.pop(key)
    if isinstance(inputs, np.ndarray):
        inputs = PickledArray(path, key, inputs.shape, inputs.dtype)
    entries, repeats = inputs.shape[0], rows_per_entry(inputs.shape)
    named = contents.pop(_first(_NAME_KEYS, contents) or "", None)
    main = _first(_LABEL_KEYS, contents)
    columns = {}
    for name, value in contents.items():
        shape = getattr(value, "shape", ())
        if name == "class_dict" and isinstance(value, dict):
            columns["label"] = _class_dict_names(path, value, entries)
        elif name == main:
            if shape[:1] != (entries,) or len(shape) > 2:
                raise DataError(f"{path}: {key} has {entries} rows, but {name} has shape {shape}")
            title = "label" if name.startswith("arr_") else name
            columns |= _label_columns(path, title, _load(value), named)
        elif shape == (entries,):
            columns[name] = label_names(_load(value))
    if main is None and named is not None and named.shape == (entries,):
        columns["label"] = label_names(_load(named))
    if repeats > 1:
        columns = columns if main else {"label": list(map(str, range(entries)))}
        columns = {name: np.repeat(cells, repeats).tolist() for name, cells in columns.items()}
    return _Part(inputs, split, columns, entries * repeats)


def _parts(path: Path) -> list[_Part]:
    """One part, or one for each split where keys such as `train_x` and `test_x` name them."""
    contents = _contents(path)
    if {"format_version", "features", "spaces"} <= contents.keys():
        check_version(int(_load(contents["format_version"])), EMBEDDINGS_VERSION, path)
    groups: dict[str | None, dict[str, Any]] = {}
    for name, value in contents.items():
        split, rest = split_within(name)
        groups.setdefault(split, {})[rest if split else name] = value
    shared = groups.pop(None, {})
    if _input_key(shared) is None and groups and path.suffix.lower() not in PICKLES:
        groups = {split: shared | group for split, group in groups.items()}
    else:
        groups = {split_within(path.stem)[0]: contents}
    parts = []
    for split, group in groups.items():
        key = _input_key(group)
        if key is None:
            raise DataError(
                f"{path}: cannot tell which of its arrays ({', '.join(contents)}) holds the "
                "images or features; call that one 'x'"
            )
        if sibling := labels_file(path):
            beside = _contents(sibling)
            group |= {"label" if name == "arr_0" else name: v for name, v in beside.items()}
        parts.append(_part(path, group, key, split))
    return parts


def _is_tiered(path: Path) -> bool:
    sibling = labels_file(path)
    return sibling is not None and sibling.suffix in PICKLES and path.suffix == ".npz"


def open_arrays(files: Sequence[Path], label_columns: Sequence[str] | None, bgr: bool) -> Dataset:
    """One file, or one for each split. Labels are in the file, or in a `labels` file beside it."""
    parts = [part for file in files for part in _parts(file.absolute())]
    where = files[0] if len(files) == 1 else files[0].parent
    source = Arrays([part.inputs for part in parts], str(where), bgr)
    notes = []
    if source.black_and_white not in ((0, 255), (0, 1)):
        notes.append(
            "Pixel values {:g} to {:g} are read as black to white.".format(*source.black_and_white)
        )
    if all(map(_is_tiered, files)):
        if not bgr:
            notes.append("Colours are read as RGB. Some copies of tieredImageNet need `bgr`.")
        for part in parts if len(parts) > 1 else []:  # each split numbers its own classes from 0
            for name, cells in part.columns.items():
                part.columns[name] = [f"{part.split}/{c}" if c.isdigit() else c for c in cells]
    columns = {
        name: [c for p in parts for c in p.columns[find_column(name, p.columns, p.inputs.path)]]
        for name in parts[0].columns
    }
    id_key = _first(_ID_KEYS, columns)
    ids = columns[id_key] if id_key else list(map(str, range(len(source))))
    if id_key and label_columns is None and len(columns) > 1:
        del columns[id_key]
    split_of_row = take_split_column(columns, [f"{where}, row {row}" for row in range(len(ids))])
    split_of_row = split_of_row or [part.split for part in parts for _ in range(part.rows)]
    groups = columns.pop(GROUP_KEY, None)
    labels = choose_labels(columns, label_columns, len(ids), where, notes)
    labels = labels if groups is None else labels.grouped(groups)
    return Dataset(source, labels, ids, rows_by_split(split_of_row), notes)
