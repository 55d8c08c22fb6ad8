"""Where a data set's rows come from: image files, or arrays of images or features."""

import hashlib
import math
import os
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from leadnet_ext.data.errors import DataError, listing
from leadnet_ext.data.files import file_stamp
from leadnet_ext.data.images import image_size, to_uint8, value_range
from leadnet_ext.data.stored_arrays import StoredArray, blocks

BLOCK_BYTES = 8 << 20
_CHANNELS = (1, 3, 4)


def digest(content: bytes | memoryview) -> bytes:
    """16 bytes that stand for `content`."""
    return hashlib.sha256(content).digest()[:16]


class ImageFiles:
    """One image file per row. `origin` is the folder or table that listed them."""

    kind = "images"

    def __init__(self, paths: Sequence[str], origin: str | os.PathLike[str]) -> None:
        here = os.getcwd()
        self.paths = [os.path.normpath(os.path.join(here, path)) for path in paths]
        self.origin = os.path.realpath(origin)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def row_shape(self) -> tuple[int, ...]:
        """A typical `(H, W, C)`, from the headers of a few files."""
        sizes = filter(None, map(image_size, self.paths[:: max(1, len(self) // 32)]))
        side = statistics.median_low([min(size) for size in sizes] or [1])
        return side, side, 3

    def stamps(self) -> list[bytes]:
        """A key per row that changes when its file does."""
        stamps, missing = [], []
        for path in self.paths:
            try:
                stamps.append(digest(file_stamp(path)))
            except OSError as error:
                missing.append(f"{path}: {error.strerror}")
        if missing:
            raise DataError(f"{len(missing):,} image files are missing:{listing(missing)}")
        return stamps

    def read(self, rows: np.ndarray, step: int) -> Iterator[tuple[np.ndarray, list[str]]]:
        """`rows` and their paths, `step` at a time."""
        for part in blocks(rows, step):
            yield part, [self.paths[row] for row in part]


def rows_per_entry(shape: Sequence[int]) -> int:
    """1, or the second size of an image array arranged as `[class, example, ...]`."""
    by_class = len(shape) == 4 and shape[1] not in _CHANNELS and shape[3] not in _CHANNELS
    return shape[1] if by_class or len(shape) == 5 else 1


def _layout(array: np.ndarray | StoredArray, name: str) -> tuple[tuple[int, ...], bool]:
    """One row's shape, `(D,)` or `(H, W, C)`, and whether it is stored channels first."""
    shape = tuple(array.shape[1 if rows_per_entry(array.shape) == 1 else 2 :])
    if array.dtype.kind in "biuf" and 0 not in array.shape:
        if len(shape) in (1, 2):
            return (*shape, 1) if len(shape) == 2 else shape, False
        if len(shape) == 3 and shape[2] in _CHANNELS:
            return shape, False
        if len(shape) == 3 and shape[0] in _CHANNELS:
            return (*shape[1:], shape[0]), True
    raise DataError(
        f"{name}: expected numbers, as features [R, D] or images [R, H, W], [R, H, W, C] or "
        f"[R, C, H, W]; got {array.dtype} {list(array.shape)}"
    )


class Arrays:
    """The rows of one or more arrays, end to end. `origin` is empty for arrays in memory."""

    def __init__(
        self, parts: Sequence[np.ndarray | StoredArray], name: str, bgr: bool = False
    ) -> None:
        self.parts, self.bgr = list(parts), bgr
        layouts = {_layout(part, name) for part in parts}
        if len(layouts) > 1:
            raise DataError(f"{name}: the arrays differ in shape: {[p.shape for p in parts]}")
        self.row_shape, self._channels_first = layouts.pop()
        self.kind = "features" if len(self.row_shape) == 1 else "images"
        self._stored = [part for part in parts if isinstance(part, StoredArray)]
        self.origin = "\n".join(f"{part.path.resolve()}:{part.member}" for part in self._stored)
        self.black_and_white = (0.0, 255.0)
        if self.kind == "images":
            try:
                self.black_and_white = value_range(self._blocks(len(self)))
            except DataError as error:
                raise DataError(f"{name}: {error}") from error

    def __len__(self) -> int:
        return sum(part.shape[0] * rows_per_entry(part.shape) for part in self.parts)

    def stamps(self) -> list[bytes]:
        """A key per row that changes when any of the files does."""
        files = b"".join(file_stamp(part.path.resolve()) for part in self._stored)
        prefix = digest(files + bytes([self.bgr]))[:10]
        return [prefix + row.to_bytes(6, "little") for row in range(len(self))]

    def read(self, rows: np.ndarray, step: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The sorted `rows` and their values, about `step` at a time; images as 8-bit HWC."""
        start = 0
        for block in self._blocks(step):
            first, last = np.searchsorted(rows, [start, start + len(block)])
            if first < last:
                values = block[rows[first:last] - start]
                if self.kind == "images":
                    values = to_uint8(values, *self.black_and_white)
                yield rows[first:last], values
            start += len(block)

    def _blocks(self, step: int) -> Iterator[np.ndarray]:
        for part in self.parts:
            fitting = BLOCK_BYTES // (math.prod(self.row_shape) * part.dtype.itemsize)
            for block in blocks(part, max(1, min(step, fitting) // rows_per_entry(part.shape))):
                if self._channels_first:
                    block = np.moveaxis(block, -3, -1)
                block = block.reshape(-1, *self.row_shape)
                if self.bgr and self.row_shape[2:] in ((3,), (4,)):
                    block = block[..., [2, 1, 0, 3][: self.row_shape[2]]]
                yield block
