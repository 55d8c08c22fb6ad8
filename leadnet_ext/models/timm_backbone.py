"""Any timm model as a backbone. timm is optional, so it is imported on first use."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from leadnet_ext.models.backbone import Backbone


def _timm_with(name: str) -> ModuleType:
    try:
        import timm
    except ImportError as error:
        raise ImportError("timm backbones need: pip install 'leadnet_ext[train]'") from error
    if not timm.is_model(name):
        raise ValueError(f"timm has no model {name!r}; timm.list_models() gives the names")
    return timm


def timm_input_settings(name: str) -> dict[str, Any]:
    """The input that the model's pretrained weights expect. Downloads nothing."""
    try:
        config = _timm_with(name).get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag after the dot
        raise ValueError(f"timm:{name}: {error}") from error
    if config is None:
        return {}
    return {
        "size": config.input_size[-1],
        "crop_fraction": min(config.crop_pct, 1.0),
        "channels": config.input_size[0],
        "fit": "stretch" if config.crop_mode == "squash" else "crop",
        "interpolation": config.interpolation,
        "mean": list(config.mean),
        "std": list(config.std),
    }


class TimmBackbone(Backbone):
    """The pooled features of `timm.create_model(name, **options)`."""

    def __init__(
        self, name: str, input_shape: Sequence[int], pretrained: bool = True, **options: Any
    ) -> None:
        super().__init__()
        timm = _timm_with(name)
        config = timm.get_pretrained_cfg(name)
        if pretrained and (config is None or not config.has_weights):
            raise ValueError(f"timm has no pretrained weights for {name!r}")
        size = tuple(input_shape[1:])
        if config is not None and config.fixed_input_size and size != config.input_size[1:]:
            options.setdefault("img_size", size)
        self.net = timm.create_model(
            name, pretrained=pretrained, num_classes=0, in_chans=input_shape[0], **options
        )
        with torch.no_grad():  # `num_features` is not the output width of every family
            self.out_features = self.net.eval()(torch.zeros(1, *input_shape)).shape[-1]
        self.net.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)
