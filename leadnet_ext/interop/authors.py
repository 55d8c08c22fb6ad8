"""The checkpoints of LeadNet's released code, and the pre-trained backbones of FEAT."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leadnet_ext.models import LeadNet, ResNet12
from leadnet_ext.nn import LeadNetHead, files

_ENCODER = "encoder."
_THEIR_PREFIXES = {
    "maps.scale_offset": "decompose.scale.weight",
    "maps.shift": "decompose.bias.weight",
    "kappa.residual.": "get_affiliation.proj.",
    "kappa.classifier.": "get_affiliation.cls.",
    "context.triplet.": "get_task_affiliation.proj_inner.0.",
    "context.inner.": "get_task_affiliation.proj_inner.2.",
    "context.outer.": "get_task_affiliation.proj_outer.",
    "context.classifier.": "get_task_affiliation.cls.",
}


def authors_key(name: str) -> str:
    """The authors' key for a parameter of `LeadNetHead.authors`."""
    for ours, theirs in _THEIR_PREFIXES.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    raise ValueError(f"the authors' head has no parameter {name!r}")


def head_from_authors(state_dict: Mapping[str, Any], **options: Any) -> LeadNetHead:
    """The head in one of the authors' state dicts, in eval mode and in the tensors' dtype.

    Sizes are read from the tensors. `encoder.*` keys belong to the backbone and may be present;
    any other key that does not match is an error. `options` go to `LeadNetHead.authors`.
    """
    state = _tensors(state_dict, ignore=(_ENCODER,))
    sizing = [authors_key("maps.scale_offset"), authors_key("context.triplet.weight")]
    for key in sizing:
        if key not in state or state[key].dim() != 2:
            raise ValueError(
                f"the checkpoint has no matrix {key!r}, only the keys {_some(list(state))} beside "
                "the encoder's. For a pre-training file, use backbone_from_feat"
            )
    (n_attributes, dim), (hidden_dim, _) = (state[key].shape for key in sizing)
    with torch.device("meta"):
        head = LeadNetHead.authors(dim, n_attributes, hidden_dim=hidden_dim, **options)
    _load(head, state, authors_key)
    return head


def backbone_from_feat(
    path: str | os.PathLike[str], *, ignore: tuple[str, ...] = ("fc.",)
) -> ResNet12:
    """The ResNet-12 of a FEAT checkpoint, in eval mode.

    Every key must be the encoder's or start with one of `ignore`. By default that leaves out only
    the classifier of pre-training.
    """
    return _backbone(_tensors(files.read(path), ignore))


def model_from_authors(path: str | os.PathLike[str], **options: Any) -> LeadNet:
    """One of the authors' ResNet-12 checkpoints, in eval mode. `options` go to the head."""
    state = _tensors(files.read(path))
    head = head_from_authors(state, **options)
    backbone = _backbone({key: state[key] for key in state if key.startswith(_ENCODER)})
    if head.dim != backbone.out_features:
        raise ValueError(
            f"the head in {path} takes {head.dim} features, and its encoder gives "
            f"{backbone.out_features}"
        )
    return LeadNet(backbone, head).eval()


def _backbone(state: dict[str, Tensor]) -> ResNet12:
    with torch.device("meta"):
        backbone = ResNet12()
    _load(backbone, state, lambda name: _ENCODER + name)
    return backbone


def _tensors(checkpoint: Any, ignore: tuple[str, ...] = ()) -> dict[str, Tensor]:
    """The tensors under `params`, or at the top, without DataParallel's `module.` in their keys."""
    if isinstance(checkpoint, Mapping):
        checkpoint = checkpoint.get("params", checkpoint)
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            f"the checkpoint must be a dict of tensors, got {type(checkpoint).__name__}"
        )
    state = {}
    for key, value in checkpoint.items():
        name = ".".join(part for part in str(key).split(".") if part != "module")
        if not isinstance(value, Tensor):
            raise TypeError(f"{key!r} must be a tensor, got {type(value).__name__}")
        if name in state:
            raise ValueError(f"the checkpoint holds {name!r} both with and without 'module.'")
        if not name.startswith(ignore):
            state[name] = value
    return state


def _load(module: nn.Module, state: dict[str, Tensor], key_of: Callable[[str], str]) -> None:
    """Give a module built on the meta device copies of `state`, which must match it exactly."""
    shapes = {key_of(name): value.shape for name, value in module.state_dict().items()}
    faults = {
        "missing": [key for key in shapes if key not in state],
        "unexpected": [key for key in state if key not in shapes],
        "wrong shape": [
            f"{key} is {list(value.shape)}, not {list(shapes[key])}"
            for key, value in state.items()
            if value.shape != shapes.get(key, value.shape)
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{fault}: {_some(keys)}" for fault, keys in faults.items() if keys)
        raise ValueError(f"the checkpoint does not match {type(module).__name__}. {found}")
    copies = {name: state[key_of(name)].detach().clone() for name in module.state_dict()}
    module.load_state_dict(copies, assign=True)
    module.eval()


def _some(keys: list[str], limit: int = 12) -> str:
    return f"{keys[:limit]}" + (f" and {len(keys) - limit} more" if len(keys) > limit else "")
