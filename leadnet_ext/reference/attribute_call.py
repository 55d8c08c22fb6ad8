"""Checks a call of an attribute op and puts it in the one form that kernel and twin take."""

from typing import NamedTuple

from torch import Tensor

from . import checks
from .dropout import draw_seed
from .linear import check_weight, map_both

METRICS = ("cosine", "projection", "sqeuclidean")
FUSIONS = ("per_attribute", "paper", "sum")
NO_FUSION = len(FUSIONS)


class AttributeCall(NamedTuple):
    """The arguments of `leadnet::attribute`, in the order of its schema."""

    query: Tensor
    key: Tensor
    scale: Tensor | None
    shift: Tensor | None
    kappa_query: Tensor | None
    kappa_key: Tensor | None
    bias: Tensor | None
    tau: Tensor | None
    log_context: Tensor | None
    temperature: Tensor | None
    seed: Tensor | None
    mapped: bool
    metric: int
    fusion: int
    fixed_temperature: float
    dropout_p: float

    @property
    def operands(self) -> tuple:
        """The tensors that decide the result's dtype; a 0-d temperature does not."""
        return self[:9]


def prepare(
    query: Tensor,
    key: Tensor,
    mapped: bool,
    weight: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    metric: str,
    kappa_query: Tensor | None = None,
    kappa_key: Tensor | None = None,
    bias: Tensor | None = None,
    tau: Tensor | None = None,
    log_context: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    fusion: int = NO_FUSION,
    dropout_p: float = 0.0,
) -> AttributeCall:
    """Check every argument, apply linear maps with torch's GEMM, and draw the dropout seed."""
    metric_id = checks.option("metric", metric, METRICS)
    q_shape, k_shape = checks.tensor("query", query), checks.tensor("key", key, query)
    axis, width_axes = (-3, "C, E") if mapped else (-2, "D")
    if len(q_shape) < -axis:
        raise checks.bad_shape("query", f"[..., Q, {width_axes}]", q_shape)
    q_sizes, k_sizes = tuple(q_shape), tuple(k_shape)
    batch, width = q_sizes[:axis], q_sizes[axis + 1 :]
    if len(k_sizes) != len(q_sizes) or k_sizes[:axis] != batch or k_sizes[axis + 1 :] != width:
        sizes = ", ".join(map(str, (*batch, "N", *width)))
        raise checks.bad_shape(
            "key", f"[..., N, {width_axes}] = [{sizes}], to match query", k_shape
        )
    q, n, c, e = q_sizes[axis], k_sizes[axis], width[0] if mapped else 1, width[-1]

    if weight is not None:
        if scale is not None:
            raise ValueError("give weight (linear maps) or scale (diagonal maps), not both")
        c, e = check_weight(weight, query)
    elif not mapped and (scale is not None or shift is not None):
        name, diagonal = ("shift", shift) if scale is None else ("scale", scale)
        shape = checks.tensor(name, diagonal, query)
        if len(shape) != 2 or shape[1] != e:
            raise checks.bad_shape(name, f"[C, D] with D = {e}", shape)
        c = shape[0]
    if shift is not None:
        checks.shaped("shift", shift, query, "[C, width of a mapped row]", (c, e))
    if kappa_query is not None:
        checks.shaped("kappa_query", kappa_query, query, "[..., Q, C]", (*batch, q, c))
    if kappa_key is not None:
        checks.shaped("kappa_key", kappa_key, query, "[..., N, C]", (*batch, n, c))
    if tau is not None:
        checks.shaped("tau", tau, query, "[..., Q, N]", (*batch, q, n))
    if bias is not None:
        checks.broadcast("bias", bias, query, (*batch, q, n, c))
    if log_context is not None:
        checks.broadcast("log_context", log_context, query, (*batch, q, n, c))

    learned, fixed = checks.temperature(temperature, query)
    checks.number("dropout_p", dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be in [0, 1), got {dropout_p}")

    if weight is not None:
        (query, key), mapped = map_both(query, key, weight), True
    return AttributeCall(
        query, key, scale, shift, kappa_query, kappa_key, bias, tau, log_context, learned,
        draw_seed(query, dropout_p), mapped, metric_id, fusion, fixed, float(dropout_p),
    )  # fmt: skip
