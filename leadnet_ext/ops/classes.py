"""Class prototypes."""

from torch import Tensor

from ..reference.classes import evaluate, prepare
from ..reference.numerics import accumulator, as_result
from .dispatch import has_kernel
from .kernel import Kernel


def _fake(
    support: Tensor, labels: Tensor, mask: Tensor | None, n_way: int
) -> tuple[Tensor, Tensor]:
    classes = (*support.shape[:-2], n_way)
    mean = support.new_empty((*classes, support.shape[-1]), dtype=accumulator(support))
    return mean, labels.new_empty(classes)


_kernel = Kernel("prototypes", 1, (2, 1, 1), _fake, lambda _, *arguments: evaluate(*arguments)[0])


def prototypes(
    support: Tensor, labels: Tensor, *, n_way: int | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mean row of each class, from labels in any order and with uneven shots.

    `[..., M, D]`, `[..., M]` or `[M]` -> (mean `[..., N, D]`, int64 count `[..., N]`). Classes
    follow each episode's sorted distinct labels. `n_way=N` promises labels 0..N-1 and avoids a
    synchronisation; a class with no rows then has mean 0. Rows where `mask` is false are left out.
    """
    indices, n_way = prepare(support, labels, n_way, mask)
    mean, count = (_kernel if has_kernel(support) else evaluate)(support, indices, mask, n_way)
    return as_result(mean, support), count
