"""Seeded augmentation of whole batches, on whichever device holds them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from leadnet_ext.data.preprocessing import Preprocessing

POSES = 8
_MAX_LOG_ASPECT = math.log(4 / 3)
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Augmentation:
    """A random change for each row. The defaults only crop, which alters neither colour nor side.

    `min_area`: crops cover from this share of the image to all of it; 1 turns cropping off.
    `flip`: mirror half of the images. `jitter`: scale brightness, contrast and saturation by up
    to this share. `noise`: the deviation of Gaussian noise on the normalised input; the only
    one that acts on features. `warp`: move each entry of the crop's affine map by up to this
    much, which turns, shears, stretches and shifts it.
    """

    min_area: float = 0.7
    flip: bool = False
    jitter: float = 0.0
    noise: float = 0.0
    warp: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < self.min_area <= 1:
            raise ValueError(f"min_area must be in (0, 1], got {self.min_area}")
        if not 0 <= self.jitter <= 1:
            raise ValueError(f"jitter must be in [0, 1], got {self.jitter}")
        if not self.noise >= 0:
            raise ValueError(f"noise must not be negative, got {self.noise}")
        if not 0 <= self.warp < 0.5:
            raise ValueError(f"warp must be in [0, 0.5), got {self.warp}")

    def __call__(
        self, batch: Tensor, preprocessing: Preprocessing, *, seed: int | Sequence[int]
    ) -> Tensor:
        """Like `preprocessing(batch)`, but augmented. The same `seed` gives the same result."""
        words = [int(word) % 2**64 for word in (seed if isinstance(seed, Sequence) else [seed])]
        random = np.random.default_rng([len(words), *words])
        if preprocessing.kind == "images" and batch.numel():
            images = self._images(batch.reshape(-1, *batch.shape[-3:]), preprocessing, random)
            inputs = images.reshape(*batch.shape[:-3], *images.shape[1:])
        else:
            inputs = preprocessing(batch)
        if self.noise:
            generator = torch.Generator(batch.device).manual_seed(int(random.integers(2**63)))
            inputs.add_(torch.empty_like(inputs).normal_(std=self.noise, generator=generator))
        return inputs

    def _images(
        self, images: Tensor, preprocessing: Preprocessing, random: np.random.Generator
    ) -> Tensor:
        if self.min_area == 1 and not (self.flip or self.jitter or self.warp):
            return preprocessing(images)
        draws = random.random((8, len(images)))
        grid = self._grid(draws[:5], images, preprocessing.size)
        if self.warp:
            change = _tensor(random.uniform(-self.warp, self.warp, (len(images), 2, 3)), images)
            planes = grid.movedim(-1, 1).flatten(2)
            planes += torch.baddbmm(change[..., 2:], change[..., :2], planes)
        images = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)
        if self.jitter:
            factors = _tensor(1 + self.jitter * (2 * draws[5:] - 1), images)
            images = _jitter(images, *factors[..., None, None, None])
        return preprocessing.normalise(images)

    def _grid(self, draws: np.ndarray, images: Tensor, size: int) -> Tensor:
        """Where each output pixel is read from, `[R, size, size, 2]` in -1..1."""
        if self.min_area < 1:
            area = self.min_area + (1 - self.min_area) * draws[0]
            aspect = np.minimum(_MAX_LOG_ASPECT, -np.log(area)) * (2 * draws[1] - 1)
            extent = np.sqrt(area * np.exp([aspect, -aspect]))
            centre = (1 - extent) * (2 * draws[2:4] - 1)
        else:
            side = images.shape[-1]
            extent = np.full_like(draws[:2], size / side)
            centre = extent - 1 + 2 * round((side - size) / 2) / side
        if self.flip:
            extent[0] *= np.where(draws[4] < 0.5, -1, 1)
        steps = (2 * np.arange(size) + 1) / size - 1
        across, down = _tensor(centre[..., None] + extent[..., None] * steps, images)
        planes = torch.broadcast_tensors(across[:, None, :], down[:, :, None])
        return torch.stack(planes, 1).movedim(1, -1)


def turned(images: Tensor, poses: Tensor) -> Tensor:
    """Each of `[R, C, S, S]` in one of a square's `POSES`, turned or mirrored. 0 is upright."""
    poses = poses[:, None, None, None]
    images = torch.where(poses & 1 > 0, images.flip(-1), images)
    images = torch.where(poses & 2 > 0, images.flip(-2), images)
    return torch.where(poses & 4 > 0, images.mT, images)


def _tensor(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).float().to(like.device, non_blocking=True)


def _jitter(images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    """All three are linear in the pixels, so they are applied as one."""
    grey = images
    if images.shape[1] == 3:
        grey = (images[:, :1] * _LUMA[0]).add_(images[:, 1:2], alpha=_LUMA[1])
        grey.add_(images[:, 2:], alpha=_LUMA[2])
    gain = brightness * contrast
    offset = grey * (gain * (1 - saturation))
    offset += grey.mean((2, 3), keepdim=True) * (brightness - gain)
    return images.mul_(gain * saturation).add_(offset).clamp_(0, 255)
