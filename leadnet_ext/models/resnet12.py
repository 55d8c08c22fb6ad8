"""The ResNet-12 of FEAT and LeadNet, under the parameter names of their checkpoints."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leadnet_ext.models.backbone import Backbone, init_convolutions, projection_shortcut

_SLOPE = 0.1
_BLOCK_SIZE = 5
_RAMP_STEPS = 40_000


def _drop_blocks(maps: Tensor, rate: Tensor) -> Tensor:
    """DropBlock (Ghiasi et al., 2018). `rate` is a tensor, so the ramp needs no host sync."""
    rows, channels, height, width = maps.shape
    size = min(_BLOCK_SIZE, height, width)
    corners = (height - size + 1, width - size + 1)
    chance = rate * (height * width / (size * size * corners[0] * corners[1]))
    seeds = (torch.rand(rows, channels, *corners, device=maps.device) < chance).float()
    keep = 1 - F.max_pool2d(F.pad(seeds, [size - 1] * 4), size, stride=1)
    return maps * (keep / keep.mean().clamp_min(1e-6)).to(maps.dtype)


class _Block(nn.Module):
    def __init__(self, fan_in: int, width: int, drop_rate: float, drops_blocks: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(fan_in, width, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn3 = nn.BatchNorm2d(width)
        self.downsample = projection_shortcut(fan_in, width)
        self.drop_rate = drop_rate
        self.drops_blocks = drops_blocks

    def forward(self, maps: Tensor) -> Tensor:
        out = F.leaky_relu(self.bn1(self.conv1(maps)), _SLOPE, inplace=True)
        out = F.leaky_relu(self.bn2(self.conv2(out)), _SLOPE, inplace=True)
        out = self.bn3(self.conv3(out)) + self.downsample(maps)
        out = F.leaky_relu(F.max_pool2d(out, 2), _SLOPE)  # the two commute
        if not self.training or self.drop_rate == 0:
            return out
        if not self.drops_blocks:
            return F.dropout(out, self.drop_rate)
        # Batch norm's counter is in every checkpoint, so the ramp resumes where it stopped.
        steps = self.bn1.get_buffer("num_batches_tracked")
        return _drop_blocks(out, self.drop_rate * (steps / _RAMP_STEPS).clamp_max(1))


class ResNet12(Backbone):
    """Widths 64/160/320/640, then global average pooling.

    Training applies dropout after blocks 1 and 2, and after blocks 3 and 4 a DropBlock that
    reaches `drop_rate` in 40,000 steps.
    """

    out_features = 640

    def __init__(self, input_shape: Sequence[int] = (3, 84, 84), drop_rate: float = 0.1) -> None:
        super().__init__()
        if min(input_shape[1:]) < 16:
            raise ValueError(f"ResNet-12 needs images of 16 pixels or more, got {input_shape}")
        self.layer1 = nn.Sequential(_Block(input_shape[0], 64, drop_rate, drops_blocks=False))
        self.layer2 = nn.Sequential(_Block(64, 160, drop_rate, drops_blocks=False))
        self.layer3 = nn.Sequential(_Block(160, 320, drop_rate, drops_blocks=True))
        self.layer4 = nn.Sequential(_Block(320, 640, drop_rate, drops_blocks=True))
        init_convolutions(self)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layer2(self.layer1(images))
        return self.layer4(self.layer3(maps)).mean((2, 3))
