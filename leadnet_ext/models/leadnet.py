"""A backbone and a few-shot head as one module."""

from typing import Any

import torch
from torch import Tensor, nn


class LeadNet(nn.Module):
    """`head` on the features of `backbone`: called as the head is, but on raw inputs.

    Inputs are `[..., rows, *sample]`. Support, view and query pass through the backbone together,
    so batch norm sees them as one batch, and padding (`support_mask` false) is kept out of it.

    `backbone` is any module from `[R, *sample]` to `[R, D]`, or None. `sample_dims`, the rank of
    one sample, is taken from a built-in backbone. For another it follows from batched labels;
    with labels `[M]`, inputs of four or more dimensions are images and others are vectors.
    """

    def __init__(
        self, backbone: nn.Module | None, head: nn.Module, *, sample_dims: int | None = None
    ) -> None:
        super().__init__()
        self.backbone = nn.Identity() if backbone is None else backbone
        self.head = head
        self.sample_dims = sample_dims or getattr(backbone, "sample_dims", None)

    def encode(self, inputs: Tensor) -> Tensor:
        """`[..., *sample] -> [..., D]`."""
        return self._encode([inputs], self._sample_dims(inputs, None))[0]

    def forward(
        self, support: Tensor, support_labels: Tensor, query: Tensor, **options: Any
    ) -> Tensor:
        """The head's scores `[..., Q, N]`. Options: `support_view`, `support_mask`, `n_way`."""
        return self._call(self.head, support, support_labels, query, **options)

    def details(
        self, support: Tensor, support_labels: Tensor, query: Tensor, **options: Any
    ) -> Any:
        """`head.details` on the features."""
        return self._call(self.head.details, support, support_labels, query, **options)

    def loss(
        self,
        support: Tensor,
        support_labels: Tensor,
        query: Tensor,
        query_labels: Tensor,
        **options: Any,
    ) -> Tensor:
        """`head.loss` on the features."""
        return self._call(self.head.loss, support, support_labels, query, query_labels, **options)

    def _call(
        self,
        method: Any,
        support: Tensor,
        support_labels: Tensor,
        query: Tensor,
        *rest: Tensor,
        **options: Any,
    ) -> Any:
        view, mask = options.get("support_view"), options.get("support_mask")
        dims = self._sample_dims(support, support_labels)
        parts = [query, support] if view is None else [query, support, view]
        for name, part in (("query", query), ("support_view", view)):
            if part is not None and part.shape[-dims:] != support.shape[-dims:]:
                raise ValueError(
                    f"{name} must hold samples of shape {tuple(support.shape[-dims:])}, as support "
                    f"does, got a tensor of shape {tuple(part.shape)}"
                )
        keep = None
        if mask is not None and self.backbone.training:
            masks = [mask.new_ones(()), mask, mask]
            keep = torch.cat(
                [m.expand(p.shape[:-dims]).flatten() for p, m in zip(parts, masks, strict=False)]
            )
        query, support, *views = self._encode(parts, dims, keep)
        if views:
            options["support_view"] = views[0]
        return method(support, support_labels, query, *rest, **options)

    def _sample_dims(self, inputs: Tensor, labels: Tensor | None) -> int:
        if self.sample_dims:
            return self.sample_dims
        if labels is not None and 1 < labels.ndim < inputs.ndim:
            return inputs.ndim - labels.ndim
        return 3 if inputs.ndim >= 4 else 1

    def _encode(self, parts: list[Tensor], dims: int, keep: Tensor | None = None) -> list[Tensor]:
        flat = [part.reshape(-1, *part.shape[-dims:]) for part in parts]
        batch = flat[0] if len(flat) == 1 else torch.cat(flat)
        features = self.backbone(batch if keep is None else batch[keep]).flatten(1)
        if keep is not None:
            features = features.new_zeros(len(batch), features.shape[1]).index_put([keep], features)
        pieces = features.split([len(part) for part in flat])
        return [
            piece.reshape(*part.shape[:-dims], features.shape[1])
            for piece, part in zip(pieces, parts, strict=True)
        ]
