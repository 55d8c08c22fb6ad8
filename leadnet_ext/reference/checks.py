"""Argument checks. An op and its twin share them, so both refuse the same calls."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
BOOLS = (torch.bool,)


def tensor(
    name: str, value: object, like: Tensor | None = None, dtypes: tuple[torch.dtype, ...] = FLOATS
) -> torch.Size:
    """Require a tensor of one of `dtypes` on the device of `like`, and return its shape."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must have dtype {expected}, got {value.dtype}")
    if like is not None and value.device != like.device:
        raise ValueError(
            f"{name} must be on {like.device}, as the first argument is, got {value.device}"
        )
    return value.shape


def bad_shape(name: str, expected: str, got: Sequence[int]) -> ValueError:
    return ValueError(f"{name} must have shape {expected}, got {list(got)}")


def shaped(name: str, value: Tensor | None, like: Tensor, axes: str, shape: Sequence[int]) -> None:
    """Require an optional float tensor to have exactly `shape`."""
    if value is not None and tensor(name, value, like) != shape:
        raise bad_shape(name, f"{axes} = {list(shape)}", value.shape)


def broadcast(name: str, value: Tensor | None, like: Tensor, full: tuple[int, ...]) -> None:
    """Require `[C]` or the rank of `full`, which is `[..., Q, N, C]`; sizes of 1 broadcast."""
    if value is None:
        return
    shape = tensor(name, value, like)
    if len(shape) in (1, len(full)):
        for size, expected in zip(shape, full[-len(shape) :], strict=True):
            if size != 1 and size != expected:
                break
        else:
            return
    either = f"[C] = {list(full[-1:])} or [..., Q, N, C] = {list(full)} (sizes of 1 broadcast)"
    raise bad_shape(name, either, shape)


def per_row(
    name: str, value: Tensor, rows: Tensor, dtypes: tuple[torch.dtype, ...] = INTEGERS
) -> None:
    """Require one value for each of `rows` `[..., M, D]`: `[..., M]`, or `[M]` for the batch."""
    one_each(name, value, rows, rows.shape[:-1], dtypes)


def one_each(
    name: str,
    value: Tensor,
    like: Tensor,
    full: Sequence[int],
    dtypes: tuple[torch.dtype, ...] = INTEGERS,
) -> None:
    """Require the shape `full`, or its last axis alone."""
    shape = tensor(name, value, like, dtypes)
    if shape != (full[-1:] if len(shape) == 1 else full):
        shared = f" or {list(full[-1:])}" if len(full) > 1 else ""
        raise bad_shape(name, f"{list(full)}{shared}, one for each row", shape)


def labelled_rows(name: str, rows: Tensor, labels: Tensor, mask: Tensor | None) -> None:
    if len(tensor(name, rows)) < 2:
        raise bad_shape(name, "[..., M, D]", rows.shape)
    per_row("labels", labels, rows)
    if mask is not None:
        per_row("mask", mask, rows, BOOLS)


def option(name: str, value: str, choices: tuple[str, ...]) -> int:
    """The position of `value` in `choices`, which is its enumerator in the kernels."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices.index(value)


def number(name: str, value: float) -> None:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")


def temperature(value: float | Tensor, like: Tensor) -> tuple[Tensor | None, float]:
    """A temperature as kernels take it: a tensor, or None and a number."""
    if type(value) is float and 0 < value < math.inf:
        return None, value
    if isinstance(value, Tensor):
        shaped("temperature", value, like, "0-d", ())
        return value, 1.0
    number("temperature", value)
    if value <= 0:
        raise ValueError(f"temperature must be positive, got {value}")
    return None, float(value)


def class_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be the number of classes, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")


def readable(values: Tensor) -> bool:
    """Whether Python may branch on these values: no device has to wait, and nothing traces."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return (
        values.is_cpu
        and type(values) is Tensor
        and not torch.jit.is_tracing()
        and not torch._C._len_torch_dispatch_stack()
    )
