"""Everything that a stage of training needs to go on, in one file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from leadnet_ext.training.storage import read_tensors, write_tensors

_KIND = "training checkpoint"

Curves = dict[str, list[tuple[int, float]]]


@dataclass
class History:
    """How far training has come, and which step validated best."""

    step: int = 0
    best_step: int | None = None
    best_score: float | None = None
    curves: Curves = field(default_factory=dict)
    unlogged_losses: list[float] = field(default_factory=list)


@dataclass
class Checkpoint:
    """No random state is stored: each step's random numbers follow from the seed and its number."""

    weights: dict[str, torch.Tensor]
    best_weights: dict[str, torch.Tensor]
    optimizer: dict[str, torch.Tensor]
    """Keyed ``<state name>.<parameter name>``."""
    scaler: dict[str, Any]
    history: History
    settings: dict[str, Any]
    """What must be the same for a resumed run to equal an unbroken one."""

    def save(self, path: Path) -> None:
        tensors = {
            f"{part}/{name}": tensor
            for part in ("weights", "best_weights", "optimizer")
            for name, tensor in getattr(self, part).items()
        }
        record = {"scaler": self.scaler, "history": vars(self.history), "settings": self.settings}
        write_tensors(path, _KIND, tensors, record)

    @classmethod
    def load(cls, path: Path, *, header_only: bool = False) -> "Checkpoint":
        tensors, record = read_tensors(path, _KIND, header_only=header_only)
        history = History(**record["history"])
        history.curves = {tag: [(x, y) for x, y in curve] for tag, curve in history.curves.items()}
        checkpoint = cls({}, {}, {}, record["scaler"], history, record["settings"])
        for key, tensor in tensors.items():
            part, name = key.split("/", 1)
            getattr(checkpoint, part)[name] = tensor
        return checkpoint


def optimizer_tensors(
    module: nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, torch.Tensor]:
    return {
        f"{key}.{name}": tensor
        for name, parameter in module.named_parameters()
        for key, tensor in optimizer.state.get(parameter, {}).items()
    }


def restore_optimizer(
    module: nn.Module, optimizer: torch.optim.Optimizer, tensors: dict[str, torch.Tensor]
) -> None:
    parameters = dict(module.named_parameters())
    for full_name, tensor in tensors.items():
        key, name = full_name.split(".", 1)
        parameter = parameters[name]
        # Fused optimizers walk raw memory, so a moment must have its parameter's strides.
        optimizer.state[parameter][key] = (
            tensor.to(parameter.device)
            if key == "step"
            else torch.empty_like(parameter).copy_(tensor)
        )
