"""Arrays in npz, npy and pickle files, read a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from leadnet_ext.data.errors import DataError
from leadnet_ext.data.pickles import load_pickle, read_pickle


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise DataError(f"{path} is damaged or is not a NumPy file: {error}") from error


@contextmanager
def _npy_stream(path: Path, member: str) -> Iterator[IO[bytes]]:
    with _reading(path):
        if member:
            with zipfile.ZipFile(path) as archive, archive.open(member) as stream:
                yield stream
        else:
            with path.open("rb") as stream:
                yield stream


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


@dataclass(frozen=True)
class StoredArray:
    """An npy file, or one `member` of an npz file."""

    path: Path
    member: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def load(self) -> np.ndarray:
        with _npy_stream(self.path, self.member) as stream:
            if not self.dtype.hasobject:
                return np.lib.format.read_array(stream, allow_pickle=False)
            _header(stream)
            return read_pickle(stream, self.path)

    def blocks(self, step: int) -> Iterator[np.ndarray]:
        """`step` entries of the first axis at a time."""
        with _npy_stream(self.path, self.member) as stream:
            if _header(stream)[1]:  # in Fortran order, no row is in one place
                yield from blocks(self.load(), step)
                return
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            for start in range(0, self.shape[0], step):
                count = min(step, self.shape[0] - start)
                block = np.frombuffer(stream.read(count * row_bytes), self.dtype)
                yield block.reshape(count, *self.shape[1:])


class PickledArray(StoredArray):
    """The entry `member` of a pickled dictionary. A pickle can only be read whole."""

    def load(self) -> np.ndarray:
        return np.asarray(load_pickle(self.path)[self.member])

    def blocks(self, step: int) -> Iterator[np.ndarray]:
        return blocks(self.load(), step)


def blocks(array: np.ndarray | StoredArray, step: int) -> Iterator[np.ndarray]:
    if isinstance(array, StoredArray):
        return array.blocks(step)
    return (array[start : start + step] for start in range(0, len(array), step))


def arrays_in(path: Path) -> dict[str, StoredArray]:
    """The arrays of an npz file by key (of an npy file, as `arr_0`). Reads only headers."""
    members = [""]
    if path.suffix.lower() != ".npy":
        with _reading(path), zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {}
    for member in members:
        with _npy_stream(path, member) as stream:
            shape, _, dtype = _header(stream)
        arrays[member.removesuffix(".npy") or "arr_0"] = StoredArray(path, member, shape, dtype)
    return arrays
