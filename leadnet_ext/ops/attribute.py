"""Similarities in each attribute space, and their fusion into logits."""

from typing import Any

from torch import Tensor

from ..reference import checks
from ..reference.attribute import evaluate
from ..reference.attribute_call import FUSIONS, NO_FUSION, AttributeCall, prepare
from ..reference.numerics import accumulator, as_result
from .dispatch import has_kernel
from .kernel import Kernel, needs_gradient

_DIFFERENTIABLE = 10
_RANKS = (2, 2, 2, 2, 2, 2, 3, 2, 3, 0, 0)  # of AttributeCall's tensors
_MAPPED_RANKS = (3, 3, *_RANKS[2:])


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    call, save = AttributeCall(*arguments[:-1]), arguments[-1]
    axis, diagonal = -3 if call.mapped else -2, call.shift if call.scale is None else call.scale
    batch, q, n = call.query.shape[:axis], call.query.shape[axis], call.key.shape[axis]
    c = call.query.shape[-2] if call.mapped else 1 if diagonal is None else diagonal.shape[0]
    shape = (*batch, q, n, c) if call.fusion == NO_FUSION else (*batch, q, n)
    out = call.query.new_empty(shape, dtype=accumulator(*call.operands))
    return out, out.new_empty((batch[0] if batch else 1) * c * (n + 3) * (q + 1) if save else 0)


def _twin(_: tuple, *arguments: Any) -> Tensor:
    return evaluate(AttributeCall(*arguments[:-1]))


_kernel = Kernel("attribute", _DIFFERENTIABLE, _RANKS, _fake, _twin)


def _run(call: AttributeCall) -> Tensor:
    if has_kernel(call.query):
        save = needs_gradient(call[:_DIFFERENTIABLE])
        out = _kernel(*call, save, ranks=_MAPPED_RANKS if call.mapped else None, tracked=save)[0]
    else:
        out = evaluate(call)
    return out if out.dtype is call.query.dtype else as_result(out, *call.operands)


def attribute_similarity(
    query: Tensor,
    key: Tensor,
    *,
    weight: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    metric: str = "cosine",
) -> Tensor:
    """Compare queries with keys in each attribute space.

    `[..., Q, D]`, `[..., N, D]` -> `[..., Q, N, C]`. Attribute c maps x to `x @ weight[c]`
    (`[C, D, E]`) or to `x * scale[c]` (`[C, D]`), plus `shift[c]`; with no map, C = 1. `metric`
    is `"cosine"`, `"projection"` (only the key is normalised) or `"sqeuclidean"` (negated).
    With diagonal maps and the cosine, this is::

        q, k = (F.normalize(x[..., None, :] * scale + shift, dim=-1) for x in (query, key))
        torch.einsum("...qcd,...ncd->...qnc", q, k)
    """
    return _run(prepare(query, key, False, weight, scale, shift, metric))


def mapped_similarity(
    query: Tensor, key: Tensor, *, shift: Tensor | None = None, metric: str = "cosine"
) -> Tensor:
    """`attribute_similarity` of rows that are already mapped, as by `map_rows`.

    `[..., Q, C, E]`, `[..., N, C, E]` -> `[..., Q, N, C]`.
    """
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
    """Fuse the similarities of all attribute spaces into logits for `cross_entropy`.

    `[..., Q, D]`, `[..., N, D]` -> `[..., Q, N]`. With the default fusion, this is::

        sim = attribute_similarity(query, key, weight=weight, scale=scale, shift=shift)
        z = kappa_query[..., None, :] * kappa_key[..., None, :, :] * sim / temperature + bias
        ((z + tau.log()[..., None]).log_softmax(-2) + log_context).logsumexp(-1)

    Args:
        kappa_query: `[..., Q, C]`.
        kappa_key: `[..., N, C]`.
        bias: `[C]` or `[..., Q, N, C]`, where sizes of 1 broadcast. -inf removes an entry.
        tau: `[..., Q, N]` in [0, 1].
        log_context: log v, shaped as `bias` is.
        temperature: a positive number or a 0-d tensor.
        fusion: `"per_attribute"`, `"paper"` (`log Σ_c v e^z / Σ_{n,c} e^(τ z)`) or `"sum"`
            (`Σ_c v τ z`).
        dropout_p: drops elements of the mapped rows whenever it is above 0.
    """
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
    """`attribute_logits` of rows that are already mapped, as by `map_rows`.

    `[..., Q, C, E]`, `[..., N, C, E]` -> `[..., Q, N]`.
    """
    scores = kappa_query, kappa_key, bias, tau, log_context, temperature
    how = checks.option("fusion", fusion, FUSIONS)
    return _run(prepare(query, key, True, None, None, shift, metric, *scores, how, dropout_p))
