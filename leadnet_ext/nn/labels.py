"""From a caller's labels to the columns of the scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from leadnet_ext import ops


class SupportLabels(NamedTuple):
    columns: Tensor  # [..., M] in 0..N-1; 0 for a masked row
    mask: Tensor | None  # [..., M]
    classes: Tensor  # [..., N], the label of each column

    @property
    def n_way(self) -> int:
        return self.classes.shape[-1]

    def twice(self) -> "SupportLabels":
        """The labels of the support followed by its view."""
        mask = None if self.mask is None else self.mask.tile(2)
        return SupportLabels(self.columns.tile(2), mask, self.classes)

    def means(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`[..., M, P]` -> each class's mean `[..., N, P]` and number of rows `[..., N]`."""
        return ops.prototypes(rows, self.columns, n_way=self.n_way, mask=self.mask)


def per_row(name: str, values: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """Check that `values` is `shape`, or its last size alone, and expand it to `shape`."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(values).__name__}")
    if values.shape != shape and values.shape != shape[-1:]:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(values.shape)}")
    if values.device != device:
        raise ValueError(f"{name} must be on {device}, as the rows are, got {values.device}")
    return values.expand(shape)


def integer_labels(name: str, labels: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    labels = per_row(name, labels, shape, device)
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"{name} must hold integers, got {labels.dtype}")
    return labels.long()


def read_support_labels(
    labels: Tensor, mask: Tensor | None, n_way: int | None, shape: torch.Size, device: torch.device
) -> SupportLabels:
    """Check the labels of support rows `shape = [..., M]`, and number their classes."""
    labels = integer_labels("support_labels", labels, shape, device)
    if mask is not None:
        mask = per_row("support_mask", mask, shape, device)
        if mask.dtype != torch.bool:
            raise TypeError(f"support_mask must be torch.bool, got {mask.dtype}")
    if n_way is None:
        labels, classes = ops.class_indices(labels, mask=mask)
        if classes.shape[-1] == 0:
            raise ValueError("support must have at least one row that is not masked, got none")
    elif isinstance(n_way, int | torch.SymInt) and n_way > 0:
        classes = torch.arange(n_way, device=device).expand(*shape[:-1], n_way)
    else:
        raise ValueError(f"n_way must be a positive int, got {n_way!r}")
    return SupportLabels(labels if mask is None else labels * mask, mask, classes)


def query_columns(labels: Tensor, classes: Tensor) -> Tensor:
    """The column of each query label `[..., Q]` among `classes [..., N]`. Synchronises."""
    found, columns = (labels.unsqueeze(-1) == classes.unsqueeze(-2)).max(-1)
    if not found.all():
        missing = labels[~found].unique()[:10].tolist()
        raise ValueError(f"query_labels must be classes of their own support, got {missing}")
    return columns


def pick(name: str, values: Tensor, index: Tensor) -> Tensor:
    """`values[..., index]` for each row. Unlike `nll_loss`, it ignores no index silently."""
    try:
        return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    except (IndexError, RuntimeError) as error:
        if "out of bounds" not in str(error):
            raise
        raise ValueError(f"{name} must be in 0..{values.shape[-1] - 1}: {error}") from None
