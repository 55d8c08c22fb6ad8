"""The cache's format on disk: two files that only ever grow.

`rows.bin` holds decoded rows end to end. `index.bin` holds 32 bytes for each: a stamp of the
file it came from, and a digest of its content. A row counts once its index entry is written,
which happens after the row is safely on disk. So an interruption loses only the last rows, and
a reader's map stays valid while another process appends.
"""

import json
import os
from pathlib import Path

import numpy as np

from leadnet_ext.data.errors import check_version

FORMAT_VERSION = 1
_ENTRY = np.dtype([("stamp", "V16"), ("digest", "V16")])


class RowLog:
    """The rows in `folder`, each of dtype `row`. Writers must hold the folder's lock."""

    def __init__(self, folder: Path, row: np.dtype) -> None:
        self.folder, self.row = folder, row
        self._rows, self._index = folder / "rows.bin", folder / "index.bin"

    def prepare(self, origin: str) -> None:
        """Create the files, or cut off what an interrupted writer left unfinished."""
        about = self.folder / "about.json"
        if about.exists() and about.stat().st_size:
            version = json.loads(about.read_bytes())["format_version"]
            check_version(version, FORMAT_VERSION, f"The cache {self.folder}")
        else:
            about.write_text(json.dumps({"format_version": FORMAT_VERSION, "origin": origin}))
        self._rows.touch()
        self._index.touch()
        count = len(self)
        os.truncate(self._index, count * _ENTRY.itemsize)
        os.truncate(self._rows, count * self.row.itemsize)

    def __len__(self) -> int:
        entries = self._index.stat().st_size // _ENTRY.itemsize
        return min(entries, self._rows.stat().st_size // self.row.itemsize)

    def entries(self) -> np.ndarray:
        """Each row's `stamp` and `digest`."""
        return np.fromfile(self._index, _ENTRY, len(self))

    def values(self) -> np.ndarray:
        """All rows, mapped and read-only."""
        return np.asarray(
            np.memmap(self._rows, self.row.base, "r", shape=(len(self), *self.row.shape))
        )

    def append(self, values: np.ndarray, stamps: list[bytes], digests: list[bytes]) -> None:
        with self._rows.open("ab") as rows:
            rows.write(values.data)
            rows.flush()
            os.fsync(rows.fileno())
        with self._index.open("ab") as index:
            index.write(b"".join(a + b for a, b in zip(stamps, digests, strict=True)))

    def clear(self) -> None:
        """Start again in new files, so that maps of the old ones stay valid."""
        for path in (self._index, self._rows):
            path.unlink()
            path.touch()
