"""From labels to classes, and the classes' prototypes."""

import torch
from torch import Tensor

from . import checks
from .numerics import accumulator, as_result


def class_indices(labels: Tensor, *, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Number each episode's distinct labels in sorted order. Synchronises on CUDA.

    `[..., M]` -> (indices `[..., M]` in 0..N-1, classes `[..., N]`). Rows where `mask` is false
    do not count, and get index 0. Every episode must have the same number of classes.
    """
    if not checks.tensor("labels", labels, None, checks.INTEGERS):
        raise checks.bad_shape("labels", "[..., M]", labels.shape)
    labels = labels.long()
    if mask is None and labels.dim() == 1:
        classes, indices = labels.unique(return_inverse=True)
        return indices, classes
    if mask is not None:
        if checks.tensor("mask", mask, labels, checks.BOOLS)[-1:] != labels.shape[-1:] or (
            min(mask.dim(), labels.dim()) > 1 and mask.shape != labels.shape
        ):
            raise checks.bad_shape("mask", f"{list(labels.shape)}, as labels has", mask.shape)
        labels, mask = torch.broadcast_tensors(labels, mask)
    if labels.numel() == 0:
        return labels.clone(), labels.new_empty(*labels.shape[:-1], 0)
    if mask is not None:  # a row that is left out repeats its episode's lowest label
        lowest = labels.masked_fill(~mask, torch.iinfo(torch.int64).max).amin(-1, keepdim=True)
        labels = labels.where(mask, lowest)
    ordered, order = labels.sort(-1)
    rank = (ordered != torch.cat([ordered[..., :1], ordered[..., :-1]], -1)).cumsum(-1)
    counts = rank[..., -1] + (1 if mask is None else mask.any(-1))
    n_way = _common_count(counts)
    slots = torch.zeros_like(ordered).scatter(-1, rank, ordered)
    return torch.zeros_like(rank).scatter(-1, order, rank), slots.narrow(-1, 0, n_way)


def _common_count(counts: Tensor) -> int:
    fewest, most = torch.stack([counts.min(), counts.max()]).tolist()
    if torch.compiler.is_compiling():
        torch._check(fewest == most)
        torch._check(most >= 0)
    elif fewest != most:
        raise ValueError(
            f"labels must name the same number of classes in every episode, got {fewest} to {most};"
            " number the classes 0..N-1 and pass n_way=N to allow absent ones"
        )
    return most


def prepare(
    support: Tensor, labels: Tensor, n_way: int | None, mask: Tensor | None
) -> tuple[Tensor, int]:
    """Check a call of `prototypes`, and return class indices and their number."""
    checks.labelled_rows("support", support, labels, mask)
    if n_way is None:
        indices, classes = class_indices(labels, mask=mask)
        return indices, classes.shape[-1]
    checks.class_count("n_way", n_way)
    return labels.long(), n_way


def stray_labels(labels: Tensor, mask: Tensor | None, count: int, name: str) -> Tensor:
    """Which episodes have a label outside 0..count-1. An error where no device has to wait."""
    stray = (labels < 0) | (labels >= count)
    stray = (stray if mask is None else stray & mask).any(-1)
    if checks.readable(stray) and stray.any():
        raise ValueError(f"labels must be in 0..{count - 1} when {name}={count}")
    return stray


def evaluate(
    support: Tensor, labels: Tensor, mask: Tensor | None, n_way: int
) -> tuple[Tensor, Tensor]:
    """What `leadnet::prototypes` computes, in the accumulator's dtype."""
    stray = stray_labels(labels, mask, n_way, "n_way")
    slot = labels.clamp(-1, n_way) % (n_way + 1)  # one more slot takes the rows that are left out
    slot = (slot if mask is None else slot.masked_fill(~mask, n_way)).expand(support.shape[:-1])
    rows = support.to(accumulator(support))
    batch, width = rows.shape[:-2], rows.shape[-1]
    count = slot.new_zeros(*batch, n_way + 1).scatter_add(-1, slot, torch.ones_like(slot))
    total = rows.new_zeros(*batch, n_way + 1, width)
    total = total.scatter_add(-2, slot.unsqueeze(-1).expand_as(rows), rows)
    mean = (total / count.clamp_min(1).unsqueeze(-1))[..., :n_way, :]
    return mean * torch.where(stray, torch.nan, 1.0)[..., None, None], count[..., :n_way]


def prototypes(
    support: Tensor, labels: Tensor, *, n_way: int | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Twin of `ops.prototypes`: `[..., M, D]`, `[..., M]` -> (`[..., N, D]`, `[..., N]`)."""
    indices, n_way = prepare(support, labels, n_way, mask)
    mean, count = evaluate(support, indices, mask, n_way)
    return as_result(mean, support), count
