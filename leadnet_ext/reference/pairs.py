"""A hidden layer on pairs of rows: Eq. 11's pooling and the τ gate of Eq. 12."""

import torch
from torch import Tensor

from . import checks
from .numerics import accumulator, as_result


def _check_pairs(query: Tensor, name: str, other: Tensor) -> None:
    shape = checks.tensor("query", query)
    if len(shape) < 2:
        raise checks.bad_shape("query", "[..., Q, H]", shape)
    found = checks.tensor(name, other, query)
    if len(found) != len(shape) or found[:-2] != shape[:-2] or found[-1] != shape[-1]:
        sizes = ", ".join(map(str, (*shape[:-2], "rows", shape[-1])))
        raise checks.bad_shape(name, f"[{sizes}], to match query", found)


def check_pool(
    query: Tensor,
    query_labels: Tensor,
    support: Tensor,
    support_labels: Tensor,
    mask: Tensor | None,
) -> None:
    _check_pairs(query, "support", support)
    checks.per_row("query_labels", query_labels, query)
    checks.per_row("support_labels", support_labels, support)
    if mask is not None:
        checks.per_row("mask", mask, support, checks.BOOLS)


def check_gate(query: Tensor, key: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _check_pairs(query, "key", key)
    if checks.tensor("weight", weight, query) != query.shape[-1:]:
        raise checks.bad_shape("weight", f"[H] = {list(query.shape[-1:])}", weight.shape)
    checks.shaped("bias", bias, query, "0-d", ())


def _sums(query: Tensor, other: Tensor, dtype: torch.dtype) -> Tensor:
    return query.to(dtype).unsqueeze(-2) + other.to(dtype).unsqueeze(-3)


def evaluate_pool(
    query: Tensor,
    support: Tensor,
    query_labels: Tensor,
    support_labels: Tensor,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """What `leadnet::pair_pool` computes, in the accumulator's dtype."""
    sums = _sums(query, support, accumulator(query, support))
    paired = query_labels.unsqueeze(-1) == support_labels.unsqueeze(-2)
    paired = (paired if mask is None else paired & mask.unsqueeze(-2)).expand(sums.shape[:-1])
    return sums.masked_fill(~paired.unsqueeze(-1), 0).relu().sum(-2), paired.sum(-1)


def evaluate_gate(query: Tensor, key: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `leadnet::pair_gate` computes, in the accumulator's dtype."""
    dtype = accumulator(query, key, weight)
    score = (_sums(query, key, dtype).relu() * weight).sum(-1)
    return (score if bias is None else score + bias.to(dtype)).sigmoid()


def pair_pool(
    query: Tensor,
    query_labels: Tensor,
    support: Tensor,
    support_labels: Tensor,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Twin of `ops.pair_pool`: `[..., Q, H]`, `[..., M, H]` -> (`[..., Q, H]`, `[..., Q]`)."""
    check_pool(query, query_labels, support, support_labels, mask)
    pooled, count = evaluate_pool(query, support, query_labels, support_labels, mask)
    return as_result(pooled, query, support), count


def pair_gate(query: Tensor, key: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Twin of `ops.pair_gate`: `[..., Q, H]`, `[..., N, H]`, `[H]` -> `[..., Q, N]`."""
    check_gate(query, key, weight, bias)
    return as_result(evaluate_gate(query, key, weight, bias), query, key, weight)
