"""Adapters to other people's code and checkpoints."""

from leadnet_ext.interop.authors import (
    authors_key,
    backbone_from_feat,
    head_from_authors,
    model_from_authors,
)

__all__ = ["authors_key", "backbone_from_feat", "head_from_authors", "model_from_authors"]
