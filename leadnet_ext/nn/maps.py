"""The attribute maps L_c.

Each kind turns rows `[..., R, D]` into points `[..., R, P]` and compares points. That first step
is linear, so the mean of a class's points is the point of its prototype: no row is mapped twice.
"""

from typing import Any

import torch
from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.reference import checks
from leadnet_ext.reference.gemm import product


class Maps(nn.Module):
    """No map: one space, the features themselves."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        self.metric = options.metric

    def forward(self, rows: Tensor) -> Tensor:
        """`[..., R, D]` -> points `[..., R, P]`."""
        return rows

    def spaces(self, points: Tensor) -> Tensor:
        """`[..., R, P]` -> `[..., R, C, E]`."""
        return points.unsqueeze(-2)

    def similarity(self, query: Tensor, key: Tensor) -> Tensor:
        """`[..., Q, P]`, `[..., N, P]` -> `[..., Q, N, C]`."""
        return ops.attribute_similarity(query, key, **self._op_arguments())

    def logits(self, query: Tensor, key: Tensor, **fusion: Any) -> Tensor:
        """`[..., Q, P]`, `[..., N, P]` -> `[..., Q, N]`."""
        return ops.attribute_logits(query, key, **self._op_arguments(), **fusion)

    def _op_arguments(self) -> dict[str, Any]:
        return {"metric": self.metric}


class DiagonalMaps(Maps):
    """`x * (1 + scale_offset[c]) + shift[c]`: weight decay pulls each map to the identity."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__(options)
        shape, bound = (options.n_attributes, options.dim), options.dim**-0.5
        self.scale_offset = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.shift = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))

    def spaces(self, points: Tensor) -> Tensor:
        return torch.addcmul(self.shift, points.unsqueeze(-2), 1 + self.scale_offset)

    def _op_arguments(self) -> dict[str, Any]:
        return {"metric": self.metric, "scale": 1 + self.scale_offset, "shift": self.shift}


class LinearMaps(Maps):
    """`x @ weight[:, c]`. The weight is stored `[D, C, E]`, which one GEMM reads in place."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__(options)
        weight = torch.empty(options.dim, options.n_attributes, options.map_dim)
        bound = (3 / options.dim) ** 0.5  # keeps the variance of the features
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.sizes = options.n_attributes, options.map_dim

    def forward(self, rows: Tensor) -> Tensor:
        weight = self.weight
        checks.tensor("weight", weight, rows)
        return product(rows, weight.flatten(1))

    def spaces(self, points: Tensor) -> Tensor:
        return torch.unflatten(points, -1, self.sizes)

    def similarity(self, query: Tensor, key: Tensor) -> Tensor:
        return ops.mapped_similarity(self.spaces(query), self.spaces(key), metric=self.metric)

    def logits(self, query: Tensor, key: Tensor, **fusion: Any) -> Tensor:
        return ops.mapped_logits(self.spaces(query), self.spaces(key), metric=self.metric, **fusion)


MAPS = {"none": Maps, "diagonal": DiagonalMaps, "linear": LinearMaps}
