"""Backbones, and `LeadNet`, which joins one to a head. Importing this needs only torch."""

from leadnet_ext.models.backbone import MLP, Backbone, Flat
from leadnet_ext.models.conv4 import Conv4
from leadnet_ext.models.factory import BACKBONES, build_backbone, input_settings
from leadnet_ext.models.leadnet import LeadNet
from leadnet_ext.models.resnet import ResNet10, ResNet18
from leadnet_ext.models.resnet12 import ResNet12
from leadnet_ext.models.timm_backbone import TimmBackbone

__all__ = [
    "BACKBONES",
    "MLP",
    "Backbone",
    "Conv4",
    "Flat",
    "LeadNet",
    "ResNet10",
    "ResNet12",
    "ResNet18",
    "TimmBackbone",
    "build_backbone",
    "input_settings",
]
