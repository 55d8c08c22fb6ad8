"""From a model's name and a data set to features, a block at a time and with no cache."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadnet_ext.data import DataError, Dataset, Preprocessing
from leadnet_ext.data.decoding import as_tensor, decode_rows
from leadnet_ext.models import LeadNet, build_backbone, input_settings
from leadnet_ext.nn import ProtoNetHead
from leadnet_ext.training import (
    Inputs,
    Progress,
    TrainedModel,
    encode_rows,
    load_model,
    select_device,
)
from leadnet_ext.training.inputs import device_of

logger = logging.getLogger(__name__)

ModelLike = TrainedModel | str | os.PathLike[str]
DataLike = Dataset | str | os.PathLike[str]


def pretrained_model(backbone: str, device: str | torch.device = "auto") -> TrainedModel:
    """`"timm:NAME"` with its published weights and input, as a cosine prototype classifier."""
    if not backbone.startswith("timm:"):
        raise ValueError(f"backbone must be timm:NAME, as only those are pretrained: {backbone!r}")
    preprocessing = Preprocessing("images", **{"size": 224, **input_settings(backbone)})
    spec: dict[str, Any] = {
        "name": backbone,
        "input_shape": preprocessing.input_shape,
        "frozen": True,
    }
    network = build_backbone(**spec)
    model = LeadNet(network, ProtoNetHead(network.out_features)).to(select_device(device))
    return TrainedModel(model.eval(), preprocessing, backbone_spec=spec)


def as_model(model: ModelLike, device: str | torch.device) -> TrainedModel:
    """A run folder, a model file or `"timm:NAME"`, on `device`. A loaded model stays as it is."""
    if isinstance(model, TrainedModel):
        if model.model.training:
            raise ValueError("the model is in training mode: call .model.eval() first")
        return model
    if isinstance(model, str) and model.startswith("timm:"):
        return pretrained_model(model, device)
    return load_model(Path(model), device)


def log_notes(data: Dataset) -> Dataset:
    for note in data.notes:
        logger.info(note)
    return data


def feature_blocks(
    trained: TrainedModel,
    data: Dataset,
    rows: np.ndarray | None = None,
    *,
    augment: bool = False,
    progress: Progress | None = None,
) -> Iterator[Tensor]:
    """The features of the sorted `rows` (default: all), in order, on the model's device."""
    if trained.preprocessing is None:
        raise ValueError("the model holds no preprocessing, so it cannot read files")
    model, done = trained.model, 0
    for part, values in decode_rows(data, trained.preprocessing, rows):
        inputs = Inputs(as_tensor(values), trained.preprocessing, trained.augmentation)
        features = encode_rows(
            model.backbone,
            inputs,
            torch.arange(len(part)),
            device=device_of(model),
            augment=augment,
        )
        if len(bad := (~features.isfinite()).any(1).nonzero()):
            raise DataError(f"the model's features of {data.ids[part[int(bad[0])]]} are not finite")
        yield features
        done += len(part)
        if progress:
            progress("Encoding", done, len(data if rows is None else rows))
