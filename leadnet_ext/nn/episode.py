"""Checks an episode's features, and turns them into rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadnet_ext.nn.dropout import centred_dropout
from leadnet_ext.nn.maps import LinearMaps, Maps
from leadnet_ext.nn.rows import EncodedRows, Rows
from leadnet_ext.nn.scorer import Scorer

Features = Tensor | EncodedRows


def check_episode(head: Scorer, support: Features, query: Features, view: Features | None) -> None:
    head.check_rows("support", support)
    views = [] if view is None else [("support_view", view, -1)]
    for name, rows, shared in [("query", query, -2), *views]:
        head.check_rows(name, rows, support)
        if isinstance(rows, Tensor) != isinstance(support, Tensor):
            raise TypeError(f"{name} and support must both be encoded, or neither")
        if rows.shape[:shared] != support.shape[:shared]:
            raise ValueError(
                f"{name} must have the support's leading sizes "
                f"{list(support.shape[:shared])}, got shape {list(rows.shape)}"
            )


def episode_rows(
    maps: Maps, sides: list[Any], query: Any, mask: Tensor | None, dropout: float
) -> list[Rows]:
    """The rows of the support, of its view if there is one, and of the queries."""
    if isinstance(query, EncodedRows):
        return [*(side.as_support(mask) for side in sides), query.as_query()]
    if mask is not None:  # padding may hold anything, and NaN times 0 is NaN
        sides = [side.where(mask.unsqueeze(-1), 0) for side in sides]
    features: Sequence[Tensor] = [*sides, query]
    points = features
    if dropout > 0 or isinstance(maps, LinearMaps):  # one pass, one GEMM for all rows
        joined, sizes = torch.cat([*features], -2), [part.shape[-2] for part in features]
        if dropout > 0:
            joined = centred_dropout(joined, sides[0], mask, dropout)
            features = joined.split_with_sizes(sizes, -2)
        points = maps(joined).split_with_sizes(sizes, -2)
    return [Rows(*pair) for pair in zip(points, features, strict=True)]
