"""Eq. 5: the support's values, averaged by a softmax of similarities in each attribute space."""

import torch
from torch import Tensor

from . import checks
from .numerics import accumulator, as_result, full_precision, log_softmax_and_sum


def prepare(
    similarity: Tensor, values: Tensor, bias: Tensor | None, temperature: float | Tensor
) -> tuple[Tensor | None, float]:
    """Check a call of `weighted_average`; return the temperature as the kernel takes it."""
    shape = checks.tensor("similarity", similarity)
    if len(shape) < 3:
        raise checks.bad_shape("similarity", "[..., Q, N, C]", shape)
    rows = (*shape[:-3], shape[-2])
    if checks.tensor("values", values, similarity)[:-1] != rows:
        raise checks.bad_shape("values", f"[..., N, V] with [..., N] = {list(rows)}", values.shape)
    checks.broadcast("bias", bias, similarity, tuple(shape))
    return checks.temperature(temperature, similarity)


def evaluate(
    similarity: Tensor,
    values: Tensor,
    bias: Tensor | None,
    temperature: Tensor | None,
    fixed_temperature: float,
) -> Tensor:
    """What `leadnet::weighted_average` computes, in the accumulator's dtype."""
    dtype = accumulator(similarity, values, bias)
    z = similarity.to(dtype) / (fixed_temperature if temperature is None else temperature.to(dtype))
    if bias is not None:
        z = (z + bias).masked_fill(bias.isneginf(), -torch.inf)
    with full_precision(z):
        return log_softmax_and_sum(z, -2)[0].exp().mT @ values.to(dtype).unsqueeze(-3)


def weighted_average(
    similarity: Tensor,
    values: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Twin of `ops.weighted_average`: `[..., Q, N, C]`, `[..., N, V]` -> `[..., Q, C, V]`."""
    out = evaluate(similarity, values, bias, *prepare(similarity, values, bias, temperature))
    return as_result(out, similarity, values, bias)
