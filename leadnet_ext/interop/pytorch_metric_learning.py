"""pytorch-metric-learning's triplet miner and loss, on the fused ops. Only the import changes."""

from typing import Any

import torch
from pytorch_metric_learning import distances, losses, miners, reducers
from torch import Tensor

from leadnet_ext import ops

Triplets = tuple[Tensor, Tensor, Tensor]


def _integers(labels: Tensor, ref_labels: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Labels as the ops take them. The library also allows floats and booleans."""
    both = [labels] if ref_labels is None or ref_labels is labels else [labels, ref_labels]
    if any(part.dtype != torch.int64 for part in both):
        codes = torch.cat(both).unique(return_inverse=True)[1]
        both = list(codes.split([len(part) for part in both]))
    return both[0], both[1] if len(both) > 1 else None


def _mine(
    matrix: Tensor, inverted: bool, labels: Tensor, ref_labels: Tensor | None, **rule: Any
) -> Triplets:
    labels, ref_labels = _integers(labels, ref_labels)
    matrix = -matrix if inverted else matrix
    return ops.mine_triplets_from_distances(matrix, labels, ref_labels=ref_labels, **rule)


class TripletMarginMiner(miners.TripletMarginMiner):
    """The same arguments, statistics and triplets, from the distance object's own matrix.

    It builds no `[M, R, R]` mask, so the references can be a memory bank of thousands.
    """

    def mine(
        self, embeddings: Tensor, labels: Tensor, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> Triplets:
        matrix = self.distance(embeddings, ref_emb)
        if self.collect_stats:
            self._record(matrix, labels, labels if ref_labels is None else ref_labels)
        rule = {"margin": self.margin, "kind": self.type_of_triplets}
        return _mine(matrix, self.distance.is_inverted, labels, ref_labels, **rule)

    def _record(self, matrix: Tensor, labels: Tensor, ref_labels: Tensor) -> None:
        """Means over all triplets, mined or not: a pair counts once for each it is part of."""
        negatives = labels[:, None] != ref_labels
        positives = ~negatives
        if ref_labels is labels:
            positives.fill_diagonal_(False)
        n_positives, n_negatives = positives.sum(1), negatives.sum(1)

        def mean(pairs: Tensor, repeats: Tensor) -> float:
            totals = matrix.where(pairs, 0).sum(1, dtype=torch.float64)
            return ((totals * repeats).sum() / (n_positives * n_negatives).sum()).item()

        self.pos_pair_dist = mean(positives, n_negatives)
        self.neg_pair_dist = mean(negatives, n_positives)
        gap = self.neg_pair_dist - self.pos_pair_dist
        self.avg_triplet_margin = -gap if self.distance.is_inverted else gap


class TripletMarginLoss(losses.TripletMarginLoss):
    """The library's loss. `type_of_triplets` adds the miner, with the loss's margin and distance.

    With the default or the cosine distance, the default reducer and no further option, references
    or indices, one fused op does it all and lists no triplet. Otherwise the library's own code
    computes the loss.
    """

    def __init__(self, *args: Any, type_of_triplets: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.type_of_triplets = type_of_triplets

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        indices_tuple: tuple[Tensor, ...] | None,
        ref_emb: Tensor,
        ref_labels: Tensor | None,
    ) -> dict[str, Any]:
        kind = self.type_of_triplets
        if indices_tuple is not None and kind is not None:
            raise ValueError("give type_of_triplets or a miner's indices_tuple, not both")
        if indices_tuple is None and labels is not None:
            distance = self._fused_distance()
            if distance is not None and ref_emb is embeddings and ref_labels is labels:
                rule = {"margin": self.margin, "kind": kind or "all", "distance": distance}
                loss = ops.triplet_loss(embeddings, _integers(labels, None)[0], **rule)
                return {"loss": {**self.zero_loss(), "losses": loss}}
            if kind is not None:
                matrix = self.distance(embeddings.detach(), ref_emb.detach())
                inverted, rule = self.distance.is_inverted, {"margin": self.margin, "kind": kind}
                indices_tuple = _mine(matrix, inverted, labels, ref_labels, **rule)
        return super().compute_loss(embeddings, labels, indices_tuple, ref_emb, ref_labels)

    def _fused_distance(self) -> str | None:
        """`triplet_loss`'s name for the distance, if the op computes exactly this loss."""
        distance, reducer = self.distance, self.reducer
        plain = (
            not (self.swap or self.smooth_loss or distance.collect_stats or reducer.collect_stats)
            and self.triplets_per_anchor == "all"
            and isinstance(self.margin, float | int)
            and type(reducer) is reducers.AvgNonZeroReducer
            and (distance.normalize_embeddings, distance.p, distance.power) == (True, 2, 1)
        )
        names = {distances.LpDistance: "unit_euclidean", distances.CosineSimilarity: "cosine"}
        return names.get(type(distance)) if plain else None
