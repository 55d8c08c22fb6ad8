import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from leadnet_ext import ops, reference

from .cases import Call, assert_matches_reference

SHAPES = [(1, 1, 1, 1), (3, 7, 9, 33), (1, 40, 3, 16), (2, 5, 70, 140), (1, 1, 1, 4)]
LARGE = pytest.param((2, 300, 130, 50), marks=pytest.mark.slow)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, LARGE], ids=str)
def test_odd_sizes(backend, shape, dtype, set_threads):
    set_threads(4)
    b, q, n, h = shape
    query, key = torch.randn(b, q, h), torch.randn(b, n, h)
    labels = {"query_labels": torch.randint(4, (b, q)), "support_labels": torch.randint(3, (b, n))}
    pool = Call("pair_pool", {"query": query, "support": key, "mask": torch.rand(n) < 0.9} | labels)
    gate = Call("pair_gate", {"query": query, "key": key, "weight": torch.randn(h) / h**0.5})
    for call in (pool, gate, gate.updated(bias=torch.tensor(0.3))):
        assert_matches_reference(call.to(backend, dtype))


@pytest.mark.parametrize("module", [ops, reference])
def test_the_split_equals_a_layer_on_concatenated_pairs(device, module):
    query, support = torch.randn(4, 6, device=device), torch.randn(7, 6, device=device)
    layer, out = torch.randn(5, 12, device=device), torch.randn(5, device=device)
    y_query, y_support = torch.arange(4, device=device), torch.arange(7, device=device) % 3
    pairs = torch.cat(torch.broadcast_tensors(query[:, None], support), -1)
    hidden, same = F.relu(F.linear(pairs, layer)), y_query[:, None] == y_support
    left, right = F.linear(query, layer[:, :6]), F.linear(support, layer[:, 6:])
    expected = (hidden * same[..., None]).sum(1), same.sum(1)
    assert_close(module.pair_pool(left, y_query, right, y_support), expected)
    assert_close(module.pair_gate(left, right, out, out[0]), torch.sigmoid(hidden @ out + out[0]))


def test_a_saturated_gate_keeps_its_small_values_and_slopes(backend):
    query = torch.tensor([[60.0], [20.0], [1e30]], device=backend, requires_grad=True)
    for sign in (1, -1):
        gate = ops.pair_gate(query, query.new_zeros(1, 1), query.new_full((1,), sign))
        x = sign * query.detach().double()
        assert_close(gate.double(), x.sigmoid(), rtol=1e-6, atol=0)
        slope = torch.autograd.grad(gate.sum(), query)[0].double()
        assert_close(slope, sign * x.sigmoid() * (-x).sigmoid(), rtol=1e-6, atol=0)
