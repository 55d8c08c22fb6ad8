"""The oneDNN route of the linear maps, forced on whatever the processor."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from leadnet_ext import ops
from leadnet_ext.reference import gemm

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "dense": lambda x: x,
    "turned": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda x: torch.cat([x, x])[len(x) :],
    "repeated": lambda x: x[:1].expand_as(x),
}


@pytest.fixture(autouse=True)
def _forced(monkeypatch):
    monkeypatch.setattr(gemm, "_ONEDNN", True)
    monkeypatch.setattr(gemm, "_FEWEST_FOR_ONEDNN", 1)
    torch.manual_seed(0)


def derivatives(f, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = f(*inputs)
    first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
    second = torch.autograd.grad(sum(g.square().mean() for g in first), inputs)
    of_a_sum = torch.autograd.grad(f(*inputs).sum(), inputs)  # a gradient with strides of 0
    return [x.double() for x in (out, *first, *second, *of_a_sum)]


@pytest.mark.parametrize("of_rows", LAYOUTS)
@pytest.mark.parametrize("of_weight", LAYOUTS)
def test_values_and_two_derivatives(of_rows, of_weight, monkeypatch):
    monkeypatch.setattr(gemm, "_SPAN", 8)
    for shape, width in [((3, 7, 19), 11), ((1, 5), 1), ((33, 1), 4), ((1, 18), 17)]:
        rows = LAYOUTS[of_rows](torch.randn(shape))
        weight = LAYOUTS[of_weight](torch.randn(shape[-1], width) / 4)
        torch.testing.assert_close(
            derivatives(gemm.product, rows, weight),
            derivatives(torch.matmul, rows.double(), weight.double()),
            rtol=1e-4,
            atol=1e-4,
        )


def test_linear():
    inputs = torch.randn(2, 6, 9), torch.randn(5, 9) / 3, torch.randn(5)
    torch.testing.assert_close(
        derivatives(gemm.linear, *inputs), derivatives(F.linear, *inputs), rtol=1e-4, atol=1e-4
    )


def test_it_is_taken_unless_onednn_is_switched_off(monkeypatch):
    def kernels():
        with torch.profiler.profile() as profile:
            ops.map_rows(torch.randn(40, 8), torch.randn(2, 8, 3))
        return {event.name for event in profile.events()}

    assert "mkldnn::_linear_pointwise" in kernels()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert "mkldnn::_linear_pointwise" not in kernels()


def test_the_result_may_be_changed_in_place():
    rows, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, 3)
    gemm.product(rows, weight).mul_(2).sum().backward()
    torch.testing.assert_close(rows.grad, 2 * weight.sum(1).expand(4, 8))


def test_transforms_and_tracers_see_a_plain_product():
    rows, weight = torch.randn(4, 8), torch.randn(8, 3)

    def f(x):
        return gemm.product(x, weight)

    expected = torch.func.jacrev(lambda x: x @ weight)(rows)
    torch.testing.assert_close(torch.func.jacrev(f)(rows), expected)
    torch.testing.assert_close(torch.func.jacfwd(f)(rows), expected)
    torch.testing.assert_close(
        torch.autograd.functional.jacobian(f, rows, vectorize=True), expected
    )
    assert "mkldnn" not in make_fx(f)(rows).code
    torch.testing.assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(rows), f(rows))
    with torch.autocast("cpu", torch.bfloat16):
        assert f(rows).dtype == torch.bfloat16


@pytest.mark.skipif(not gemm._onednn_is_faster(), reason="the route is not taken on this processor")
@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("width", [300, 512, 640, 2048, 4001])
def test_error_is_within_twice_that_of_a_plain_product(width, offset):
    rows, weight = torch.randn(200, width) + offset, torch.randn(width, 256) + offset / 30
    exact = rows.double() @ weight.double()
    assert (gemm.product(rows, weight) - exact).norm() <= 2 * (rows @ weight - exact).norm()
