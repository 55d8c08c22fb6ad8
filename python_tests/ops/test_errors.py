"""A bad argument gets an error that names it, from the op and from its twin."""

import pytest
import torch

from leadnet_ext import ops, reference

from .cases import CASES

Z = torch.zeros

BAD = [
    ("diagonal", "query", Z(9), ValueError),
    ("diagonal", "key", Z(2, 3, 8), ValueError),
    ("diagonal", "key", Z(3, 9), ValueError),
    ("diagonal", "weight", Z(4, 9, 9), ValueError),
    ("diagonal", "scale", Z(9), ValueError),
    ("diagonal", "shift", Z(3, 9), ValueError),
    ("diagonal", "kappa_query", Z(2, 3, 4), ValueError),
    ("diagonal", "kappa_key", Z(3, 4), ValueError),
    ("diagonal", "bias", Z(3, 4), ValueError),
    ("diagonal", "bias", Z(()), ValueError),
    ("diagonal", "log_context", Z(2, 4), ValueError),
    ("diagonal", "log_context", Z(2, 2, 3, 4), ValueError),
    ("diagonal", "tau", Z(2, 3, 5), ValueError),
    ("diagonal", "temperature", Z(2), ValueError),
    ("diagonal", "temperature", 0.0, ValueError),
    ("diagonal", "temperature", float("nan"), ValueError),
    ("diagonal", "temperature", "hot", TypeError),
    ("diagonal", "dropout_p", 1.0, ValueError),
    ("diagonal", "dropout_p", -0.1, ValueError),
    ("diagonal", "metric", "Cosine", ValueError),
    ("diagonal", "fusion", "mean", ValueError),
    ("linear", "weight", Z(4, 6, 9), ValueError),
    ("linear", "shift", Z(4, 9), ValueError),
    ("mapped", "key", Z(2, 3, 5, 6), ValueError),
    ("prototypes", "support", Z(9), ValueError),
    ("prototypes", "n_way", 0, ValueError),
    ("prototypes", "n_way", 2.5, TypeError),
    ("prototypes", "mask", Z(2, 9).bool(), ValueError),
    ("left out", "support", Z(2, 10, 24), ValueError),
    ("left out", "prototypes", Z(2, 3, 4, 5), ValueError),
    ("left out", "count", Z(2, 4).long(), ValueError),
    ("left out", "labels", Z(9).long(), ValueError),
    ("left out", "metric", "dot", ValueError),
    ("loss", "embeddings", Z(1, 10, 9), ValueError),
    ("loss", "labels", Z(10, 1).long(), ValueError),
    ("loss", "kind", "soft", ValueError),
    ("loss", "distance", "euclidean", ValueError),
    ("loss", "margin", float("nan"), ValueError),
    ("loss", "margin", None, TypeError),
    ("mine", "ref_embeddings", Z(7, 8), ValueError),
    ("mine", "ref_labels", None, ValueError),
    ("mine", "ref_labels", Z(6).long(), ValueError),
    ("mine distances", "distances", Z(10, 7), ValueError),
    ("pool", "anchor", Z(2, 9, 6), ValueError),
    ("pool", "negative", Z(2, 10, 7), ValueError),
    ("pool", "labels", Z(3, 10).long(), ValueError),
    ("pool", "one_vs_rest", True, TypeError),
    ("pair pool", "support", Z(2, 10, 8), ValueError),
    ("pair pool", "query_labels", Z(10).long(), ValueError),
    ("pair pool", "mask", Z(2, 5).bool(), ValueError),
    ("gate", "weight", Z(1, 9), ValueError),
    ("gate", "bias", Z(1), ValueError),
    ("average", "values", Z(2, 3), ValueError),
    ("average", "bias", Z(3, 4), ValueError),
]


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize(("case", "name", "value", "error"), BAD)
def test_bad_argument(module, case, name, value, error):
    with pytest.raises(error, match=name):
        CASES[case].updated(**{name: value}).outputs(module)


@pytest.mark.parametrize("module", [ops, reference])
def test_every_tensor_is_checked_for_type_dtype_and_device(call, module):
    tensors = [(name, x) for name, x in call.arguments.items() if torch.is_tensor(x)]
    for name, x in tensors:
        for wrong in ([x.tolist()], x.long() if x.is_floating_point() else x.float()):
            with pytest.raises(TypeError, match=name):
                call.updated(**{name: wrong}).outputs(module)
    for name, x in tensors[1:]:
        with pytest.raises(ValueError, match=f"{name} must be on"):
            call.updated(**{name: x.to("meta")}).outputs(module)


def test_unequal_class_counts():
    with pytest.raises(ValueError, match="labels must name the same number of classes"):
        ops.prototypes(Z(2, 3, 4), torch.tensor([[0, 1, 2], [0, 1, 1]]))


def test_the_private_ops_guard_memory_themselves(device):
    rows, labels = Z(4, 3, device=device), Z(4, device=device).long()
    private = torch.ops.leadnet
    for bad_call in [
        lambda: private.prototypes(rows, labels[:3], None, 2),
        lambda: private.prototypes(rows, labels.int(), None, 2),
        lambda: private.unit_distances(rows, rows[:, :2], 0),
        lambda: private.triplet_loss(rows, labels, 0.2, 9, 0),
        lambda: private.triplet_pool(rows, rows[:2], rows, rows, labels, None, 0.2, 0),
        lambda: private.mine_triplets(rows, labels, None, 0.2, 0, 100),
        lambda: private.prototypes_backward(rows[:2], 1, labels[:1], rows, labels, None, 2),
    ]:
        with pytest.raises(ValueError):
            bad_call()
