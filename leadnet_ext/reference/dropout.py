"""Counter-based dropout: the twin of csrc/math/dropout.h, bit for bit."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_seed(like: Tensor, dropout_p: float) -> Tensor | None:
    """A seed from torch's generator for the device of `like`, or None without dropout."""
    return torch.randint(2**62, (), device=like.device) if dropout_p > 0 else None


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    return ((x ^ (x >> 15)) * 0x735A2D97) & _WORD


def dropout(mapped: Tensor, seed: Tensor, side: int, dropout_p: float) -> Tensor:
    """Drop elements of `mapped` `[..., R, C, E]`. `side` is 0 for queries and 1 for keys."""
    rows = mapped.shape[:-1]
    counter = 2 * torch.arange(rows.numel(), device=mapped.device).view(*rows, 1) + side
    key = _mix(_mix(counter ^ seed) + (counter >> 32) + (seed >> 32))
    bits = _mix(key + torch.arange(mapped.shape[-1], device=mapped.device) * 0x9E3779B9)
    return mapped * ((bits >= int(dropout_p * 2**32)).to(mapped.dtype) / (1 - dropout_p))
