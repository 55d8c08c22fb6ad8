"""From row numbers to model inputs, and to features."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from leadnet_ext.data import Augmentation, Preprocessing
from leadnet_ext.data.augment import turned
from leadnet_ext.training.loop import Progress
from leadnet_ext.training.settings import Runtime

# Input elements per backbone call: 12 colour images of 84×84. More are slower on a CPU.
_ENCODE_ELEMENTS = 2**18


class RowSource(Protocol):
    """A tensor, or the store of ``leadnet_ext.data.cache_rows``."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Inputs:
    """Stored rows, with what turns them into a model's inputs."""

    source: RowSource
    preprocessing: Preprocessing | None = None
    augmentation: Augmentation | None = None

    def __post_init__(self) -> None:
        if self.augmentation is not None and self.preprocessing is None:
            raise ValueError("augmentation needs preprocessing: it normalises what it draws")

    @classmethod
    def of(cls, inputs: "Inputs | Tensor") -> "Inputs":
        return inputs if isinstance(inputs, Inputs) else cls(inputs)

    def load(self, rows: Tensor, device: torch.device, *, augment: bool = False) -> Tensor:
        """``[R] -> [R, *sample]``. Augmentation follows torch's global generator."""
        batch = self.source[rows].to(device, non_blocking=device.type == "cuda")
        if self.preprocessing is None:
            return batch
        if augment and self.augmentation is not None:
            return self.augmentation(
                batch, self.preprocessing, seed=(int(torch.randint(2**62, ())),)
            )
        return self.preprocessing(batch)


class Encoder(nn.Module):
    """A backbone as training runs it: augmented, channels-last, mixed precision, compiled."""

    def __init__(
        self, backbone: nn.Module, inputs: Inputs, runtime: Runtime, device: torch.device
    ) -> None:
        super().__init__()
        self.inputs, self.device = inputs, device
        self.dtype = runtime.dtype(device)
        self.layout = torch.channels_last if runtime.channels_last else torch.contiguous_format
        self.backbone = backbone.to(device)
        if all(parameter.ndim <= 4 for parameter in backbone.parameters()):
            backbone.to(memory_format=self.layout)  # type: ignore[call-overload]
        # Compiling the bound method leaves the caller's module, and its keys, as they are.
        self._call = torch.compile(backbone.__call__) if runtime.compile else backbone.__call__

    def forward(self, rows: Tensor, poses: Tensor | None = None) -> Tensor:
        """Row numbers ``[...] -> [..., D]``, in float32 or wider. ``poses`` turn the images."""
        batch = self.inputs.load(rows.flatten(), self.device, augment=True)
        if poses is not None:
            batch = turned(batch, poses.flatten().to(self.device))
        if batch.ndim == 4:
            batch = batch.contiguous(memory_format=self.layout)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            features = self._call(batch).flatten(1)
        return features.to(torch.promote_types(features.dtype, torch.float32)).unflatten(
            0, rows.shape
        )


def device_of(module: nn.Module) -> torch.device:
    tensors = (*module.parameters(), *module.buffers())
    return tensors[0].device if tensors else torch.device("cpu")


@torch.no_grad()
def encode_rows(
    backbone: nn.Module,
    inputs: Inputs | Tensor,
    rows: Tensor,
    *,
    device: torch.device | None = None,
    augment: bool = False,
    progress: Progress | None = None,
) -> Tensor:
    """The features ``[R, D]`` of ``rows``, a batch at a time, on the backbone's device.

    Put the backbone in eval mode first, or batch norm will mix the rows of a batch.
    """
    inputs, device = Inputs.of(inputs), device or device_of(backbone)
    size = max(8, _ENCODE_ELEMENTS // inputs.source[rows[:1]].numel())
    size *= 32 if device.type == "cuda" else 1
    for start in range(0, len(rows), size):
        batch = backbone(inputs.load(rows[start : start + size], device, augment=augment)).flatten(
            1
        )
        if start == 0:
            features = batch.new_empty(len(rows), batch.shape[1])
        features[start : start + size] = batch
        if progress:
            progress("Encoding", start + len(batch), len(rows))
    return features
