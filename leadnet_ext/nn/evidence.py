"""The evidence context: trust the attribute space that best explains the support's own labels."""

import math

import torch
from torch import Tensor, nn

from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.maps import Maps

_BLOCK = 1 << 22  # similarities of one episode that are held at a time


class EvidenceContext(nn.Module):
    """`v = softmax_c(β Σ_i log P_c(y_i | x_i, support without i))`, with β learned."""

    def __init__(self, n_attributes: int) -> None:
        super().__init__()
        self.n_attributes = n_attributes
        self.log_beta = nn.Parameter(torch.full((), math.log(0.3)))

    def forward(
        self,
        points: Tensor,
        labels: SupportLabels,
        means: Tensor,
        count: Tensor,
        maps: Maps,
        temperature: Tensor | float,
    ) -> Tensor:
        """Points `[..., M, P]`, class means `[..., N, P]` and sizes -> logits `[..., 1, C]`."""
        others = count.gather(-1, labels.columns).unsqueeze(-1) - 1
        own_mean = means.gather(-2, labels.columns.unsqueeze(-1).expand(points.shape))
        left_out = own_mean + (own_mean - points) / others.clamp_min(1)
        own = maps.similarity(points.unsqueeze(-2), left_out.unsqueeze(-2)).squeeze(-2)
        classes = torch.arange(labels.n_way, device=count.device).unsqueeze(-1)
        empty = (count == 0)[..., None, :, None]

        def log_likelihood(rows: Tensor, own: Tensor, columns: Tensor) -> Tensor:
            is_own = columns[..., None, None] == classes
            z = torch.where(is_own, own, maps.similarity(rows, means)) / temperature
            log_p = z.masked_fill(empty & ~is_own, -math.inf).log_softmax(-2)
            return log_p.where(is_own, 0).sum(-2)

        step = max(1, _BLOCK // (labels.n_way * self.n_attributes))
        blocks = points.split(step, -2), own.split(step, -3), labels.columns.split(step, -1)
        log_p = torch.cat([log_likelihood(*block) for block in zip(*blocks, strict=True)], -2)
        counted = others > 0  # the only row of a class has nothing to be recognised by
        if labels.mask is not None:
            counted = counted & labels.mask.unsqueeze(-1)
        return self.log_beta.exp() * (log_p * counted).sum(-2, keepdim=True)
