"""From a caller's labels to the columns of the scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from leadnet_ext import ops
from leadnet_ext.nn.rows import EncodedRows
from leadnet_ext.reference import checks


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


def per_row(
    name: str, values: Tensor, rows: Tensor | EncodedRows, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    """Check one value for each of `rows [..., R, D]`, `[..., R]` or `[R]`; return `[..., R]`."""
    checks.per_row(name, values, rows, dtypes)  # type: ignore[arg-type]
    return values if values.dim() == len(rows.shape) - 1 else values.expand(rows.shape[:-1])


def read_support_labels(
    support: Tensor | EncodedRows, labels: Tensor, mask: Tensor | None, n_way: int | None
) -> SupportLabels:
    """Check the labels of `support`, and number their classes."""
    labels = per_row("support_labels", labels, support, checks.INTEGERS).long()
    if mask is not None:
        mask = per_row("support_mask", mask, support, checks.BOOLS)
    if n_way is None:
        labels, classes = ops.class_indices(labels, mask=mask)
        if classes.shape[-1] == 0:
            raise ValueError("support must have at least one row that is not masked, got none")
    else:
        checks.class_count("n_way", n_way)
        classes = torch.arange(n_way, device=labels.device).expand(*labels.shape[:-1], n_way)
    return SupportLabels(labels if mask is None else labels * mask, mask, classes)


def query_columns(query: Tensor | EncodedRows, labels: Tensor, classes: Tensor | None) -> Tensor:
    """Each query's column `[..., Q]`. Looking labels up in `classes [..., N]` synchronises."""
    labels = per_row("query_labels", labels, query, checks.INTEGERS).long()
    if classes is None:
        return labels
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
