"""The four-block network of Vinyals et al. (2016) and Snell et al. (2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from leadnet_ext.models.backbone import Backbone


class Conv4(Backbone):
    """Four blocks of 3×3 convolution, batch norm, ReLU and 2×2 max pooling.

    `pool="flatten"` keeps the last map (1,600 features at 84×84); `"mean"` averages it.
    Images under 16 pixels skip the first poolings, so that the map never vanishes.
    """

    def __init__(
        self, input_shape: Sequence[int] = (3, 84, 84), width: int = 64, pool: str = "flatten"
    ) -> None:
        super().__init__()
        if pool not in ("flatten", "mean"):
            raise ValueError(f"pool must be 'flatten' or 'mean', got {pool!r}")
        channels, height, breadth = input_shape
        halvings = min(4, min(height, breadth).bit_length() - 1)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(width if index else channels, width, 3, padding=1, bias=False),
                    nn.BatchNorm2d(width),
                    # Pooling commutes with ReLU, and leaves it a quarter of the work.
                    nn.MaxPool2d(2) if index >= 4 - halvings else nn.Identity(),
                    nn.ReLU(),
                )
                for index in range(4)
            )
        )
        self.pool = pool
        cells = (height >> halvings) * (breadth >> halvings)
        self.out_features = width * cells if pool == "flatten" else width

    def forward(self, images: Tensor) -> Tensor:
        maps = self.blocks(images)
        return maps.flatten(1) if self.pool == "flatten" else maps.mean((2, 3))
