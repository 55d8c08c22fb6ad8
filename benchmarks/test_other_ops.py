"""Prototypes, pair pooling, the τ gate and the weighted average, beside plain PyTorch."""

import pytest
import torch

from leadnet_ext import ops

from .timing import MODES, step

pytestmark = pytest.mark.full


def prototypes(leaf, device, b, m, n, d):
    rows, labels = leaf(b, m, d), torch.randperm(m, device=device) % n

    def plain():
        members = (labels == torch.arange(n, device=device)[:, None]).to(rows.dtype)
        return (members / members.sum(1, keepdim=True)) @ rows

    return [rows], lambda: ops.prototypes(rows, labels, n_way=n)[0], plain


def pair_pool(leaf, device, b, q, m, h):
    query, support = leaf(b, q, h), leaf(b, m, h)
    y_query, y_support = (torch.randint(16, (size,), device=device) for size in (q, m))

    def plain():
        i, j = (y_query[:, None] == y_support).nonzero(as_tuple=True)
        return torch.zeros_like(query).index_add(1, i, (query[:, i] + support[:, j]).relu())

    return [query, support], lambda: ops.pair_pool(query, y_query, support, y_support)[0], plain


def pair_gate(leaf, device, b, q, n, h):
    query, key, weight = inputs = [leaf(b, q, h), leaf(b, n, h), leaf(h)]

    def plain():
        return ((query[:, :, None] + key[:, None]).relu() * weight).sum(-1).sigmoid()

    return inputs, lambda: ops.pair_gate(*inputs), plain


def weighted_average(leaf, device, b, q, n, c):
    similarity, values, bias = inputs = [leaf(b, q, n, c), leaf(b, n, 1), leaf(b, 1, n, c)]

    def plain():
        return ((similarity / 0.5 + bias).mT.softmax(-1).flatten(1, 2) @ values).view(b, q, c, 1)

    return (
        inputs,
        lambda: ops.weighted_average(similarity, values, bias=bias, temperature=0.5),
        plain,
    )


CALLS = [
    (prototypes, "BMND", (1, 25, 5, 640)),
    (prototypes, "BMND", (64, 100, 20, 256)),
    (pair_pool, "BQMH", (1, 128, 128, 64)),
    (pair_gate, "BQNH", (8, 128, 16, 64)),
    (weighted_average, "BQNC", (1, 128, 128, 3)),
]


@pytest.mark.parametrize("form", ["fused", "tuned eager", "tuned compiled"])
@pytest.mark.parametrize(("make", "axes", "sizes"), CALLS)
@pytest.mark.parametrize("mode", MODES)
def test_op(timed, device, make, axes, sizes, mode, form):
    def leaf(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    inputs, fused, plain = make(leaf, device, *sizes)
    fn = {"fused": fused, "tuned eager": plain}.get(form) or torch.compile(plain, dynamic=False)
    shape = " ".join(f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
    timed(step(fn, mode, inputs), op=make.__name__, mode=mode, shape=shape, form=form)
    torch.testing.assert_close(plain(), fused(), atol=1e-4, rtol=1e-4)
