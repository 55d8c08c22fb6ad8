"""The rules for precision that every op follows, and two stable building blocks."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

NORM_FLOOR = 1e-12


def promoted(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype that holds all the given tensors."""
    dtype = first.dtype
    for other in others:
        if other is not None and other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    return dtype


def accumulator(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype that an op computes in: float64 if any input has it, otherwise float32."""
    return torch.float64 if promoted(first, *others) == torch.float64 else torch.float32


def autocasting(like: Tensor) -> bool:
    return not like.is_meta and torch.is_autocast_enabled(like.device.type)


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def as_result(out: Tensor, first: Tensor, *others: Tensor | None) -> Tensor:
    """Round accumulated `out` to its inputs' dtype. Under autocast it stays as it is."""
    if first.dtype == out.dtype or autocasting(out):
        return out
    return out.to(promoted(first, *others))


def full_precision(like: Tensor) -> AbstractContextManager:
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def normalize(rows: Tensor) -> Tensor:
    """`F.normalize`, with derivatives of every order finite on a zero row."""
    return rows / rows.square().sum(-1, keepdim=True).clamp_min(NORM_FLOOR**2).sqrt()


def log_softmax_and_sum(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """`log_softmax` and `logsumexp`; both are -inf with gradient 0 where all of `dim` is -inf."""
    empty = x.isneginf().all(dim, keepdim=True)
    x = x.masked_fill(empty, 0)
    total = x.logsumexp(dim, keepdim=True).masked_fill(empty, -torch.inf)
    return x.log_softmax(dim).masked_fill(empty, -torch.inf), total.squeeze(dim)
