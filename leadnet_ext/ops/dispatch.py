"""Decides between a kernel and its twin."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import native
from ..reference.numerics import transformed


class _Choice(threading.local):
    reference = False


_choice = _Choice()
_warned: set[str] = set()


@contextmanager
def use_reference() -> Iterator[None]:
    """Run this thread's ops as their plain PyTorch twins, to compare results or time."""
    before, _choice.reference = _choice.reference, True
    try:
        yield
    finally:
        _choice.reference = before


def has_kernel(first: Tensor) -> bool:
    """Whether the call that `first` leads goes to a kernel. Warns once for a device without one."""
    if _choice.reference or transformed():
        return False
    if first.is_cpu or first.is_meta or (first.is_cuda and native.CUDA_PROBLEM is None):
        return True
    if not torch.compiler.is_compiling():
        _warn_once(first.device.type)
    return False


def _warn_once(device: str) -> None:
    if device in _warned:
        return
    _warned.add(device)
    reason = "there are kernels for CPU and CUDA only."
    if device == "cuda":
        reason = (
            f"{native.CUDA_PROBLEM}. To get them, put nvcc on PATH and install again from source:"
            " LEADNET_CUDA=1 pip install --no-build-isolation --no-deps --force-reinstall ."
        )
    warnings.warn(
        f"leadnet_ext runs its slower PyTorch reference on {device} tensors: {reason}", stacklevel=4
    )
