"""Checks the calls of the triplet ops, for kernel and twin alike."""

import os

import torch
from torch import Tensor

from . import checks

KINDS = ("semihard", "all", "hard", "easy")
DISTANCES = ("unit_euclidean", "cosine")
_HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _budget(like: Tensor) -> int:
    """Half the bytes of the device's memory."""
    if like.is_cuda and torch.cuda.is_available():
        return torch.cuda.get_device_properties(like.device).total_memory // 2
    return _HOST_MEMORY // 2


def triplet_limit(like: Tensor) -> int:
    """The most triplets that a miner lists."""
    return min(10**9, _budget(like) // 24)


def _check_room(embeddings: Tensor, refs: Tensor) -> None:
    if torch.compiler.is_compiling():  # a bound would pin dynamic shapes
        return
    size = embeddings.shape[:-1].numel() * refs.shape[-2] * max(4, embeddings.element_size())
    if size > 2**28 and size > _budget(embeddings):
        raise ValueError(
            f"embeddings has too many rows, {list(embeddings.shape)}: their distances would take"
            f" {size / 1e9:.0f} GB, over half the device's memory. Pass fewer rows at a time"
        )


def _check_matrix(name: str, matrix: Tensor, axes: str, like: Tensor | None = None) -> None:
    if len(checks.tensor(name, matrix, like)) != 2:
        raise checks.bad_shape(name, axes, matrix.shape)


def _check_rule(margin: float, kind: str) -> int:
    checks.number("margin", margin)
    return checks.option("kind", kind, KINDS)


def check_embeddings(
    embeddings: Tensor,
    labels: Tensor,
    margin: float,
    kind: str,
    distance: str,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
) -> tuple[int, int]:
    """Check `mine_triplets` or `triplet_loss`; return the enumerators of kind and distance."""
    _check_matrix("embeddings", embeddings, "[M, D]")
    checks.per_row("labels", labels, embeddings)
    if ref_embeddings is not None and ref_labels is not None:
        _check_matrix("ref_embeddings", ref_embeddings, "[R, D]", embeddings)
        shape = len(ref_embeddings), embeddings.shape[1]
        checks.shaped("ref_embeddings", ref_embeddings, embeddings, "[R, D]", shape)
        checks.per_row("ref_labels", ref_labels, ref_embeddings)
    elif ref_embeddings is not None or ref_labels is not None:
        raise ValueError("ref_embeddings and ref_labels must be given together, got only one")
    _check_room(embeddings, embeddings if ref_embeddings is None else ref_embeddings)
    return _check_rule(margin, kind), checks.option("distance", distance, DISTANCES)


def check_distances(
    distances: Tensor, labels: Tensor, margin: float, kind: str, ref_labels: Tensor | None
) -> int:
    """Check `mine_triplets_from_distances`; return the enumerator of kind."""
    _check_matrix("distances", distances, "[M, R]")
    checks.per_row("labels", labels, distances)
    if ref_labels is not None:
        checks.per_row("ref_labels", ref_labels, distances.mT)
    elif distances.shape[0] != distances.shape[1]:
        raise checks.bad_shape("distances", "[M, M] unless ref_labels is given", distances.shape)
    return _check_rule(margin, kind)


def foreign_labels(labels: Tensor, ref_labels: Tensor | None) -> Tensor | None:
    """The references' labels, or None if the references are the anchors themselves."""
    return None if ref_labels is None or ref_labels is labels else ref_labels.long()


def check_pool(
    embeddings: Tensor,
    labels: Tensor,
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    one_vs_rest: int | None,
    mask: Tensor | None,
) -> int:
    """Check `triplet_pool`; return the number of one-vs-rest groups, 0 without them."""
    checks.labelled_rows("embeddings", embeddings, labels, mask)
    shape = checks.tensor("anchor", anchor, embeddings)
    if shape[:-1] != embeddings.shape[:-1]:
        rows = list(embeddings.shape[:-1])
        raise checks.bad_shape("anchor", f"[..., M, H] with [..., M] = {rows}", shape)
    for name, table in (("positive", positive), ("negative", negative)):
        if checks.tensor(name, table, embeddings) != shape:
            raise checks.bad_shape(name, f"[..., M, H] = {list(shape)}, as anchor has", table.shape)
    checks.number("margin", margin)
    _check_room(embeddings, embeddings)
    if one_vs_rest is None:
        return 0
    checks.class_count("one_vs_rest", one_vs_rest)
    return one_vs_rest
