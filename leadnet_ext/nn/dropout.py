"""Input dropout that a common offset of the features does not turn into noise."""

import torch
from torch import Tensor

_LEVELS = 1 << 16


def _kept(rows: Tensor, rate: float) -> Tensor:
    """0 or `1 / (1 - rate)` for each element. The CPU draws slowly, so there a draw serves four."""
    if not rows.is_cpu or torch.compiler.is_compiling():
        return (torch.rand_like(rows, dtype=torch.float32) >= rate).to(rows.dtype) / (1 - rate)
    dropped, width = min(round(rate * _LEVELS), _LEVELS - 1), rows.shape[-1]
    shape = (*rows.shape[:-1], (width + 3) // 4)
    bits = torch.randint(-(2**63), 2**63 - 1, shape, device=rows.device).view(torch.int16)
    kept = bits[..., :width] >= dropped - _LEVELS // 2
    return kept.to(rows.dtype).mul_(_LEVELS / (_LEVELS - dropped))


def centred_dropout(rows: Tensor, support: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """Dropout on the difference of `rows` from the mean of `support`, whose masked rows are 0."""
    if mask is None and support.shape[-2] > 0:
        mean = support.mean(-2, keepdim=True)
    else:
        count = 1 if mask is None else mask.sum(-1).clamp_min(1)[..., None, None]
        mean = (support / count).sum(-2, keepdim=True)
    return torch.lerp(mean.to(rows.dtype), rows, _kept(rows, rate))
