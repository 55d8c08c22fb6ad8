"""How well each attribute space recognises a support row that is left out of its prototype."""

from typing import Any

from torch import Tensor

from ..reference.left_out import evaluate, prepare
from ..reference.numerics import as_result
from .dispatch import has_kernel
from .kernel import Kernel


def _fake(similarity: Tensor, support: Tensor, prototypes: Tensor, *_: Any) -> Tensor:
    return prototypes.new_empty(support.shape[:-1])


_kernel = Kernel("leave_one_out", 4, (3, 3, 3, 0, 1, 1, 1), _fake, lambda _, *x: evaluate(*x))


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
    """`log P_c(y_i | x_i, the support without i)` for each row i and attribute c: `[..., M, C]`.

    `support` `[..., M, C, E]` holds mapped rows, with `labels` in 0..N-1. `prototypes`
    `[..., N, C, E]` and `count` `[..., N]` are their classes' means and sizes, and `similarity`
    `[..., M, N, C]` is `mapped_similarity(support, prototypes)`. A class's only row gives 0, as
    does a row where `mask` is false. Classes without rows take no part. This is::

        without = (count[y] * prototypes[y] - support[i]) / (count[y] - 1)  # y = labels[i]
        similarity[i, y] = mapped_similarity(support[i, None], without[None])
        (similarity[i] / temperature).log_softmax(0)[y]
    """
    arguments = prepare(similarity, support, prototypes, count, labels, mask, metric, temperature)
    out = _kernel(*arguments)[0] if has_kernel(similarity) else evaluate(*arguments)
    return as_result(out, similarity, support, prototypes)
