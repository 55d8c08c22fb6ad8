"""The evidence context: trust the attribute space that best explains the support's own labels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.maps import Maps

_BLOCK = 1 << 22  # similarities or mapped elements of one episode that are held at a time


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
        keys = maps.spaces(means)

        def evidence(rows: Tensor, columns: Tensor, mask: Tensor | None = None) -> Tensor:
            similarity, mapped = maps.similarity(rows, means), maps.spaces(rows)
            rule: dict[str, Any] = {"mask": mask, "metric": maps.metric, "temperature": temperature}
            log_p = ops.leave_one_out(similarity, mapped, keys, count, columns, **rule)
            return log_p.sum(-2, keepdim=True)

        step = max(1, _BLOCK // (self.n_attributes * max(labels.n_way, keys.shape[-1])))
        if points.shape[-2] <= step:
            total = evidence(points, labels.columns, labels.mask)
        else:
            per_row = [x.split(step, -1) for x in (labels.columns, labels.mask) if x is not None]
            blocks = zip(points.split(step, -2), *per_row, strict=True)
            total = functools.reduce(torch.add, (evidence(*block) for block in blocks))
        return self.log_beta.exp() * total
