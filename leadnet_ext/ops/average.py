"""Eq. 5: the support's values, averaged by a softmax of similarities in each attribute space."""

from typing import Any

from torch import Tensor

from ..reference.average import evaluate, prepare
from ..reference.numerics import accumulator, as_result
from .dispatch import has_kernel
from .kernel import Kernel


def _fake(similarity: Tensor, values: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    shape = (*similarity.shape[:-2], similarity.shape[-1], values.shape[-1])
    return similarity.new_empty(shape, dtype=accumulator(similarity, values, bias))


_kernel = Kernel("weighted_average", 4, (3, 2, 3, 0), _fake, lambda _, *x: evaluate(*x))


def weighted_average(
    similarity: Tensor,
    values: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
) -> Tensor:
    """Predict values in each attribute space, from `attribute_similarity` with the support rows.

    `[..., Q, N, C]`, `[..., N, V]` -> `[..., Q, C, V]`. `bias` and `temperature` are as in
    `attribute_logits`; the result is 0 where `bias` removes all N entries. This is::

        weights = (similarity / temperature + bias).softmax(-2)
        torch.einsum("...qnc,...nv->...qcv", weights, values)
    """
    arguments = similarity, values, bias, *prepare(similarity, values, bias, temperature)
    out = _kernel(*arguments)[0] if has_kernel(similarity) else evaluate(*arguments)
    return as_result(out, similarity, values, bias)
