"""Few-shot heads on the fused ops. They need only torch and numpy."""

from leadnet_ext.nn.head import Details, Head
from leadnet_ext.nn.leadnet import LeadNetHead
from leadnet_ext.nn.mixed import MixedAttributeHead
from leadnet_ext.nn.mixed_options import MixedOptions
from leadnet_ext.nn.mixed_regression import MixedAverageHead, MixedRidgeHead
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.protonet import ProtoNetHead
from leadnet_ext.nn.regression import AverageHead, RegressionHead, RidgeHead
from leadnet_ext.nn.rows import EncodedRows
from leadnet_ext.nn.support_set import SupportSet

HEADS: dict[str, type[Head]] = {head.kind: head for head in (LeadNetHead, ProtoNetHead)}

__all__ = [
    "HEADS",
    "AverageHead",
    "Details",
    "EncodedRows",
    "Head",
    "HeadOptions",
    "LeadNetHead",
    "MixedAttributeHead",
    "MixedAverageHead",
    "MixedOptions",
    "MixedRidgeHead",
    "ProtoNetHead",
    "RegressionHead",
    "RidgeHead",
    "SupportSet",
]
