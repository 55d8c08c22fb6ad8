"""The fused ops. `leadnet_ext.reference` has a plain PyTorch twin of each."""

from ..reference import class_indices, map_rows, pair_gate, pair_pool, weighted_average
from .attribute import attribute_logits, attribute_similarity, mapped_logits, mapped_similarity
from .classes import prototypes
from .dispatch import use_reference
from .triplets import mine_triplets, mine_triplets_from_distances, triplet_loss, triplet_pool

__all__ = [
    "attribute_logits",
    "attribute_similarity",
    "class_indices",
    "map_rows",
    "mapped_logits",
    "mapped_similarity",
    "mine_triplets",
    "mine_triplets_from_distances",
    "pair_gate",
    "pair_pool",
    "prototypes",
    "triplet_loss",
    "triplet_pool",
    "use_reference",
    "weighted_average",
]
