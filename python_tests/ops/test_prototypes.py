import pytest
import torch
from torch.testing import assert_close

from leadnet_ext import ops, reference

from .cases import Call, assert_matches_reference


@pytest.mark.parametrize("module", [ops, reference])
def test_any_labels_in_any_order(device, module):
    support = torch.randn(2, 6, 5, device=device)
    labels = torch.tensor([[42, 7, 35, 7, 7, 42], [-3, 9, 9, 2**40, -3, -3]], device=device)
    mean, count = module.prototypes(support, labels)
    assert count.tolist() == [[3, 1, 2], [3, 2, 1]]
    for rows, y, means in zip(support, labels, mean, strict=True):
        assert_close(means, torch.stack([rows[y == label].mean(0) for label in y.unique()]))


@pytest.mark.parametrize("module", [ops, reference])
def test_masked_rows_may_hold_anything(device, module):
    support = torch.tensor([[1.0], [torch.nan], [3.0], [5.0]], device=device)
    labels = torch.tensor([2, -100, 2, 0], device=device, dtype=torch.int32)
    mean, count = module.prototypes(support, labels, mask=labels >= 0)
    assert (mean.tolist(), count.tolist()) == ([[5], [2]], [1, 2])
    mean, count = module.prototypes(support, labels, mask=labels >= 0, n_way=3)
    assert (mean.tolist(), count.tolist()) == ([[5], [0], [2]], [1, 0, 2])


def test_class_indices(device):
    labels = torch.tensor([[9, 4, 9, 1], [5, 6, 8, 6]], device=device)
    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1]], device=device).bool()
    indices, classes = ops.class_indices(labels, mask=mask)
    assert classes.tolist() == [[4, 9], [6, 8]]
    assert indices.tolist() == [[1, 0, 1, 0], [0, 0, 1, 0]]


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (3, 17, 4, 33), (5, 300, 70, 130), (1, 2000, 2, 9)], ids=str
)
def test_sizes(backend, shape):
    b, m, n, d = shape
    arguments = {
        "support": torch.randn(b, m, d) + 100,
        "labels": torch.randint(n, (b, m)),
        "n_way": n,
    }
    assert_matches_reference(Call("prototypes", arguments).to(backend), 1e-6)


@pytest.mark.parametrize("stray", [-1, 3, 2**40])
def test_a_label_out_of_range_never_passes(device, cuda_kernels, stray):
    support = torch.randn(2, 3, 4, device=device)
    labels = torch.tensor([[0, 1, 2], [0, 1, stray]], device=device)
    if cuda_kernels:
        mean, _ = ops.prototypes(support, labels, n_way=3)
        assert mean[0].isfinite().all() and mean[1].isnan().all()
    else:
        for module in (ops, reference):
            with pytest.raises(ValueError, match=r"labels must be in 0\.\.2 when n_way=3"):
                module.prototypes(support, labels, n_way=3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_half_precision_value_converts_as_in_torch(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend).view(dtype)[None]
    values, label = values.requires_grad_(), torch.zeros(1, dtype=torch.int64, device=backend)
    with torch.autocast(backend.type):
        mean, _ = ops.prototypes(values, label, n_way=1)
    assert_close(mean, values.float(), rtol=0, atol=0, equal_nan=True)
    wide = values.detach().float()
    for grad in (wide, wide * 1.0003, wide * 0.37, (wide + wide.roll(1)) / 2):
        (found,) = torch.autograd.grad(mean, values, grad, retain_graph=True)
        assert_close(found, grad.to(dtype), rtol=0, atol=0, equal_nan=True)
