"""MNIST's own format: a folder of IDX files, gzipped or not."""

import gzip
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from leadnet_ext.data.dataset import Dataset, dataset_from_arrays, rows_by_split
from leadnet_ext.data.errors import DataError
from leadnet_ext.data.files import entries, split_within
from leadnet_ext.data.labels import label_names
from leadnet_ext.data.layouts.columns import choose_labels

_NAME = re.compile(r"(.*)(images[-.]idx3|labels[-.]idx1)-ubyte(\.gz)?", re.IGNORECASE)


def is_idx(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def idx_files(folder: Path) -> dict[str, dict[str, Path]]:
    """The `images` and `labels` file of each prefix. An unpacked file stands for its archive."""
    found: dict[str, dict[str, Path]] = {}
    for name in entries(folder)[1]:
        if match := _NAME.fullmatch(name):
            found.setdefault(match[1].lower(), {}).setdefault(match[2][:6].lower(), folder / name)
    return found


def _read(path: Path, rank: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix.lower() == ".gz" else content
        if content[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"it does not begin as {rank}-dimensional bytes do")
        shape = np.frombuffer(content, ">u4", rank, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (EOFError, gzip.BadGzipFile, ValueError, zlib.error) as error:
        raise DataError(f"{path} is damaged or is not an IDX file: {error}") from None


def open_idx(folder: Path, label_columns: Sequence[str] | None) -> Dataset:
    """Every pair of files in `folder`, in memory. `t10k` is the test split."""
    images, labels, split_of_row = [], [], []
    for prefix, files in idx_files(folder).items():
        if len(files) < 2:
            raise DataError(f"{next(iter(files.values()))} needs both its images and its labels")
        images.append(_read(files["images"], 3))
        labels.append(_read(files["labels"], 1))
        if len(images[-1]) != len(labels[-1]) or images[-1].shape[1:] != images[0].shape[1:]:
            raise DataError(
                f"{files['images']} holds images {list(images[-1].shape)}; expected "
                f"{[len(labels[-1]), *images[0].shape[1:]]}, one for each label"
            )
        split_of_row += [split_within(prefix.replace("t10k", "test"))[0]] * len(labels[-1])
    data = dataset_from_arrays(np.concatenate(images), {})
    columns = {"label": label_names(np.concatenate(labels))}
    chosen = choose_labels(columns, label_columns, len(data), folder, data.notes)
    return replace(data, labels=chosen, splits=rows_by_split(split_of_row))
