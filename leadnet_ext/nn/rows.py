"""Rows, together with what a head derives from each row alone."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leadnet_ext.nn.options import HeadOptions


class Rows(NamedTuple):
    """A field is None where the head has no use for it, or has yet to compute it."""

    points: Tensor  # [..., R, P]
    features: Tensor | None = None  # [..., R, D]
    kappa_logits: Tensor | None = None  # [..., R, C]
    triplet_terms: Tensor | None = None  # [..., R, 3 H]

    def join(self, other: "Rows") -> "Rows":
        joined: list[Any] = [
            None if ours is None or theirs is None else torch.cat([ours, theirs], -2)
            for ours, theirs in zip(self, other, strict=True)
        ]
        return Rows(*joined)


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """What `Head.encode` returns. `encoded[index]` stands for `features[index]` in a head's call.

    Indexing copies nothing: the head gathers only the parts that it needs.
    """

    table: Rows
    index: Tensor
    options: HeadOptions

    @property
    def shape(self) -> torch.Size:
        """The shape of the features that these rows stand for."""
        return torch.Size((*self.index.shape, self.options.dim))

    @property
    def device(self) -> torch.device:
        return self.index.device

    def __getitem__(self, index: Any) -> "EncodedRows":
        return replace(self, index=self.index[index])

    def as_support(self, mask: Tensor | None) -> Rows:
        points = self._gather(self.table.points, mask)
        shared = self.table.features is self.table.points
        features = points if shared else self._gather(self.table.features, mask)
        return Rows(points, features, triplet_terms=self._gather(self.table.triplet_terms, mask))

    def as_query(self) -> Rows:
        kappa_logits = self._gather(self.table.kappa_logits)
        return Rows(self._gather(self.table.points), kappa_logits=kappa_logits)

    def _gather(self, part: Tensor | None, mask: Tensor | None = None) -> Any:
        if part is None:
            return None
        rows = torch.nn.functional.embedding(self.index, part)
        return rows if mask is None else rows.where(mask.unsqueeze(-1), 0)
