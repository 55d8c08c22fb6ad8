"""Reading tensors without running a file's code, and writing files atomically."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch


def read(path: str | os.PathLike[str]) -> Any:
    """`torch.load` on the CPU, of tensors and plain containers only."""
    with open(path, "rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (
            pickle.UnpicklingError,
            RuntimeError,
            EOFError,
            OSError,
            LookupError,
            ValueError,
        ) as error:
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and plain containers"
            ) from error


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to write that appears whole or not at all; a failure leaves an old one as it was."""
    target = Path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")  # several processes may write
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)
