"""A `distance` for learn2learn's `PrototypicalClassifier`. It does not import the library."""

from torch import Tensor

from leadnet_ext import ops


def distance(prototypes: Tensor, queries: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    """`[N, D]`, `[Q, D]` -> `[Q, N]`: the squared distance, or minus another `metric`.

    The default equals the library's `"euclidean"`; for its `"cosine"`, bind `metric="cosine"`
    with `functools.partial`. Second-order gradients, which MAML takes, are exact.
    """
    return -ops.attribute_similarity(queries, prototypes, metric=metric).squeeze(-1)
