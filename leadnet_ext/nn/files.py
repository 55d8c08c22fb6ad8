"""Files of tensors, read without running any of their code."""

import os
import pickle
import uuid
from pathlib import Path
from typing import Any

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


def write(path: str | os.PathLike[str], content: Any) -> None:
    """`torch.save`, such that a failure leaves an existing file as it was."""
    target = Path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
