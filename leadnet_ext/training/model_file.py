"""A trained model in one file, with all that is needed to use it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from leadnet_ext.data import Augmentation, Preprocessing
from leadnet_ext.models import LeadNet, build_backbone
from leadnet_ext.nn import HEADS, Head
from leadnet_ext.training.distributed import select_device
from leadnet_ext.training.run import Run
from leadnet_ext.training.storage import read_tensors, write_tensors

_KIND = "model"


@dataclass(frozen=True)
class TrainedModel:
    model: LeadNet
    preprocessing: Preprocessing | None = None
    augmentation: Augmentation | None = None
    """What a view of the support is drawn from."""
    view: bool | None = None
    """Whether the head gets a view; None is at one shot only."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """Of each label column of the training data."""
    backbone_spec: dict[str, Any] | None = None
    """The arguments of ``build_backbone``; None for a backbone of your own."""

    def save(self, path: str | Path) -> None:
        head = cast(Head, self.model.head)
        record = {
            "backbone": self.backbone_spec,
            "head": {"kind": head.kind, "config": head.config},
            "preprocessing": self.preprocessing.to_dict() if self.preprocessing else None,
            "augmentation": asdict(self.augmentation) if self.augmentation else None,
            "view": self.view,
            "class_names": self.class_names,
        }
        write_tensors(Path(path), _KIND, self.model.state_dict(), record)


def model_path(path: str | Path) -> Path:
    """A run folder's model file, or ``path`` if it is no folder."""
    if not Path(path).is_dir():
        return Path(path)
    run = Run(path)
    if not run.model_path.exists():
        run.results()  # Says why: not a run, or not finished.
    return run.model_path


def load_model(
    path: str | Path, device: str | torch.device = "cpu", *, backbone: nn.Module | None = None
) -> TrainedModel:
    """Load a run folder's model, or a model file, in eval mode. Nothing is downloaded.

    A model that was saved with a backbone of your own needs a fresh one as ``backbone``.
    """
    path = model_path(path)
    weights, record = read_tensors(path, _KIND)
    with torch.random.fork_rng([]):
        if backbone is None and record["backbone"] is not None:
            backbone = build_backbone(**record["backbone"], pretrained=False)
        head = HEADS[record["head"]["kind"]](**record["head"]["config"])
    model = LeadNet(backbone, head)
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit the model; pass its backbone=: {error}") from None
    preprocessing, augmentation = record["preprocessing"], record["augmentation"]
    return TrainedModel(
        model.to(select_device(device)).eval(),
        Preprocessing.from_dict(preprocessing) if preprocessing else None,
        Augmentation(**augmentation) if augmentation else None,
        record["view"],
        record["class_names"],
        record["backbone"],
    )
