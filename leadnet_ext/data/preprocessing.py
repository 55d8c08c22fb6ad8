"""From a data set's rows to a backbone's input: the same in training and in prediction."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from leadnet_ext.data.dataset import Dataset
from leadnet_ext.data.errors import DataError, check_version
from leadnet_ext.data.images import INTERPOLATIONS, Geometry

FORMAT_VERSION = 1
MAX_SIDE = 4096
_DEFAULT_SIZE = 84
_STATISTICS_ROWS = 2048


class _Rows(Protocol):
    def __getitem__(self, rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Preprocessing:
    """Images are fitted to a square of `size / crop_fraction`, cut to `size` and normalised.

    `mean` and `std` are per channel, for pixels in 0..1. For features, `size` is D, and they
    have one value or D. None means no normalisation, until `fitted` measures it.
    """

    kind: str
    size: int
    channels: int = 3
    crop_fraction: float = 1.0
    fit: str = "stretch"
    interpolation: str = "bilinear"
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None

    def __post_init__(self) -> None:
        for name, allowed in (
            ("kind", ("images", "features")),
            ("channels", (1, 3)),
            ("fit", ("crop", "stretch")),
            ("interpolation", INTERPOLATIONS),
        ):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(f"crop_fraction must be in (0, 1], got {self.crop_fraction}")
        if self.size < 1 or (self.geometry and self.geometry.side > MAX_SIDE):
            raise ValueError(f"size must be from 1 to {MAX_SIDE}, got {self.size}")
        for name in ("mean", "std"):
            if (values := getattr(self, name)) is not None:
                if len(values) not in (1, self.input_shape[0]):
                    raise ValueError(
                        f"{name} needs 1 or {self.input_shape[0]} values, got {values}"
                    )
                object.__setattr__(self, name, tuple(map(float, values)))
        if self.std is not None and not all(value > 0 for value in self.std):
            raise ValueError(f"std must be positive, got {self.std}")

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What the backbone gets: `(C, size, size)` or `(D,)`."""
        return (self.channels, self.size, self.size) if self.kind == "images" else (self.size,)

    @property
    def geometry(self) -> Geometry | None:
        """How images are decoded and stored; None for features."""
        if self.kind == "features":
            return None
        side = math.floor(self.size / self.crop_fraction + 1e-6)
        return Geometry(side, self.channels, self.fit, self.interpolation)

    def check(self, data: Dataset) -> None:
        """Raise `DataError` unless this can be applied to `data`."""
        if data.kind != self.kind:
            raise DataError(f"The model takes {self.kind}, but the data holds {data.kind}")
        if self.kind == "features" and data.source.row_shape != (self.size,):
            raise DataError(
                f"The model takes {self.size} features, but the data has {data.source.row_shape[0]}"
            )

    def fitted(self, store: _Rows, rows: Tensor) -> "Preprocessing":
        """Fill in `mean` and `std`, where not given, from an even sample of the training `rows`.

        Features get a mean each and one deviation in all, which keeps their geometry.
        """
        if self.mean is not None and self.std is not None:
            return self
        sample = rows[:: math.ceil(len(rows) / _STATISTICS_ROWS)]
        sums = torch.zeros(2, self.input_shape[0], dtype=torch.float64)
        for part in sample.split(64):
            values = store[part].double().reshape(len(part), self.input_shape[0], -1)
            values = values / 255 if self.kind == "images" else values
            sums += torch.stack([values.mean(2).sum(0), values.square().mean(2).sum(0)])
        mean, square = sums / len(sample)
        variance = (square - mean.square()).clamp_min(0)
        std = (variance if self.kind == "images" else variance.mean(0, keepdim=True)).sqrt()
        std = std.where(std > 1e-6 * mean.abs().max(), 1.0)  # nothing varies
        return dataclasses.replace(
            self, mean=self.mean or mean.tolist(), std=self.std or std.tolist()
        )

    def __call__(self, batch: Tensor) -> Tensor:
        """Stored rows `[..., C, S, S]` or `[..., D]` as float32 input, on their device."""
        if self.kind == "images":
            start = round((batch.shape[-1] - self.size) / 2)
            batch = batch.narrow(-1, start, self.size).narrow(-2, start, self.size)
        return self.normalise(batch)

    def normalise(self, batch: Tensor) -> Tensor:
        """Features, or pixels in 0..255 at the final size. Images come out channels-last."""
        mean, std = (
            torch.tensor(values).expand(self.input_shape[0]).to(batch.device, non_blocking=True)
            for values in (self.mean or (0.0,), self.std or (1.0,))
        )
        if self.kind == "features":
            return (batch.float() - mean) / std
        pixels = batch.movedim(-3, -1).to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )
        # Whole lines at a time: broadcasting over three channels would not vectorise.
        lines = pixels.view(-1, self.size * self.channels)
        lines.sub_((255 * mean).repeat(self.size)).div_((255 * std).repeat(self.size))
        return pixels.movedim(-1, -3)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, with a format version."""
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return {"format_version": FORMAT_VERSION, **fields}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Preprocessing":
        fields = dict(stored)
        check_version(fields.pop("format_version"), FORMAT_VERSION, "This preprocessing")
        return cls(**fields)


def choose_preprocessing(data: Dataset, **settings: Any) -> Preprocessing:
    """Preprocessing that suits `data`. `settings` are fields of `Preprocessing`; None is unset.

    By default images keep their own size, up to 84 pixels, and are stretched square so that
    nothing is cut off. With a `crop_fraction`, as published weights have, they are cropped.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    shape = data.source.row_shape
    if data.kind == "features":
        return Preprocessing(
            "features", shape[0], mean=settings.get("mean"), std=settings.get("std")
        )
    defaults: dict[str, Any] = {
        "size": min(*shape[:2], _DEFAULT_SIZE),
        "channels": 1 if shape[2] == 1 else 3,
        "fit": "crop" if settings.get("crop_fraction", 1) < 1 else "stretch",
    }
    return Preprocessing("images", **(defaults | settings))
