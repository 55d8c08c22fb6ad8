"""Versioned files of tensors and JSON that appear whole or not at all, and hold no code."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from leadnet_ext.nn.files import atomic_file

FORMAT_VERSION = 1


def check_version(record: Mapping[str, Any], source: object) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise ValueError(f"{source} was not written by leadnet_ext: it has no format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this leadnet_ext reads up to "
            f"{FORMAT_VERSION}: upgrade leadnet_ext"
        )


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def to_json(record: Mapping[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1, allow_nan=False)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """A compressed npz file."""
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    write_bytes(path, content.getvalue())


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_bytes(path, f"{to_json(record)}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    check_version(record if isinstance(record, dict) else {}, path)
    return record


def write_tensors(
    path: Path, kind: str, tensors: Mapping[str, torch.Tensor], record: Mapping[str, Any]
) -> None:
    """Write a safetensors file whose header says what ``kind`` of file it is."""
    header = json.dumps({"format_version": FORMAT_VERSION, "kind": kind, **record})
    # safetensors refuses tied weights and channels-last strides; copies have neither.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    write_bytes(path, save(copies, {"leadnet_ext": header}))


def read_tensors(
    path: Path, kind: str, *, header_only: bool = False
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            record = json.loads((file.metadata() or {}).get("leadnet_ext", "{}"))
            check_version(record, path)
            if record.get("kind") != kind:
                raise ValueError(f"{path} holds a {record.get('kind')}, not a {kind}")
            names = [] if header_only else file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, record
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a {kind} file: {error}") from None
