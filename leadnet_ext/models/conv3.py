"""A quick network for images as small as MNIST's."""

import itertools
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from leadnet_ext.models.backbone import Backbone


class Conv3(Backbone):
    """Three stages of convolutions with batch norm and ReLU, then a linear layer.

    `depths` is the number of convolutions in each stage. The first of each has stride 2.
    `normalize` ends with a batch norm, which a cosine loss needs to get started.
    With `shift`, eval mode averages the features of the image and of four copies moved that many
    pixels, at five times the cost.
    """

    def __init__(
        self,
        input_shape: Sequence[int] = (3, 28, 28),
        width: int = 64,
        depths: Sequence[int] = (1, 1, 1),
        normalize: bool = False,
        shift: int = 0,
    ) -> None:
        super().__init__()
        if not isinstance(depths, Sequence) or len(depths) != 3 or min(depths) < 1:
            raise ValueError(f"depths must be three positive counts, got {depths!r}")
        if not isinstance(shift, int) or shift < 0:
            raise ValueError(f"shift must be a whole number of pixels, got {shift!r}")
        self.shift = shift
        channels, height, breadth = input_shape
        layers: list[nn.Module] = []
        widths = (max(1, width // 4), max(1, width // 2), width)
        for fan_out, depth in zip(widths, depths, strict=True):
            for stride in [2] + [1] * (depth - 1):
                convolution = nn.Conv2d(channels, fan_out, 3, stride, padding=1, bias=False)
                layers += [convolution, nn.BatchNorm2d(fan_out), nn.ReLU(inplace=True)]
                channels = fan_out
            height, breadth = (height + 1) // 2, (breadth + 1) // 2
        layers += [nn.Flatten(), nn.Linear(width * height * breadth, width)]
        if normalize:
            layers.append(nn.BatchNorm1d(width, affine=False))
        self.layers, self.out_features = nn.Sequential(*layers), width

    def forward(self, images: Tensor) -> Tensor:
        features = self.layers(images)
        if self.training or not self.shift:
            return features
        height, breadth = images.shape[-2:]
        padded = F.pad(images, [self.shift] * 4, mode="replicate")
        for top, left in itertools.product((0, 2 * self.shift), repeat=2):
            features = features + self.layers(
                padded[..., top : top + height, left : left + breadth]
            )
        return features / 5
