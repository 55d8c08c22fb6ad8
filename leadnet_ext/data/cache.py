"""Decoding each row once, into a memory-mapped cache."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from leadnet_ext.data.dataset import Dataset
from leadnet_ext.data.decoding import as_tensor, decode_rows, stored_row
from leadnet_ext.data.errors import DataError
from leadnet_ext.data.preprocessing import Preprocessing
from leadnet_ext.data.row_log import RowLog
from leadnet_ext.data.sources import digest

Progress = Callable[[int, int], None]


def _as_integers(digests: np.ndarray) -> Tensor:
    return torch.from_numpy(digests.view("<i8")[::2].copy())


class RowStore:
    """Decoded rows by index: `store[rows]` is uint8 `[..., C, S, S]` or float32 `[..., D]`.

    `digests`, int64 `[R]`, are equal for rows of equal content, in any data set. `fingerprint`
    changes with any row, label or given split. A pickled store carries its path, not its pixels.
    """

    def __init__(
        self, data: Dataset, values: np.ndarray | RowLog, slots: np.ndarray, digests: np.ndarray
    ) -> None:
        self._log = values if isinstance(values, RowLog) else None
        self._values = values.values() if isinstance(values, RowLog) else values
        self._slots, self.digests = slots, _as_integers(digests)
        splits = {name: rows.tolist() for name, rows in data.splits.items()}
        text = json.dumps([data.labels.columns, data.labels.classes, splits]).encode()
        content = digests.tobytes() + data.labels.codes.numpy().tobytes() + text
        if data.labels.groups is not None:
            content += data.labels.groups.numpy().tobytes()
        self.fingerprint = hashlib.sha256(content).hexdigest()

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, rows: Tensor | np.ndarray | list[int] | slice | int) -> Tensor:
        index = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        return as_tensor(self._values.take(self._slots[index], axis=0))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if self._log is None else vars(self) | {"_values": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._log is not None:
            self._values, found = self._log.values(), self._log.entries()["digest"]
            if self._slots.max() >= len(found) or not self.digests.equal(
                _as_integers(found[self._slots])
            ):
                raise DataError(f"The cache {self._log.folder} was rebuilt while in use")


def default_cache_dir() -> Path:
    """`$LEADNET_CACHE`, or `leadnet_ext` in the user's cache folder."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("LEADNET_CACHE") or Path(home, "leadnet_ext")).expanduser()


def cache_rows(
    data: Dataset,
    preprocessing: Preprocessing,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> RowStore:
    """Check and decode every row that the cache lacks, and return all of them by index.

    Only new and changed files are decoded, also after an interruption. Several processes may
    call this at once. Data that is already in memory stays there. `workers` is a number of
    processes, by default used only for long jobs. `progress(done, total)` counts rows.
    """
    preprocessing.check(data)
    row = stored_row(preprocessing)

    def decoded(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, list[bytes]]]:
        done = 0
        for part, values in decode_rows(data, preprocessing, rows, workers, keep_going=True):
            yield part, values, [digest(value.data) for value in values]
            done += len(part)
            if progress:
                progress(done, len(rows))

    if not data.source.origin:
        slots = np.arange(len(data))
        held, digests = np.empty(len(data), row), np.empty(len(data), "V16")
        for part, values, hashes in decoded(slots):
            held[part], digests[part] = values, hashes
        return RowStore(data, held, slots, digests)

    root = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
    folder = root / digest(os.fsencode(f"{data.source.origin}{preprocessing.geometry}{row}")).hex()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # as private as the images may be
    stamps = data.source.stamps()
    with FileLock(folder / "lock"):
        log = RowLog(folder, row)
        log.prepare(data.source.origin)
        slots = _slots(log, stamps)
        stale = len(log) - (slots >= 0).sum()
        if 2 * stale > len(log):
            log.clear()
            slots[:] = -1
        missing = np.flatnonzero(slots < 0)
        needed, free = len(missing) * row.itemsize, shutil.disk_usage(folder).free
        if needed > free:
            raise DataError(
                f"The decoded data needs {needed / 1e6:,.0f} MB, and {root} has {free / 1e6:,.0f} "
                "MB free. Set LEADNET_CACHE to another folder, or choose a smaller image size."
            )
        if len(missing):
            for part, values, hashes in decoded(missing):
                log.append(values, [stamps[index] for index in part], hashes)
            slots = _slots(log, stamps)
        return RowStore(data, log, slots, log.entries()["digest"][slots])


def _slots(log: RowLog, stamps: list[bytes]) -> np.ndarray:
    """Where each stamp is in the log, or -1."""
    known = {stamp: slot for slot, stamp in enumerate(log.entries()["stamp"].tolist())}
    return np.array([known.get(stamp, -1) for stamp in stamps], np.int64)
