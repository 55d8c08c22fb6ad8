"""The evidence context: trust the attribute space that best explains the support's own labels."""

import functools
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
        self.log_beta = nn.Parameter(torch.full((), math.log(0.1)))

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
        classes = torch.arange(labels.n_way, device=count.device)
        empty = (count == 0).unsqueeze(-2)

        def evidence(rows: Tensor, columns: Tensor, others: Tensor, counted: Tensor) -> Tensor:
            is_own = columns == classes
            own_mean = (is_own.to(means.dtype) @ means).to(rows.dtype)  # gather would need atomics
            left_out = torch.lerp(own_mean, rows, -1 / others.to(rows.dtype))
            own = maps.similarity(rows.unsqueeze(-2), left_out.unsqueeze(-2)).squeeze(-2)
            z = torch.where(is_own.unsqueeze(-1), own, maps.similarity(rows, means)) / temperature
            log_p = z.masked_fill((empty & ~is_own).unsqueeze(-1), -math.inf).log_softmax(-2)
            return log_p.where((is_own & counted).unsqueeze(-1), 0).sum((-3, -2))

        others = count.gather(-1, labels.columns).unsqueeze(-1) - 1
        counted = others > 0  # the only row of a class has nothing to be recognised by
        if labels.mask is not None:
            counted = counted & labels.mask.unsqueeze(-1)
        per_row = points, labels.columns.unsqueeze(-1), others.clamp_min(1), counted
        step = max(1, _BLOCK // (labels.n_way * self.n_attributes))
        if points.shape[-2] <= step:
            total = evidence(*per_row)
        else:
            blocks = zip(*(part.split(step, -2) for part in per_row), strict=True)
            total = functools.reduce(torch.add, (evidence(*block) for block in blocks))
        return (self.log_beta.exp() * total).unsqueeze(-2)
