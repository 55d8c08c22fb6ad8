"""The triplet context of Eq. 9."""

import torch
from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.networks import classify, mlp
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.reference.gemm import linear

_MOST_TRIPLETS = 2**30
_EXACT_ROWS = 256
_WAY, _SHOTS, _BATCH = 5, 5, 64


def neighbourhoods(features: Tensor, labels: SupportLabels) -> tuple[Tensor, Tensor]:
    """The most central rows of each class and of its nearest classes, and which of them exist.

    Both are `[N, way, shots]`. Only distances decide, so neither row order nor labels matter.
    """
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    means, count = labels.means(features)
    by_distance = (features - means[labels.columns]).norm(dim=-1).argsort()
    by_class = by_distance[labels.columns[by_distance].argsort(stable=True)]
    rank = torch.arange(_SHOTS, device=count.device)
    exists = rank < count[:, None]
    central = by_class[(count.cumsum(0) - count)[:, None] + rank * exists]
    unit, nearest = nn.functional.normalize(means), []
    for block in torch.arange(len(unit), device=count.device).split(_BATCH):
        cosine = (unit[block] @ unit.T).scatter(1, block[:, None], torch.inf)
        nearest.append(cosine.topk(min(_WAY, len(unit))).indices)
    return central[torch.cat(nearest)], exists[torch.cat(nearest)]


class TripletContext(nn.Module):
    """`v = softmax(FC(Σ FC([x_a, x_p, x_n])))` over the support's semi-hard triplets."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        self.options = options
        dim, hidden_dim, deep = options.dim, options.hidden_dim, options.deep_context
        self.triplet = nn.Linear(3 * dim, hidden_dim)
        self.inner = nn.Linear(hidden_dim, dim) if deep else None
        self.outer = mlp(dim, hidden_dim) if deep else None
        self.classifier = nn.Linear(dim if deep else hidden_dim, options.n_attributes)

    def terms(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What each row `[..., M, D]` adds to the first layer as anchor, positive and negative."""
        weight = self.triplet.weight.reshape(-1, self.options.dim)  # [H, 3 D] read as [3 H, D]
        terms = linear(features.to(weight.dtype), weight).unflatten(-1, (-1, 3))
        anchor, positive, negative = terms.unbind(-1)
        return anchor + self.triplet.bias.to(anchor.dtype), positive, negative

    def forward(self, features: Tensor, terms: Tensor | None, labels: SupportLabels) -> Tensor:
        """Rows `[..., M, D]` -> logits `[..., 1, C]`, or `[..., N, C]` one-vs-rest."""
        one_vs_rest, n_rows = self.options.context == "one_vs_rest", features.shape[-2]
        if n_rows**3 > _MOST_TRIPLETS * (1 if one_vs_rest else labels.n_way):
            raise ValueError(
                f"support has too many triplets for this context: {n_rows} rows in "
                f"{labels.n_way} classes. Use head.fit, smaller episodes or context='evidence'"
            )
        pooled, count = ops.triplet_pool(
            features,
            labels.columns,
            *(self.terms(features) if terms is None else terms.chunk(3, -1)),
            margin=self.options.margin,
            one_vs_rest=labels.n_way if one_vs_rest else None,
            mask=labels.mask,
        )
        return self._classify(pooled, count.unsqueeze(-1))

    def bounded(self, features: Tensor, labels: SupportLabels) -> Tensor:
        """`forward` on one support set `[M, D]` of any size.

        A large one gives each class an episode with its nearest classes. One-vs-rest takes the
        class's v from that episode; otherwise v is the mean over the episodes.
        """
        if len(features) <= _EXACT_ROWS:
            return self(features, None, labels)
        rows, mask = neighbourhoods(features, labels)
        classes = torch.arange(rows.shape[1], device=rows.device)
        columns = classes.repeat_interleave(rows.shape[2])
        log_v = []
        for index, kept in zip(rows.split(_BATCH), mask.split(_BATCH), strict=True):
            episodes = SupportLabels(columns, kept.flatten(1), classes)
            log_v.append(self(features[index.flatten(1)], None, episodes)[:, 0].log_softmax(-1))
        if self.options.context == "one_vs_rest":
            return torch.cat(log_v)
        return torch.cat(log_v).logsumexp(0, keepdim=True)

    def _classify(self, pooled: Tensor, count: Tensor) -> Tensor:
        if self.options.pooling == "mean":
            pooled, count = pooled / count.clamp_min(1), count.clamp_max(1)
        pooled = pooled.to(self.classifier.weight.dtype)
        if self.inner is None or self.outer is None:
            return self.classifier(pooled)
        # The inner layer is linear, so it commutes with the sum over triplets.
        pooled = linear(pooled, self.inner.weight) + count * self.inner.bias
        return classify(pooled, self.outer, self.classifier)
