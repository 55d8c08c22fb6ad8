"""How well each attribute space recognises a support row that is left out of its prototype."""

import torch
from torch import Tensor

from . import checks
from .attribute import compare
from .attribute_call import METRICS
from .classes import stray_labels
from .numerics import accumulator, as_result, full_precision


def prepare(
    similarity: Tensor,
    support: Tensor,
    prototypes: Tensor,
    count: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    metric: str,
    temperature: float | Tensor,
) -> tuple:
    """Check a call of `leave_one_out`, and return the arguments of `evaluate`."""
    shape = checks.tensor("similarity", similarity)
    if len(shape) < 3:
        raise checks.bad_shape("similarity", "[..., M, N, C]", shape)
    *batch, m, n, c = shape
    if checks.tensor("support", support, similarity)[:-1] != (*batch, m, c):
        expected = f"[..., M, C, E] with [..., M, C] = {[*batch, m, c]}"
        raise checks.bad_shape("support", expected, support.shape)
    sizes = (*batch, n, c, support.shape[-1])
    if checks.tensor("prototypes", prototypes, similarity) != sizes:
        raise checks.bad_shape("prototypes", f"[..., N, C, E] = {list(sizes)}", prototypes.shape)
    checks.one_each("count", count, similarity, sizes[:-2])
    checks.one_each("labels", labels, similarity, shape[:-2])
    if mask is not None:
        checks.one_each("mask", mask, similarity, shape[:-2], checks.BOOLS)
    learned, fixed = checks.temperature(temperature, similarity)
    prototypes = prototypes.to(accumulator(similarity, support, prototypes))
    rule = count.long(), labels.long(), mask, checks.option("metric", metric, METRICS)
    return similarity, support, prototypes, learned, *rule, fixed


def evaluate(
    similarity: Tensor,
    support: Tensor,
    prototypes: Tensor,
    temperature: Tensor | None,
    count: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    metric: int,
    fixed_temperature: float,
) -> Tensor:
    """What `leadnet::leave_one_out` computes, in the accumulator's dtype."""
    dtype, n_way = prototypes.dtype, similarity.shape[-2]
    stray = stray_labels(labels, mask, n_way, "n_way")
    count = count.unsqueeze(-2)
    is_own = (labels.unsqueeze(-1) == torch.arange(n_way, device=labels.device)) & (count > 1)
    is_own = is_own if mask is None else is_own & mask.unsqueeze(-1)
    counted = is_own.any(-1, keepdim=True).unsqueeze(-1)
    others = (is_own * (count - 1)).sum(-1).clamp_min(1)[..., None, None]
    with full_precision(similarity):
        rows = support.to(dtype).where(counted, 0)
        mean = (is_own.to(dtype) @ prototypes.flatten(-2)).view(rows.shape)  # gather needs atomics
        left_out = mean + (mean - rows) / others
        own = compare(rows.unsqueeze(-2), left_out.unsqueeze(-2), METRICS[metric])[..., 0].mT
    is_own, empty = is_own.unsqueeze(-1), (count <= 0).unsqueeze(-1)
    z = torch.where(is_own, own, similarity.to(dtype).where(counted & ~empty, 0))
    z = z / (fixed_temperature if temperature is None else temperature.to(dtype))
    log_p = z.masked_fill(counted & empty, -torch.inf).log_softmax(-2).where(is_own, 0).sum(-2)
    return log_p * torch.where(stray, torch.nan, 1.0)[..., None, None]


def leave_one_out(
    similarity: Tensor,
    support: Tensor,
    prototypes: Tensor,
    count: Tensor,
    labels: Tensor,
    *,
    mask: Tensor | None = None,
    metric: str = "cosine",
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Twin of `ops.leave_one_out`: `[..., M, N, C]` and the rows behind it -> `[..., M, C]`."""
    arguments = prepare(similarity, support, prototypes, count, labels, mask, metric, temperature)
    return as_result(evaluate(*arguments), similarity, support, prototypes)
