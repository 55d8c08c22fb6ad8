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
        columns = labels.columns.unsqueeze(-1)
        others = count.gather(-1, labels.columns).unsqueeze(-1) - 1
        own_mean = means.gather(-2, columns.expand(points.shape))
        left_out = own_mean + (own_mean - points) / others.clamp_min(1)
        own = maps.similarity(points.unsqueeze(-2), left_out.unsqueeze(-2)).squeeze(-2)
        rivals = (columns != torch.arange(labels.n_way, device=columns.device)) & (
            count.unsqueeze(-2) > 0
        )
        step = max(1, _BLOCK // (labels.n_way * self.n_attributes))
        surprise = []
        for start in range(0, max(1, points.shape[-2]), step):
            block = slice(start, start + step)
            lead = (
                maps.similarity(points[..., block, :], means) - own[..., block, :, :]
            ) / temperature
            lead = lead.masked_fill(~rivals[..., block, :, None], -math.inf)
            surprise.append(nn.functional.pad(lead, (0, 0, 0, 1)).logsumexp(-2))
        counted = others > 0
        if labels.mask is not None:
            counted = counted & labels.mask.unsqueeze(-1)
        total = (torch.cat(surprise, -2) * counted).sum(-2, keepdim=True)
        return -self.log_beta.exp() * total
