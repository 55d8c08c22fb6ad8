"""The ops on classes, pairs and values, beside plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from leadnet_ext import ops, reference

from .shapes import Cost, Shape, sweep
from .timing import MODES

pytestmark = pytest.mark.parametrize("mode", MODES)


@sweep("BNKD", lambda s: Cost(s.B * s.M * s.N * s.D, s.B * s.M * s.D), Shape(N=5, K=5, D=640))
def test_prototypes(compare, leaf, device, shape):
    s = shape
    labels = torch.randperm(s.M, device=device) % s.N

    def by_product(rows):
        members = (labels == torch.arange(s.N, device=device)[:, None]).to(rows.dtype)
        return (members / members.sum(1, keepdim=True)) @ rows

    def by_index(rows):
        count = labels.bincount(minlength=s.N)[:, None]
        return rows.new_zeros(s.B, s.N, s.D).index_add(1, labels, rows) / count

    def literal(rows):
        return torch.stack([rows[:, labels == n].mean(1) for n in range(s.N)], 1)

    compare(
        "prototypes",
        [leaf(s.B, s.M, s.D)],
        lambda rows: ops.prototypes(rows, labels, n_way=s.N)[0],
        [by_product, by_index],
        literal=literal if Cost(0, s.N * s.B * s.M * s.D / 10).within(2) else None,
    )


@sweep("BNKCE", lambda s: Cost(0, s.B * (s.M + s.N) * s.C * (2 * s.N + 3 * s.E)))
def test_leave_one_out(compare, leaf, device, shape):
    s, shots = shape, max(shape.K, 2)
    labels = torch.arange(s.M, device=device) % s.N
    count = torch.full((s.N,), shots, device=device)

    def call(module):
        return lambda *x: module.leave_one_out(*x, count, labels, temperature=0.1)

    def tuned(similarity, rows, means):
        own = F.cosine_similarity(rows, shots * means[:, labels] - rows, dim=-1)[:, :, None]
        is_own = (labels[:, None] == torch.arange(s.N, device=device))[..., None]
        return own[:, :, 0] / 0.1 - (own.where(is_own, similarity) / 0.1).logsumexp(-2)

    inputs = [leaf(s.B, s.M, s.N, s.C), leaf(s.B, s.M, s.C, s.E), leaf(s.B, s.N, s.C, s.E)]
    compare("leave_one_out", inputs, call(ops), [tuned], reference=call(reference))


@sweep(
    "BQNKE", lambda s: Cost(0, s.B * (s.Q * s.K + s.M) * s.E + s.Q * s.M), Shape(1, 128, 16, K=8)
)
def test_pair_pool(compare, leaf, device, shape):
    s = shape
    y_query, y_support = (torch.randint(s.N, (size,), device=device) for size in (s.Q, s.M))

    def tuned(query, support):
        i, j = (y_query[:, None] == y_support).nonzero(as_tuple=True)
        return torch.zeros_like(query).index_add(1, i, (query[:, i] + support[:, j]).relu())

    def literal(query, support):
        same = (y_query[:, None] == y_support)[..., None]
        return ((query[:, :, None] + support[:, None]).relu() * same).sum(2)

    compare(
        "pair_pool",
        [leaf(s.B, s.Q, s.E), leaf(s.B, s.M, s.E)],
        lambda query, support: ops.pair_pool(query, y_query, support, y_support)[0],
        [tuned],
        literal=literal if Cost(0, s.B * s.Q * s.M * s.E).within(2) else None,
    )


@sweep("BQNE", lambda s: Cost(0, s.B * s.Q * s.N * s.E), Shape(8, 128, 16))
def test_pair_gate(compare, leaf, shape):
    s = shape

    def hidden(query, key):
        return (query[:, :, None] + key[:, None]).relu()

    compare(
        "pair_gate",
        [leaf(s.B, s.Q, s.E), leaf(s.B, s.N, s.E), leaf(s.E, then=lambda x: x / s.E**0.5)],
        ops.pair_gate,
        [lambda query, key, weight: (hidden(query, key) * weight).sum(-1).sigmoid()],
        literal=lambda query, key, weight: (hidden(query, key) @ weight).sigmoid(),
    )


@sweep("BQNCK", lambda s: Cost(0, (2 * s.N + s.K) * s.B * s.Q * s.C), Shape(1, 128, 128, 3, K=1))
def test_weighted_average(compare, leaf, shape):
    """K is the number of values that a key has."""
    s = shape

    def tuned(similarity, values, bias):
        weights = (similarity / 0.5 + bias).mT.softmax(-1).flatten(1, 2)
        return (weights @ values).view(s.B, s.Q, s.C, s.K)

    def literal(similarity, values, bias):
        return torch.einsum("bqnc,bnv->bqcv", (similarity / 0.5 + bias).softmax(-2), values)

    compare(
        "weighted_average",
        [leaf(s.B, s.Q, s.N, s.C), leaf(s.B, s.N, s.K), leaf(s.B, 1, s.N, s.C)],
        lambda sim, values, bias: ops.weighted_average(sim, values, bias=bias, temperature=0.5),
        [tuned],
        literal=literal,
    )
