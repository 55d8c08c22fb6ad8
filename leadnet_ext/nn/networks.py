"""The small fully connected networks of a head."""

import math
from typing import cast

from torch import Tensor, nn

from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.reference.gemm import linear, product


class Linear(nn.Linear):
    """`nn.Linear`, through the faster GEMM."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def mlp(dim: int, hidden_dim: int) -> nn.Sequential:
    return nn.Sequential(Linear(dim, hidden_dim), nn.ReLU(), Linear(hidden_dim, dim))


def classify(rows: Tensor, network: nn.Sequential, classifier: nn.Linear) -> Tensor:
    """`classifier(network(rows))`. For many rows, the last two layers are multiplied out first."""
    first, last = network[0], cast(nn.Linear, network[2])
    hidden = first(rows).relu()
    if math.prod(rows.shape[:-1]) <= classifier.out_features:
        return classifier(last(hidden))
    return linear(hidden, product(classifier.weight, last.weight), classifier(last.bias))


class KappaNetwork(nn.Module):
    """The paper's h: rows `[..., D]` -> the logits of κ `[..., C]`."""

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        self.residual = mlp(options.dim, options.hidden_dim)
        self.classifier = Linear(options.dim, options.n_attributes)
        if options.rescale_kappa:
            nn.init.zeros_(self.classifier.weight)
            nn.init.zeros_(self.classifier.bias)

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.to(self.classifier.weight.dtype)
        direct = linear(rows, self.classifier.weight)
        return direct + classify(rows, self.residual, self.classifier)
