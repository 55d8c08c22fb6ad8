"""`attribute_logits` with cosine, κ, a context and the default fusion."""

import pytest
import torch

from leadnet_ext import ops

from . import baselines
from .timing import MODES, step

FORMS = ("fused", "literal", "tuned eager", "tuned compiled")


def full(*shape):
    return pytest.param(shape, marks=pytest.mark.full)


def label(shape):
    return " ".join(f"{axis}={size}" for axis, size in zip("BQNCDE", shape, strict=False))


# B, Q, N, C, D and, for linear maps, E
DIAGONAL = [
    (1, 75, 5, 64, 640),
    full(1, 25, 5, 8, 64),
    full(1, 300, 20, 32, 512),
    full(16, 75, 5, 16, 300),
    (256, 75, 5, 4, 128),
]
SMALL_GEMM = [(1, 75, 5, 4, 64, 16), full(1, 600, 100, 8, 32, 16), (256, 75, 5, 4, 32, 16)]
LARGE_GEMM = [(1, 75, 5, 4, 512, 64), full(8, 75, 5, 8, 640, 128), full(1, 75, 5, 64, 640, 64)]


def time_logits(timed, device, op, shape, mode, form):
    b, q, n, c, d, *e = shape

    def leaf(tensor):
        return tensor.to(device).requires_grad_()

    query, key = leaf(torch.randn(b, q, d)), leaf(torch.randn(b, n, d))
    if e:
        maps = {"weight": leaf(torch.randn(c, d, *e) / d**0.5)}
    else:
        maps = {"scale": leaf(1 + torch.randn(c, d) / 10), "shift": leaf(torch.randn(c, d) / 10)}
    scores = {
        "kappa_query": leaf(torch.randn(b, q, c).softmax(-1)),
        "kappa_key": leaf(torch.randn(b, n, c).softmax(-1)),
        "log_context": leaf(torch.randn(b, 1, 1, c).log_softmax(-1)),
    }
    similarity = baselines.literal_similarity if form == "literal" else baselines.tuned_similarity

    def plain():
        return baselines.fuse(similarity(query, key, **maps), **scores, temperature=0.1)

    def fused():
        return ops.attribute_logits(query, key, **maps, **scores, temperature=0.1)

    fn = fused if form == "fused" else plain
    if form == "tuned compiled":
        fn = torch.compile(plain, fullgraph=True, dynamic=False)
    inputs = [query, key, *maps.values(), *scores.values()]
    timed(step(fn, mode, inputs), op=op, mode=mode, shape=label(shape), form=form)
    with torch.set_grad_enabled(mode != "forward"):
        torch.testing.assert_close(fn(), fused(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", DIAGONAL, ids=label)
@pytest.mark.parametrize("mode", MODES)
def test_diagonal_maps(timed, device, shape, mode, form):
    time_logits(timed, device, "attribute_logits, diagonal maps", shape, mode, form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SMALL_GEMM, ids=label)
@pytest.mark.parametrize("mode", MODES)
def test_linear_maps_small_gemm(timed, device, shape, mode, form):
    time_logits(timed, device, "attribute_logits, linear maps, small GEMM", shape, mode, form)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", LARGE_GEMM, ids=label)
@pytest.mark.parametrize("mode", MODES)
def test_linear_maps_large_gemm(timed, device, shape, mode, form):
    time_logits(timed, device, "attribute_logits, linear maps, large GEMM", shape, mode, form)
