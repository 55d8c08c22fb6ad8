"""A hidden layer on pairs of rows: Eq. 11's pooling and the τ gate of Eq. 12."""

from typing import Any

from torch import Tensor

from ..reference import pairs as twins
from ..reference.numerics import accumulator, as_result
from .dispatch import has_kernel
from .kernel import Kernel


def _fake_pool(query: Tensor, support: Tensor, labels: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    pooled = query.new_empty(query.shape, dtype=accumulator(query, support))
    return pooled, labels.new_empty(query.shape[:-1])


def _fake_gate(query: Tensor, key: Tensor, weight: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    shape, dtype = (*query.shape[:-1], key.shape[-2]), accumulator(query, key, weight)
    return query.new_empty(shape, dtype=dtype), query.new_empty(shape, dtype=dtype)


_pool = Kernel(
    "pair_pool", 2, (2, 2, 1, 1, 1), _fake_pool, lambda _, *x: twins.evaluate_pool(*x)[0]
)
_gate = Kernel("pair_gate", 4, (2, 2, 1, 0), _fake_gate, lambda _, *x: twins.evaluate_gate(*x))


def pair_pool(
    query: Tensor,
    query_labels: Tensor,
    support: Tensor,
    support_labels: Tensor,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sum a hidden layer over each query's support rows of the same label: Eq. 11's inner sum.

    `[..., Q, H]`, `[..., Q]`, `[..., M, H]`, `[..., M]` -> (pooled `[..., Q, H]`, int64 count
    `[..., Q]`). A linear layer on a concatenated pair splits into the two projections given here.
    Support rows where `mask` is false are left out. Without building `[Q, M, H]`, this is::

        same = query_labels[:, None] == support_labels
        (F.relu(query[:, None] + support) * same[..., None]).sum(1), same.sum(1)
    """
    twins.check_pool(query, query_labels, support, support_labels, mask)
    run = _pool if has_kernel(query) else twins.evaluate_pool
    pooled, count = run(query, support, query_labels.long(), support_labels.long(), mask)
    return as_result(pooled, query, support), count


def pair_gate(query: Tensor, key: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A two-layer network on every pair, into (0, 1): the τ of Eq. 12.

    `[..., Q, H]`, `[..., N, H]`, `[H]`, 0-d -> `[..., Q, N]`. Without building `[Q, N, H]`, this
    is::

        torch.sigmoid(F.relu(query[:, None] + key) @ weight + bias)
    """
    arguments = query, key, weight, bias
    twins.check_gate(*arguments)
    gate = _gate(*arguments)[0] if has_kernel(query) else twins.evaluate_gate(*arguments)
    return as_result(gate, query, key, weight)
