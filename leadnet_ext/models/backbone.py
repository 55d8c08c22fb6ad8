"""What the built-in backbones share, and those that take vectors."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn


class Backbone(nn.Module):
    """Maps a batch `[R, *input_shape]` to features `[R, out_features]`.

    `sample_dims` is the rank of one input: 3 for an image, 1 for a vector.
    """

    out_features: int
    sample_dims: int = 3
    frozen: bool = False

    def freeze(self) -> Self:
        """Fix the weights and batch-norm statistics, and turn dropout off, even under `train()`."""
        self.frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)


class Flat(Backbone):
    """No backbone: the input, flattened, is the feature."""

    def __init__(self, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.sample_dims = len(input_shape)
        self.out_features = math.prod(input_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(1)


class MLP(Backbone):
    """Linear layers of the given `widths`, with ReLU (SiLU if `smooth`) between them."""

    def __init__(
        self,
        input_shape: Sequence[int],
        widths: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        if not widths or min(widths) < 1:
            raise ValueError(f"widths must be one or more positive sizes, got {widths!r}")
        self.sample_dims = len(input_shape)
        self.out_features = widths[-1]
        layers: list[nn.Module] = []
        for fan_in, fan_out in zip([math.prod(input_shape), *widths], widths, strict=False):
            activation = nn.SiLU() if smooth else nn.ReLU()
            layers += [nn.Dropout(dropout), nn.Linear(fan_in, fan_out), activation]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs.flatten(1))


class Bumps(Backbone):
    """`count` Gaussian bumps of each input, evenly spread over -1..1. Nothing is learned."""

    def __init__(self, input_shape: Sequence[int], count: int = 12) -> None:
        super().__init__()
        if count < 2:
            raise ValueError(f"count must be 2 or more, got {count!r}")
        self.count, self.sample_dims = count, len(input_shape)
        self.out_features = count * math.prod(input_shape)

    def forward(self, inputs: Tensor) -> Tensor:
        centres = torch.linspace(-1, 1, self.count, dtype=inputs.dtype, device=inputs.device)
        spacings = (inputs.flatten(1).unsqueeze(-1) - centres) * (self.count - 1) / 2
        return (-spacings.square() / 4).exp().flatten(1)


def init_convolutions(module: nn.Module) -> None:
    """He initialisation by fan-out, as residual networks are usually started."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")


def projection_shortcut(fan_in: int, fan_out: int, stride: int = 1) -> nn.Sequential:
    """The 1×1 convolution and batch norm of a residual block that changes shape."""
    return nn.Sequential(nn.Conv2d(fan_in, fan_out, 1, stride, bias=False), nn.BatchNorm2d(fan_out))
