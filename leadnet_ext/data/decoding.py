"""Turning a data set's rows into fixed-size arrays, in worker processes when that pays."""

import itertools
import math
import time
from collections.abc import Iterator

import joblib
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from leadnet_ext.data.dataset import Dataset
from leadnet_ext.data.errors import DataError, listing
from leadnet_ext.data.images import Geometry, fit_image, read_image
from leadnet_ext.data.preprocessing import Preprocessing
from leadnet_ext.data.sources import BLOCK_BYTES, ImageFiles

_FILES_PER_TASK = 64
_SECONDS_MEASURED = 0.5
_SECONDS_WORTH_WORKERS = 10.0  # each one spends a few seconds importing torch
_MAX_DEFAULT_WORKERS = 8

Decoded = tuple[np.ndarray, np.ndarray, dict[int, str]]  # good rows, their values, bad rows


def stored_row(preprocessing: Preprocessing) -> np.dtype:
    """One decoded row: uint8 `[S, S, C]` or float32 `[D]`."""
    if geometry := preprocessing.geometry:
        return np.dtype(("u1", (geometry.side, geometry.side, geometry.channels)))
    return np.dtype(("<f4", (preprocessing.size,)))


def as_tensor(values: np.ndarray) -> Tensor:
    """Decoded rows as `[..., C, S, S]`, without a copy, or as `[..., D]`."""
    tensor = torch.from_numpy(values)
    return tensor.movedim(-1, -3) if tensor.dtype == torch.uint8 else tensor


def _decode(rows: np.ndarray, raw: list[str] | np.ndarray, geometry: Geometry | None) -> Decoded:
    problems = {}
    if geometry is None:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(raw, np.float32)
        good = np.isfinite(values).all(1)
        problems = dict.fromkeys(rows[~good].tolist(), "its features include NaN or infinity")
        return rows[good], values[good], problems
    shape = (len(rows), geometry.side, geometry.side, geometry.channels)
    if isinstance(raw, np.ndarray) and raw.shape == shape:
        return rows, np.ascontiguousarray(raw), problems
    values, good = np.empty(shape, np.uint8), np.ones(len(rows), bool)
    for index, item in enumerate(raw):
        if isinstance(item, np.ndarray):
            pixels = item[..., 0] if item.shape[-1] == 1 else item
            values[index] = fit_image(Image.fromarray(pixels), geometry)
            continue
        try:
            values[index] = read_image(item, geometry)
        except DataError as error:
            problems[int(rows[index])], good[index] = str(error), False
    return rows[good], values[good], problems


def _results(
    data: Dataset, preprocessing: Preprocessing, rows: np.ndarray, workers: int | None
) -> Iterator[Decoded]:
    step = math.ceil(BLOCK_BYTES / stored_row(preprocessing).itemsize)
    from_files = isinstance(data.source, ImageFiles)
    tasks = data.source.read(rows, min(step, _FILES_PER_TASK) if from_files else step)
    geometry, done, spent = preprocessing.geometry, 0, 0.0
    if workers is None or workers <= 1:
        for part, raw in tasks:
            started = time.thread_time()
            result = _decode(part, raw, geometry)
            done, spent = done + len(part), spent + time.thread_time() - started
            yield result
            ahead = spent / done * (len(rows) - done)
            long_job = spent > _SECONDS_MEASURED and ahead > _SECONDS_WORTH_WORKERS
            if workers is None and from_files and long_job:
                workers = min(joblib.cpu_count(), _MAX_DEFAULT_WORKERS)
                break
        else:
            return
    # loky spawns fresh interpreters, and needs no `__main__` guard in the user's script. A round
    # of tasks at a time bounds what waits in memory for a slow consumer.
    with joblib.Parallel(workers, backend="loky", max_nbytes=None) as pool:
        while batch := list(itertools.islice(tasks, 8 * workers)):
            yield from pool(joblib.delayed(_decode)(*task, geometry) for task in batch)


def decode_rows(
    data: Dataset,
    preprocessing: Preprocessing,
    rows: np.ndarray | None = None,
    workers: int | None = None,
    *,
    keep_going: bool = False,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield sorted `rows` (default: all) with their values, a block at a time.

    After a bad row the rest are only checked, unless `keep_going`. At the end one `DataError`
    names all the bad ones.
    """
    preprocessing.check(data)
    rows = np.arange(len(data)) if rows is None else rows
    problems: dict[int, str] = {}
    for good, values, bad in _results(data, preprocessing, rows, workers):
        problems |= bad
        if len(good) and (keep_going or not problems):
            yield good, values
    if problems:
        prefix = "" if isinstance(data.source, ImageFiles) else "row "
        lines = [f"{prefix}{data.ids[row]}: {reason}" for row, reason in problems.items()]
        raise DataError(
            f"{len(lines):,} of {len(data):,} rows cannot be read. "
            f"Repair or remove:{listing(lines, 20)}"
        )
