"""Adapters to other people's checkpoints and code.

Importing this package imports no other library. Each has its own module here:
`pytorch_metric_learning`, `easyfsl` and `learn2learn`.
"""

from leadnet_ext.interop.authors import (
    authors_key,
    backbone_from_feat,
    head_from_authors,
    model_from_authors,
)

__all__ = ["authors_key", "backbone_from_feat", "head_from_authors", "model_from_authors"]
