"""The attribute ops. With maps, the logits have cosine, κ, a context and the default fusion."""

import pytest

from leadnet_ext import ops

from . import baselines
from .shapes import Cost, Shape, sweep
from .timing import MODES

pytestmark = pytest.mark.parametrize("mode", MODES)
TEMPERATURE = 0.1


def entries(s):
    return s.B * s.Q * s.N * s.C


def plain_cost(s):
    return Cost(s.B * s.Q * s.N * s.D, s.B * (s.Q * s.N + (s.Q + s.N) * s.D))


def diagonal_cost(s):
    mapped = s.B * (min(s.Q, s.N) * s.C + s.Q + s.N) * s.D
    return Cost(s.B * (s.Q + 2) * (s.N + 2) * s.C * s.D, 2 * entries(s) + mapped)


def mapped_cost(s):
    return Cost(entries(s) * s.E, 2 * entries(s) + s.B * (s.Q + s.N) * s.C * s.E)


def linear_cost(s):
    rows, (products, elements) = s.B * (s.Q + s.N), mapped_cost(s)
    return Cost(products + rows * s.C * s.D * s.E, elements + (rows + s.C * s.E) * s.D)


def if_it_fits(form, elements):
    return form if Cost(0, elements).within(2) else None


def rows(leaf, s):
    return [leaf(s.B, s.Q, s.D), leaf(s.B, s.N, s.D)]


def diagonal_maps(leaf, s):
    return [leaf(s.C, s.D, then=lambda x: 1 + x / 10), leaf(s.C, s.D, then=lambda x: x / 10)]


def scores(leaf, s):
    kappas = [leaf(s.B, size, s.C, then=lambda x: x.softmax(-1)) for size in (s.Q, s.N)]
    return [*kappas, leaf(s.B, 1, 1, s.C, then=lambda x: x.log_softmax(-1))]


def keywords(values):
    names = "kappa_query", "kappa_key", "log_context"
    return {**dict(zip(names, values, strict=True)), "temperature": TEMPERATURE}


@sweep(
    "BQNCD",
    diagonal_cost,
    Shape(1, 75, 5, 64, 640),
    Shape(256, 75, 5, 4, 128),
    Shape(1, 25, 5, 8, 64),
    Shape(1, 300, 20, 32, 512),
    Shape(16, 75, 5, 16, 300),
)
def test_diagonal_maps(compare, leaf, shape):
    def fused(query, key, scale, shift, *rest):
        return ops.attribute_logits(query, key, scale=scale, shift=shift, **keywords(rest))

    def plain(similarity):
        return lambda query, key, scale, shift, *rest: baselines.fuse(
            similarity(query, key, scale=scale, shift=shift), **keywords(rest)
        )

    s = shape
    compare(
        "attribute_logits, diagonal maps",
        [*rows(leaf, s), *diagonal_maps(leaf, s), *scores(leaf, s)],
        fused,
        [plain(baselines.tuned_similarity)],
        literal=if_it_fits(plain(baselines.literal_similarity), s.B * (s.Q + s.N) * s.C * s.D),
    )


@sweep("BQNCD", diagonal_cost)
def test_similarity(compare, leaf, shape):
    def call(similarity):
        return lambda query, key, scale, shift: similarity(query, key, scale=scale, shift=shift)

    s = shape
    compare(
        "attribute_similarity, diagonal maps",
        [*rows(leaf, s), *diagonal_maps(leaf, s)],
        call(ops.attribute_similarity),
        [call(baselines.tuned_similarity)],
        literal=if_it_fits(call(baselines.literal_similarity), s.B * (s.Q + s.N) * s.C * s.D),
    )


def compare_linear(compare, leaf, s, op):
    def fused(query, key, weight, *rest):
        return ops.attribute_logits(query, key, weight=weight, **keywords(rest))

    def plain(similarity):
        return lambda query, key, weight, *rest: baselines.fuse(
            similarity(query, key, weight=weight), **keywords(rest)
        )

    def by_attribute(query, key, weight, *rest):
        flat = weight.transpose(0, 1).flatten(1)
        mapped = (baselines.gemm(x, flat).unflatten(-1, (s.C, s.E)) for x in (query, key))
        return baselines.tuned_mapped_logits(*mapped, *rest, TEMPERATURE)

    expanded = s.B * s.C * s.D * (s.Q + s.N + 2 * s.E)  # matmul copies what it broadcasts
    compare(
        op,
        [*rows(leaf, s), leaf(s.C, s.D, s.E, then=lambda x: x / s.D**0.5), *scores(leaf, s)],
        fused,
        [plain(baselines.tuned_similarity), by_attribute],
        literal=if_it_fits(plain(baselines.literal_similarity), expanded),
    )


@sweep(
    "BQNCDE",
    linear_cost,
    Shape(1, 75, 5, 4, 64, 16),
    Shape(256, 75, 5, 4, 32, 16),
    Shape(1, 600, 100, 8, 32, 16),
)
def test_linear_maps(compare, leaf, shape):
    compare_linear(compare, leaf, shape, "attribute_logits, linear maps")


@pytest.mark.full
@sweep(
    "BQNCDE",
    None,
    Shape(1, 75, 5, 4, 512, 64),
    Shape(8, 75, 5, 8, 640, 128),
    Shape(1, 75, 5, 64, 640, 64),
)
def test_linear_maps_large_gemm(compare, leaf, shape):
    compare_linear(compare, leaf, shape, "attribute_logits, linear maps, large GEMM")


@sweep("BQNCE", mapped_cost)
def test_mapped_logits(compare, leaf, shape):
    s = shape
    compare(
        "mapped_logits",
        [leaf(s.B, s.Q, s.C, s.E), leaf(s.B, s.N, s.C, s.E), *scores(leaf, s)],
        lambda query, key, *rest: ops.mapped_logits(query, key, **keywords(rest)),
        [lambda *inputs: baselines.tuned_mapped_logits(*inputs, TEMPERATURE)],
    )


@sweep("BQND", plain_cost)
def test_no_map_cosine(compare, leaf, shape):
    def literal(query, key):
        return (baselines.literal_similarity(query, key)[..., 0] / TEMPERATURE).log_softmax(-1)

    compare(
        "attribute_logits, no map, cosine",
        rows(leaf, shape),
        lambda query, key: ops.attribute_logits(query, key, temperature=TEMPERATURE),
        [lambda query, key: baselines.tuned_cosine(query, key, TEMPERATURE).log_softmax(-1)],
        literal=literal,
    )


@sweep("BQND", plain_cost)
def test_no_map_sqeuclidean(compare, leaf, shape):
    def literal(query, key):
        return baselines.literal_similarity(query, key, metric="sqeuclidean")[..., 0]

    def by_gemm(query, key):
        squares = query.square().sum(-1, keepdim=True) + key.square().sum(-1).unsqueeze(-2)
        return 2 * baselines.gemm(query, key.mT) - squares

    compare(
        "attribute_logits, no map, sqeuclidean",
        rows(leaf, shape),
        lambda query, key: ops.attribute_logits(query, key, metric="sqeuclidean", fusion="sum"),
        [baselines.tuned_sqeuclidean, by_gemm],
        literal=if_it_fits(literal, plain_cost(shape).products),
    )
