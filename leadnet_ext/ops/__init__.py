"""The fused ops. `leadnet_ext.reference` has a plain PyTorch twin of each."""

from ..reference import class_indices, map_rows
from .attribute import attribute_logits, attribute_similarity, mapped_logits, mapped_similarity
from .average import weighted_average
from .classes import prototypes
from .dispatch import use_reference
from .left_out import leave_one_out
from .pairs import pair_gate, pair_pool
from .triplets import mine_triplets, mine_triplets_from_distances, triplet_loss, triplet_pool

__all__ = [
    "attribute_logits",
    "attribute_similarity",
    "class_indices",
    "leave_one_out",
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
