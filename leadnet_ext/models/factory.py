"""Backbones by name, from settings that JSON can hold."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from leadnet_ext.models.backbone import MLP, Backbone, Bumps, Flat
from leadnet_ext.models.conv3 import Conv3
from leadnet_ext.models.conv4 import Conv4
from leadnet_ext.models.resnet import ResNet10, ResNet18
from leadnet_ext.models.resnet12 import ResNet12
from leadnet_ext.models.timm_backbone import TimmBackbone, timm_input_settings

BACKBONES: dict[str, Callable[..., Backbone]] = {
    "conv3": Conv3,
    "conv4": Conv4,
    "resnet10": ResNet10,
    "resnet12": ResNet12,
    "resnet18": ResNet18,
    "mlp": MLP,
    "bumps": Bumps,
    "none": Flat,
}
_TIMM = "timm:"


def _check_name(name: str) -> None:
    if name not in BACKBONES and not name.startswith(_TIMM):
        raise ValueError(f"backbone must be {', '.join(BACKBONES)} or timm:NAME, got {name!r}")


def build_backbone(
    name: str,
    input_shape: Sequence[int],
    *,
    frozen: bool = False,
    pretrained: bool = True,
    **options: Any,
) -> Backbone:
    """Build a key of `BACKBONES`, or `"timm:NAME"`, for inputs `(C, H, W)` or `(D,)`.

    Only timm models have pretrained weights. To rebuild one before loading a checkpoint, pass
    `pretrained=False`, which downloads nothing. `options` go to the backbone's class.
    """
    _check_name(name)
    if len(input_shape) != 3 and name not in ("mlp", "bumps", "none"):
        raise ValueError(
            f"backbone {name!r} takes images (C, H, W), but the data has shape "
            f"{tuple(input_shape)}; for features use 'mlp' or 'none'"
        )
    backbone: Backbone
    if name.startswith(_TIMM):
        backbone = TimmBackbone(name.removeprefix(_TIMM), input_shape, pretrained, **options)
    else:
        known = list(inspect.signature(BACKBONES[name]).parameters)[1:]
        if unknown := sorted(set(options) - set(known)):
            raise ValueError(f"backbone {name!r} has no option {unknown[0]!r}; it has {known}")
        backbone = BACKBONES[name](input_shape, **options)
    return backbone.freeze() if frozen else backbone


def input_settings(name: str) -> dict[str, Any]:
    """The input that a backbone's published weights expect, or `{}` where there are none.

    The keys are keywords of `leadnet_ext.data.choose_preprocessing`.
    """
    _check_name(name)
    if name.startswith(_TIMM):
        return timm_input_settings(name.removeprefix(_TIMM))
    if name == "resnet12":
        return {
            "size": 84,
            "crop_fraction": 84 / 92,
            "channels": 3,
            "mean": [value / 255 for value in (120.396, 115.594, 104.540)],
            "std": [value / 255 for value in (70.682, 68.276, 72.545)],
        }
    return {}
