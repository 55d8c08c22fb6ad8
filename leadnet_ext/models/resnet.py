"""ResNet-10 and ResNet-18 (He et al., 2016), under torchvision's parameter names."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from leadnet_ext.models.backbone import Backbone, init_convolutions, projection_shortcut


class _BasicBlock(nn.Module):
    def __init__(self, fan_in: int, width: int) -> None:
        super().__init__()
        widens = fan_in != width
        self.conv1 = nn.Conv2d(fan_in, width, 3, 2 if widens else 1, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = projection_shortcut(fan_in, width, 2) if widens else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        inner = F.relu(self.bn1(self.conv1(maps)), inplace=True)
        return F.relu(self.bn2(self.conv2(inner)) + self.downsample(maps), inplace=True)


class _ResNet(Backbone):
    out_features = 512
    blocks_per_stage: int

    def __init__(self, input_shape: Sequence[int] = (3, 224, 224)) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(input_shape[0], 64, 7, 2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = self._stage(64, 64)
        self.layer2 = self._stage(64, 128)
        self.layer3 = self._stage(128, 256)
        self.layer4 = self._stage(256, 512)
        init_convolutions(self)

    def _stage(self, fan_in: int, width: int) -> nn.Sequential:
        later = (_BasicBlock(width, width) for _ in range(self.blocks_per_stage - 1))
        return nn.Sequential(_BasicBlock(fan_in, width), *later)

    def forward(self, images: Tensor) -> Tensor:
        maps = F.relu(F.max_pool2d(self.bn1(self.conv1(images)), 3, 2, padding=1))
        return self.layer4(self.layer3(self.layer2(self.layer1(maps)))).mean((2, 3))


class ResNet10(_ResNet):
    """One block per stage: the usual backbone of cross-domain few-shot work."""

    blocks_per_stage = 1


class ResNet18(_ResNet):
    """Two blocks per stage. It loads torchvision's `resnet18` weights, less `fc`."""

    blocks_per_stage = 2
