"""What the procedures with objectives of their own share."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from leadnet_ext.training import BaseConfig, Progress, Run, Schedule, Trainer
from leadnet_ext.training.settings import Section
from leadnet_ext.training.storage import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class ModelChoice(Section):
    backbone: str = "mlp"
    backbone_options: dict[str, Any] = Field(default_factory=dict)
    n_attributes: PositiveInt = 2
    head_options: dict[str, Any] = Field(default_factory=dict)

    @property
    def backbone_spec(self) -> dict[str, Any]:
        return {**self.backbone_options, "name": self.backbone}

    @property
    def head_config(self) -> dict[str, Any]:
        return {**self.head_options, "n_attributes": self.n_attributes}


class Objective(nn.Module):
    """A function of the step number, with the module whose weights it depends on."""

    def __init__(self, model: nn.Module, loss: Callable[[int], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, step: int) -> Tensor:
        return self.loss(step)


def train_stage(
    name: str,
    objective: nn.Module,
    schedule: Schedule,
    validate: Callable[[], float],
    config: BaseConfig,
    run: Run,
    progress: Progress | None,
) -> float:
    """Train or resume the stage `name` of `run`. Return its best validation score."""
    history = Trainer(
        objective,
        schedule,
        runtime=config.runtime,
        seed=config.seed,
        validate=validate,
        progress=progress,
        name=name,
        **run.stage(name),
    ).fit()
    return validate() if history.best_score is None else history.best_score


def save_figure(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, dpi=110)
    write_bytes(path, picture.getvalue())
