"""Input dropout that a common offset of the features does not turn into noise."""

import torch
from torch import Tensor


def centred_dropout(rows: Tensor, support: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """Dropout on the difference of `rows` from the mean of `support`, whose masked rows are 0."""
    count = support.shape[-2] if mask is None else mask.sum(-1).clamp_min(1)[..., None, None]
    mean = (support / count).sum(-2, keepdim=True).to(rows.dtype)
    kept = torch.rand_like(rows, dtype=torch.float32) >= rate  # on CPU, twice bernoulli_'s speed
    return torch.lerp(mean, rows, kept.to(rows.dtype).div_(1 - rate))
