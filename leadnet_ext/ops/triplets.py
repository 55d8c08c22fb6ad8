"""Triplet mining, the triplet loss and triplet pooling."""

from typing import Any

import torch
from torch import Tensor

from ..reference import triplet_call as call
from ..reference import triplets as twins
from ..reference.numerics import accumulator, as_result
from .dispatch import has_kernel
from .kernel import Kernel, register_fake


def _fake_distances(rows: Tensor, refs: Tensor | None, _: int = 0) -> Tensor:
    columns = (rows if refs is None else refs).shape[-2]
    return rows.new_empty((*rows.shape[:-1], columns), dtype=accumulator(rows, refs))


def _fake_mine(distances: Tensor, labels: Tensor, *_: Any) -> tuple[Tensor, ...]:
    count = torch.library.get_ctx().new_dynamic_size()
    return tuple(labels.new_empty(count) for _ in range(3))


def _fake_loss(embeddings: Tensor, labels: Tensor, *_: Any) -> tuple[Tensor, ...]:
    distances = _fake_distances(embeddings, None)
    return distances.new_empty(()), labels.new_empty(()), distances


def _fake_pool(*arguments: Any) -> tuple[Tensor, ...]:
    anchor, positive, negative, embeddings, labels, _, _, one_vs_rest = arguments
    groups = (*embeddings.shape[:-2], torch.sym_max(one_vs_rest, 1))
    dtype = accumulator(anchor, positive, negative)
    pooled = anchor.new_empty((*groups, anchor.shape[-1]), dtype=dtype)
    return pooled, labels.new_empty(groups), _fake_distances(embeddings, None)


def _twin_loss(extras: tuple, *arguments: Any) -> Tensor:
    return twins.evaluate_loss(*arguments, mined_on=extras[1])  # type: ignore[misc]


def _twin_pool(extras: tuple, *arguments: Any) -> Tensor:
    anchor, positive, negative, _, *rule = arguments
    return twins.evaluate_pool((anchor, positive, negative), extras[1], *rule)[0]


register_fake("unit_distances", _fake_distances)
register_fake("mine_triplets", _fake_mine)
_loss = Kernel("triplet_loss", 1, (2, 1), _fake_loss, _twin_loss)
_pool = Kernel("triplet_pool", 3, (2, 2, 2, 2, 1, 1), _fake_pool, _twin_pool)


def _mine(
    distances: Tensor, labels: Tensor, ref_labels: Tensor | None, margin: float, kind: int
) -> tuple[Tensor, Tensor, Tensor]:
    mine = torch.ops.leadnet.mine_triplets.default if has_kernel(distances) else twins.evaluate_mine
    foreign, limit = call.foreign_labels(labels, ref_labels), call.triplet_limit(distances)
    return mine(distances, labels.long(), foreign, float(margin), kind, limit)


def mine_triplets(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.2,
    kind: str = "semihard",
    distance: str = "unit_euclidean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """List the qualifying triplets: `[M, D]`, `[M]` -> int64 (anchor, positive, negative), sorted.

    With `gap = d(a, n) - d(a, p)`, `kind` is `"semihard"` (0 < gap <= margin), `"all"` (gap <=
    margin), `"hard"` (gap <= min(0, margin)) or `"easy"` (gap > margin). `distance` is
    `"unit_euclidean"` or `"cosine"`. With `ref_embeddings` `[R, D]` and `ref_labels` `[R]`,
    positives and negatives index those, and a row is its own positive unless `ref_labels is
    labels`. Synchronises on CUDA. Raises `ValueError` if the list would not fit in memory.
    """
    refs = ref_embeddings, ref_labels
    kind_id, distance_id = call.check_embeddings(embeddings, labels, margin, kind, distance, *refs)
    kernel = torch.ops.leadnet.unit_distances.default
    measure = kernel if has_kernel(embeddings) else twins.unit_distances
    others = None if ref_embeddings is None else ref_embeddings.detach()
    distances = measure(embeddings.detach(), others, distance_id)
    return _mine(distances, labels, ref_labels, margin, kind_id)


def mine_triplets_from_distances(
    distances: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.2,
    kind: str = "semihard",
    ref_labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mine_triplets` from the caller's own matrix: `[M, R]`, `[M]` -> three of `[T]`."""
    kind_id = call.check_distances(distances, labels, margin, kind, ref_labels)
    return _mine(distances.detach(), labels, ref_labels, margin, kind_id)


def triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.2,
    kind: str = "semihard",
    distance: str = "unit_euclidean",
) -> Tensor:
    """The mean of the non-zero hinges of the mined triplets, or 0: `[M, D]`, `[M]` -> scalar.

    Without listing a triplet, this is::

        a, p, n = mine_triplets(embeddings, labels, margin=margin, kind=kind)
        hinge = F.relu(d[a, p] - d[a, n] + margin)
        hinge[hinge > 0].mean()
    """
    options = call.check_embeddings(embeddings, labels, margin, kind, distance)
    if has_kernel(embeddings):
        loss = _loss(embeddings, labels.long(), float(margin), *options)[0]
    else:
        loss = twins.evaluate_loss(embeddings, labels, margin, *options)
    return as_result(loss, embeddings)


def triplet_pool(
    embeddings: Tensor,
    labels: Tensor,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    margin: float = 0.8,
    one_vs_rest: int | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sum a hidden layer over the semi-hard triplets of `embeddings`: the inner sum of Eq. 9.

    `[..., M, D]`, `[..., M]`, three of `[..., M, H]` -> (pooled `[..., G, H]`, int64 count
    `[..., G]`). Without listing a triplet, this is::

        a, p, n = mine_triplets(embeddings, labels, margin=margin)
        F.relu(anchor[a] + positive[p] + negative[n]).sum(0), len(a)

    G = 1, or with `one_vs_rest=N` (labels 0..N-1) group g mines on the labels `labels == g`.
    Rows where `mask` is false are left out. Mining is a choice, so `embeddings` has no gradient.
    """
    tables = anchor, positive, negative
    groups = call.check_pool(embeddings, labels, *tables, margin, one_vs_rest, mask)
    if not has_kernel(embeddings):
        return twins.triplet_pool(
            embeddings, labels, *tables, margin=margin, one_vs_rest=one_vs_rest, mask=mask
        )
    rule = labels.long(), mask, float(margin), groups
    pooled, count, _ = _pool(*tables, embeddings.detach(), *rule)
    return as_result(pooled, *tables), count
