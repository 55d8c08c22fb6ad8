"""The triplet context of Eq. 9."""

from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.networks import mlp
from leadnet_ext.nn.options import HeadOptions


class TripletContext(nn.Module):
    """`v = softmax(FC(Σ FC([x_a, x_p, x_n])))` over the support's semi-hard triplets."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        self.options = options
        dim, hidden_dim, deep = options.dim, options.hidden_dim, options.deep_context
        self.triplet = nn.Linear(3 * dim, hidden_dim)
        self.inner = nn.Linear(hidden_dim, dim) if deep else None
        self.outer = mlp(dim, hidden_dim) if deep else nn.Identity()
        self.classifier = nn.Linear(dim if deep else hidden_dim, options.n_attributes)

    def terms(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What each row `[..., M, D]` adds to the first layer as anchor, positive and negative."""
        weight = self.triplet.weight.reshape(-1, self.options.dim)  # [H, 3 D] read as [3 H, D]
        terms = nn.functional.linear(features, weight).unflatten(-1, (-1, 3))
        anchor, positive, negative = terms.unbind(-1)
        return anchor + self.triplet.bias.to(anchor.dtype), positive, negative

    def forward(self, features: Tensor, terms: Tensor | None, labels: SupportLabels) -> Tensor:
        """Rows `[..., M, D]` -> logits `[..., 1, C]`, or `[..., N, C]` one-vs-rest."""
        pooled, count = ops.triplet_pool(
            features,
            labels.columns,
            *(self.terms(features) if terms is None else terms.chunk(3, -1)),
            margin=self.options.margin,
            one_vs_rest=labels.n_way if self.options.context == "one_vs_rest" else None,
            mask=labels.mask,
        )
        return self._classify(pooled, count.unsqueeze(-1))

    def _classify(self, pooled: Tensor, count: Tensor) -> Tensor:
        if self.options.pooling == "mean":
            pooled, count = pooled / count.clamp_min(1), count.clamp_max(1)
        pooled = pooled.to(self.classifier.weight.dtype)
        if self.inner is not None:  # linear, so it commutes with the sum over triplets
            pooled = nn.functional.linear(pooled, self.inner.weight) + count * self.inner.bias
        return self.classifier(self.outer(pooled))
