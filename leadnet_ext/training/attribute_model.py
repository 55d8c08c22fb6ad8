"""The model file of the mixed-attribute and regression procedures."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from leadnet_ext.data import Preprocessing
from leadnet_ext.models import build_backbone
from leadnet_ext.nn import AverageHead, MixedAttributeHead, MixedRidgeHead, RidgeHead
from leadnet_ext.training.distributed import select_device
from leadnet_ext.training.model_file import model_path
from leadnet_ext.training.storage import read_tensors, write_tensors

_KIND = "mixed-attribute or regression model"
_HEADS: dict[str, Any] = {
    head.kind: head for head in (MixedAttributeHead, MixedRidgeHead, RidgeHead, AverageHead)
}
_IF_ABSENT = {MixedAttributeHead.kind: {"parsimony": 0.0}}  # Older files and recipes lack these.


class AttributeModel(nn.Module):
    """Preprocessing, a backbone from `build_backbone(**backbone_spec)`, and a head for its output.

    >>> model = load_attribute_model("runs/digits")
    >>> labels = model.head.predict(model.encode(images))  # [R, C], indices of `label_names`
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        backbone_spec: dict[str, Any],
        head_kind: str,
        head_config: dict[str, Any],
        label_names: list[str] | None = None,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        self.preprocessing, self.backbone_spec = preprocessing, backbone_spec
        self.label_names = label_names
        self.backbone = build_backbone(
            input_shape=preprocessing.input_shape, pretrained=pretrained, **backbone_spec
        )
        head_config = _IF_ABSENT.get(head_kind, {}) | head_config
        try:
            self.head: Any = _HEADS[head_kind](**head_config | {"dim": self.backbone.out_features})
        except (TypeError, ValueError) as error:
            raise ValueError(f"model.head_options: {error}") from None

    def encode(self, inputs: Tensor) -> Tensor:
        """Images `[..., 3, H, W]` in 0..255, or numbers `[..., D]` -> the head's rows."""
        shape = self.preprocessing.input_shape
        geometry = self.preprocessing.geometry
        stored = shape if geometry is None else (shape[0], geometry.side, geometry.side)
        if inputs.shape[-len(shape) :] != stored:
            raise ValueError(f"inputs must end in sizes {list(stored)}, got {list(inputs.shape)}")
        features = self.backbone(self.preprocessing(inputs.reshape(-1, *stored)))
        return features.view(*inputs.shape[: -len(shape)], self.backbone.out_features)

    def save(self, path: str | Path) -> None:
        record = {
            "preprocessing": self.preprocessing.to_dict(),
            "backbone": self.backbone_spec,
            "head": {"kind": self.head.kind, "config": self.head.config},
            "label_names": self.label_names,
        }
        write_tensors(Path(path), _KIND, self.state_dict(), record)


def load_attribute_model(path: str | Path, device: str | torch.device = "cpu") -> AttributeModel:
    """Load a run folder's model, or a model file, in eval mode. Nothing is downloaded."""
    weights, record = read_tensors(model_path(path), _KIND)
    with torch.random.fork_rng([]):
        model = AttributeModel(
            Preprocessing.from_dict(record["preprocessing"]),
            record["backbone"],
            record["head"]["kind"],
            record["head"]["config"],
            record["label_names"],
            pretrained=False,
        )
    model.load_state_dict(weights)
    return model.to(select_device(device)).eval()
