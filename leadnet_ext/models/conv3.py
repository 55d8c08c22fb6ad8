"""A quick network for images as small as MNIST's."""

from collections.abc import Sequence

from torch import Tensor, nn

from leadnet_ext.models.backbone import Backbone


class Conv3(Backbone):
    """Three convolutions of stride 2, each with batch norm and ReLU, then a linear layer."""

    def __init__(self, input_shape: Sequence[int] = (3, 28, 28), width: int = 64) -> None:
        super().__init__()
        channels, height, breadth = input_shape
        layers: list[nn.Module] = []
        for fan_out in (max(1, width // 4), max(1, width // 2), width):
            convolution = nn.Conv2d(channels, fan_out, 3, stride=2, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(fan_out), nn.ReLU()]
            channels, height, breadth = fan_out, (height + 1) // 2, (breadth + 1) // 2
        last = nn.Linear(width * height * breadth, width)
        self.layers, self.out_features = nn.Sequential(*layers, nn.Flatten(), last), width

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
