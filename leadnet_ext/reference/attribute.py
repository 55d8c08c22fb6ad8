"""Similarities in each attribute space, and their fusion into logits."""

import torch
from torch import Tensor

from . import checks
from .attribute_call import FUSIONS, METRICS, NO_FUSION, AttributeCall, prepare
from .dropout import dropout
from .numerics import accumulator, as_result, full_precision, log_softmax_and_sum, normalize


def compare(query: Tensor, key: Tensor, metric: str) -> Tensor:
    """`[..., Q, E]`, `[..., N, E]` -> `[..., Q, N]`."""
    if metric == "sqeuclidean":
        return -(query.unsqueeze(-2) - key.unsqueeze(-3)).square().sum(-1)
    return (normalize(query) if metric == "cosine" else query) @ normalize(key).mT


def _similarity(call: AttributeCall, dtype: torch.dtype) -> Tensor:
    def project(rows: Tensor, side: int) -> Tensor:
        rows = rows.to(dtype) if call.mapped else rows.to(dtype).unsqueeze(-2)
        if call.scale is not None:
            rows = rows * call.scale
        if call.shift is not None:
            rows = rows + call.shift
        if call.seed is not None:
            rows = dropout(rows, call.seed, side, call.dropout_p)
        return rows.transpose(-3, -2)

    return compare(project(call.query, 0), project(call.key, 1), METRICS[call.metric]).movedim(
        -3, -1
    )


def _fuse(call: AttributeCall, sim: Tensor) -> Tensor:
    fusion, dtype = FUSIONS[call.fusion], sim.dtype
    z = sim / (call.fixed_temperature if call.temperature is None else call.temperature.to(dtype))
    if call.kappa_query is not None:
        z = z * call.kappa_query.unsqueeze(-2)
    if call.kappa_key is not None:
        z = z * call.kappa_key.unsqueeze(-3)
    log_v = z.new_zeros(()) if call.log_context is None else call.log_context.to(dtype)
    tau = z.new_ones(()) if call.tau is None else call.tau.to(dtype).unsqueeze(-1)
    removed = torch.zeros_like(z, dtype=torch.bool)
    if call.bias is not None:
        removed = removed | call.bias.isneginf()
        z = (z + call.bias).masked_fill(removed, 0)

    def log_terms(x: Tensor) -> Tensor:
        return x.masked_fill(removed, -torch.inf)

    if fusion == "per_attribute":
        removed = removed | (tau == 0)
        log_p, _ = log_softmax_and_sum(log_terms(z + tau.masked_fill(tau == 0, 1).log()), -2)
        return log_softmax_and_sum(log_terms(log_p + log_v), -1)[1]
    if fusion == "paper":
        _, numerator = log_softmax_and_sum(log_terms(z + log_v), -1)
        _, denominator = log_softmax_and_sum(log_terms(tau * z).flatten(-2), -1)
        return (numerator - denominator.unsqueeze(-1)).masked_fill(numerator.isneginf(), -torch.inf)
    out = (log_v.exp() * tau * z).masked_fill(removed, 0).sum(-1)
    return out.masked_fill(removed.all(-1), -torch.inf)


def evaluate(call: AttributeCall) -> Tensor:
    """What `leadnet::attribute` computes, in the accumulator's dtype."""
    with full_precision(call.query):
        sim = _similarity(call, accumulator(*call.operands))
        return sim if call.fusion == NO_FUSION else _fuse(call, sim)


def _run(call: AttributeCall) -> Tensor:
    return as_result(evaluate(call), *call.operands)


def attribute_similarity(
    query: Tensor,
    key: Tensor,
    *,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    metric: str = "cosine",
) -> Tensor:
    """Twin of `ops.attribute_similarity`: `[..., Q, D]`, `[..., N, D]` -> `[..., Q, N, C]`."""
    return _run(prepare(query, key, False, weight, scale, shift, metric))


def mapped_similarity(
    query: Tensor, key: Tensor, *, shift: Tensor | None = None, metric: str = "cosine"
) -> Tensor:
    """Twin of `ops.mapped_similarity`: `[..., Q, C, E]`, `[..., N, C, E]` -> `[..., Q, N, C]`."""
    return _run(prepare(query, key, True, None, None, shift, metric))


def attribute_logits(
    query: Tensor,
    key: Tensor,
    *,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    metric: str = "cosine",
    kappa_query: Tensor | None = None,
    kappa_key: Tensor | None = None,
    bias: Tensor | None = None,
    tau: Tensor | None = None,
    log_context: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    fusion: str = "per_attribute",
    dropout_p: float = 0.0,
) -> Tensor:
    """Twin of `ops.attribute_logits`: `[..., Q, D]`, `[..., N, D]` -> `[..., Q, N]`."""
    scores = kappa_query, kappa_key, bias, tau, log_context, temperature
    how = checks.option("fusion", fusion, FUSIONS)
    return _run(prepare(query, key, False, weight, scale, shift, metric, *scores, how, dropout_p))


def mapped_logits(
    query: Tensor,
    key: Tensor,
    *,
    shift: Tensor | None = None,
    metric: str = "cosine",
    kappa_query: Tensor | None = None,
    kappa_key: Tensor | None = None,
    bias: Tensor | None = None,
    tau: Tensor | None = None,
    log_context: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    fusion: str = "per_attribute",
    dropout_p: float = 0.0,
) -> Tensor:
    """Twin of `ops.mapped_logits`: `[..., Q, C, E]`, `[..., N, C, E]` -> `[..., Q, N]`."""
    scores = kappa_query, kappa_key, bias, tau, log_context, temperature
    how = checks.option("fusion", fusion, FUSIONS)
    return _run(prepare(query, key, True, None, None, shift, metric, *scores, how, dropout_p))
