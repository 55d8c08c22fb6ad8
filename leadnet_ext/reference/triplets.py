"""Triplet mining, the triplet loss and triplet pooling."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import triplet_call as call
from .classes import stray_labels
from .numerics import accumulator, as_result, full_precision, normalize

_BLOCK_ELEMENTS = 2**24


def unit_distances(rows: Tensor, refs: Tensor | None, distance: int) -> Tensor:
    """`[..., M, D]`, `[..., R, D]` or None for the rows themselves -> `[..., M, R]`."""
    dtype = accumulator(rows, refs)
    with full_precision(rows):
        a = normalize(rows.to(dtype))
        b = a if refs is None else normalize(refs.to(dtype))
        # Values come from differences, which are exact on duplicates and do not cancel.
        # Derivatives come from the expanded square, which has them to every order.
        exact = torch.cdist(a.detach(), b.detach(), compute_mode="donot_use_mm_for_euclid_dist")
        centre = b.detach().mean(-2, keepdim=True)
        smooth = _outer_sum(a - centre, b - centre) - 2 * (a - centre) @ (b - centre).mT
        square = exact.square() + (smooth - smooth.detach())
        if call.DISTANCES[distance] == "cosine":
            return (square + _shortfall(a) + _shortfall(b).mT) / 2
        return square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)


def _outer_sum(a: Tensor, b: Tensor) -> Tensor:
    return a.square().sum(-1, keepdim=True) + b.square().sum(-1).unsqueeze(-2)


def _shortfall(unit: Tensor) -> Tensor:
    """1 - |unit|², which is 0 unless the norm was floored."""
    missing = 1 - unit.square().sum(-1, keepdim=True)
    return missing.masked_fill(missing.abs() < 1e-5, 0)


def _anchor_blocks(distances: Tensor, width: int = 1) -> Iterator[slice]:
    """Slices of the anchors, short enough that their cubes of triplets fit in memory."""
    m = distances.shape[-2]
    step = max(1, _BLOCK_ELEMENTS * m // max(1, distances.numel() * distances.shape[-1] * width))
    return (slice(start, start + step) for start in range(0, max(m, 1), step))


def _mined(
    distances: Tensor, same: Tensor, block: slice, self_pairs: bool, margin: float, kind: int
) -> tuple[Tensor, Tensor]:
    """Which of the triplets `[..., anchors in block, R, R]` are mined, and their gaps."""
    d, same = distances[..., block, :], same[..., block, :]
    gap = d.unsqueeze(-2) - d.unsqueeze(-1)
    match call.KINDS[kind]:
        case "semihard":
            chosen = (gap > 0) & (gap <= margin)
        case "all":
            chosen = gap <= margin
        case "hard":
            chosen = gap <= min(0, margin)
        case _:
            chosen = gap > margin
    chosen = chosen | d.isnan().unsqueeze(-1) | d.isnan().unsqueeze(-2)
    positive = same
    if not self_pairs:
        index = torch.arange(d.shape[-1], device=d.device)
        positive = same & (index[block, None] != index)
    return chosen & positive.unsqueeze(-1) & ~same.unsqueeze(-2), gap


def evaluate_mine(
    distances: Tensor, labels: Tensor, foreign: Tensor | None, margin: float, kind: int, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """What `leadnet::mine_triplets` computes."""
    distances = distances.detach().to(accumulator(distances))
    same = labels[:, None] == (labels if foreign is None else foreign)

    def mined(block: slice) -> Tensor:
        return _mined(distances, same, block, foreign is not None, margin, kind)[0]

    if distances.numel() * distances.shape[1] > 4 * limit:  # a quarter at most can qualify
        total = 0
        for block in _anchor_blocks(distances):
            total += int(mined(block).sum())
            if total > limit:
                raise ValueError(f"more than {limit} triplets qualify: too many to list in memory")
    found = [
        mined(block).nonzero() + labels.new_tensor([block.start, 0, 0], dtype=torch.int64)
        for block in _anchor_blocks(distances)
    ]
    anchor, positive, negative = torch.cat(found).T.contiguous()
    return anchor, positive, negative


def mine_triplets_from_distances(
    distances: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.2,
    kind: str = "semihard",
    ref_labels: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Twin of `ops.mine_triplets_from_distances`: `[M, R]`, `[M]` -> three of `[T]`."""
    kind_id = call.check_distances(distances, labels, margin, kind, ref_labels)
    foreign, limit = call.foreign_labels(labels, ref_labels), call.triplet_limit(distances)
    return evaluate_mine(distances, labels, foreign, margin, kind_id, limit)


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
    """Twin of `ops.mine_triplets`: `[M, D]`, `[M]` -> three of `[T]`."""
    refs = ref_embeddings, ref_labels
    _, distance_id = call.check_embeddings(embeddings, labels, margin, kind, distance, *refs)
    with torch.no_grad():
        distances = unit_distances(embeddings, ref_embeddings, distance_id)
    return mine_triplets_from_distances(
        distances, labels, margin=margin, kind=kind, ref_labels=ref_labels
    )


def evaluate_loss(
    embeddings: Tensor,
    labels: Tensor,
    margin: float,
    kind: int,
    distance: int,
    mined_on: Tensor | None = None,
) -> Tensor:
    """What `leadnet::triplet_loss` computes; `mined_on` is a kernel's own distance matrix."""
    distances = unit_distances(embeddings, None, distance)
    mined_on = distances.detach() if mined_on is None else mined_on
    same = labels[:, None] == labels
    # A hinge is margin + d(a, p) - d(a, n), so their sum counts how often each pair takes part.
    as_positive, as_negative = [], []
    for block in _anchor_blocks(distances):
        chosen, gap = _mined(mined_on, same, block, False, margin, kind)
        active = chosen & (gap < margin)
        as_positive.append(active.sum(-1))
        as_negative.append(active.sum(-2))
    uses = torch.cat(as_positive)
    count = uses.sum()
    centred = distances - distances.detach().mean(-1, keepdim=True)
    total = ((uses - torch.cat(as_negative)) * centred).sum() + margin * count.to(distances.dtype)
    return total / count.clamp_min(1)


def triplet_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: float = 0.2,
    kind: str = "semihard",
    distance: str = "unit_euclidean",
) -> Tensor:
    """Twin of `ops.triplet_loss`: `[M, D]`, `[M]` -> scalar."""
    options = call.check_embeddings(embeddings, labels, margin, kind, distance)
    return as_result(evaluate_loss(embeddings, labels, margin, *options), embeddings)


def evaluate_pool(
    tables: tuple[Tensor, Tensor, Tensor],
    distances: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    margin: float,
    one_vs_rest: int,
) -> tuple[Tensor, Tensor]:
    """What `leadnet::triplet_pool` computes from its distance matrix `[..., M, M]`."""
    kept = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask
    dtype = accumulator(*tables)
    anchor, positive, negative = (t.to(dtype).masked_fill(~kept[..., None], 0) for t in tables)
    spoilt = (distances.diagonal(dim1=-2, dim2=-1).isnan() & kept).any(-1)
    groups = labels.unsqueeze(-2)
    if one_vs_rest:
        spoilt = spoilt | stray_labels(labels, mask, one_vs_rest, "one_vs_rest")
        groups = groups == torch.arange(one_vs_rest, device=labels.device)[:, None]
    same = groups.unsqueeze(-1) == groups.unsqueeze(-2)
    pairs = (kept.unsqueeze(-1) & kept.unsqueeze(-2))[..., None, None, :, :]
    pooled, count = [], []
    for block in _anchor_blocks(distances, anchor.shape[-1] + one_vs_rest):
        chosen, _ = _mined(distances.unsqueeze(-3), same, block, False, margin, 0)
        chosen = (chosen & pairs & kept[..., None, block, None, None]).flatten(-3)
        hidden = anchor[..., block, None, :] + positive.unsqueeze(-3)
        hidden = (hidden.unsqueeze(-2) + negative[..., None, None, :, :]).relu().flatten(-4, -2)
        with full_precision(anchor):
            pooled.append(chosen.to(dtype) @ hidden)
        count.append(chosen.sum(-1))
    total = torch.stack(pooled).sum(0) * torch.where(spoilt, torch.nan, 1.0)[..., None, None]
    return total, torch.stack(count).sum(0).masked_fill(spoilt[..., None], 0)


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
    """Twin of `ops.triplet_pool`: -> (pooled `[..., G, H]`, count `[..., G]`)."""
    tables = anchor, positive, negative
    groups = call.check_pool(embeddings, labels, *tables, margin, one_vs_rest, mask)
    rows = embeddings.detach()
    rows = rows if mask is None else rows.masked_fill(~mask[..., None], 0)
    distances = unit_distances(rows, None, 0)
    pooled, count = evaluate_pool(tables, distances, labels.long(), mask, margin, groups)
    return as_result(pooled, *tables), count
