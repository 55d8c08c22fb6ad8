"""A plain PyTorch twin of each op, under the same name and signature.

The twins state the formulas. They also serve higher-order gradients, ``torch.func`` transforms
and devices without a kernel.
"""

from .attribute import (
    attribute_logits,
    attribute_similarity,
    mapped_logits,
    mapped_similarity,
)
from .average import weighted_average
from .classes import class_indices, prototypes
from .left_out import leave_one_out
from .linear import map_rows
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
    "weighted_average",
]
