"""Eq. 11's selector and Eq. 12's gate.

A linear layer on a concatenation is a sum of one term for each part, so neither lists the pairs.
"""

from torch import Tensor, nn

from leadnet_ext import ops
from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.mixed_options import MixedOptions
from leadnet_ext.nn.networks import Linear
from leadnet_ext.nn.scorer import log_softmax


class _LabelledRows(nn.Module):
    """A linear layer on `[φ(x), one-hot y]`."""

    def __init__(self, options: MixedOptions, bias: bool) -> None:
        super().__init__()
        self.row = Linear(options.dim, options.hidden_dim, bias=bias)
        self.label = nn.Embedding(options.n_labels, options.hidden_dim)

    def forward(self, rows: Tensor, labels: Tensor | None) -> Tensor:
        """With no `labels`, row n has the label n."""
        terms = self.row(rows)
        return terms + (self.label.weight if labels is None else self.label(labels)).to(terms.dtype)


class PairSelector(nn.Module):
    """`v = softmax(FC(Σ relu(FC([φ(x_i), φ(x), y]))))` over the support rows labelled y."""

    def __init__(self, options: MixedOptions) -> None:
        super().__init__()
        self.pooling = options.pooling
        self.query = _LabelledRows(options, bias=True)
        self.support = Linear(options.dim, options.hidden_dim, bias=False)
        self.classifier = nn.Linear(options.hidden_dim, options.n_attributes)

    def forward(self, support: Tensor, labels: SupportLabels, query: Tensor, own: Tensor) -> Tensor:
        """The log of v for queries `[..., Q, D]` labelled `own`: `[..., Q, C]`."""
        pooled, count = ops.pair_pool(
            self.query(query, own), own, self.support(support), labels.columns, mask=labels.mask
        )
        if self.pooling == "mean":
            pooled = pooled / count.clamp_min(1).unsqueeze(-1)
        return log_softmax(self.classifier(pooled))


class PairGate(nn.Module):
    """`τ = sigmoid(FC(relu(FC([φ(x), p_n, y, n]))))` for each query and prototype."""

    def __init__(self, options: MixedOptions) -> None:
        super().__init__()
        self.query = _LabelledRows(options, bias=True)
        self.key = _LabelledRows(options, bias=False)
        self.output = nn.Linear(options.hidden_dim, 1)

    def forward(self, query: Tensor, own: Tensor, keys: Tensor) -> Tensor:
        """Queries `[..., Q, D]` labelled `own`, prototypes `[..., N, D]` -> `[..., Q, N]`."""
        weight, bias = self.output.weight[0], self.output.bias[0]
        return ops.pair_gate(self.query(query, own), self.key(keys, None), weight, bias)
