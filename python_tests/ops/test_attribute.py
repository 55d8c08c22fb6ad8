import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks import baselines
from leadnet_ext import ops, reference

from .cases import CASES, Call, assert_matches_reference

METRICS = ["cosine", "projection", "sqeuclidean"]
FUSIONS = ["per_attribute", "paper", "sum"]
MAPS = ("weight", "scale", "shift")


def random_call(rng, batch, q, n, c, d):
    """Any kind of map, any subset of the operands, any broadcast, and some entries removed."""
    kind, e = rng.choice(["none", "scale", "shift", "diagonal", "linear"]), rng.choice([3, 16, 20])
    c = 1 if kind == "none" else c
    arguments = {"query": torch.randn(*batch, q, d), "key": torch.randn(*batch, n, d)}
    if kind in ("scale", "diagonal"):
        arguments["scale"] = 1 + torch.randn(c, d) / 3
    if kind in ("shift", "diagonal"):
        arguments["shift"] = torch.randn(c, d) / 3
    if kind == "linear":
        arguments |= {"weight": torch.randn(c, d, e) / d**0.5, "shift": torch.randn(c, e)}
    arguments["metric"] = rng.choice(METRICS)
    if rng.random() < 0.2:
        return Call("attribute_similarity", arguments)

    def broadcast():
        return torch.randn(rng.choice([[c], [rng.choice([1, s]) for s in (*batch, q, n, c)]]))

    bias = broadcast()
    optional = {
        "kappa_query": torch.rand(*batch, q, c),
        "kappa_key": torch.rand(*batch, n, c),
        "bias": bias.masked_fill(bias < -1, -torch.inf),
        "tau": torch.rand(*batch, q, n).round(decimals=1),
        "log_context": broadcast(),
        "dropout_p": 0.3,
    }
    warmth = d if arguments["metric"] == "sqeuclidean" else 0.7
    arguments |= {name: x for name, x in optional.items() if rng.random() < 0.5}
    arguments |= {"temperature": rng.choice([warmth, torch.tensor(float(warmth))])}
    return Call("attribute_logits", arguments | {"fusion": rng.choice(FUSIONS)})


@pytest.mark.parametrize("seed", range(40))
def test_odd_sizes(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [[(), (1,), (3,)], [1, 2, 7, 16, 37], [1, 2, 4, 5, 6, 13], [1, 3, 9], [5, 16, 33, 70]]
    call = random_call(rng, *map(rng.choice, sizes))
    assert_matches_reference(call.to(backend, torch.float64 if seed % 4 == 0 else torch.float32))


@pytest.mark.parametrize("seed", range(24))
def test_more_keys_than_queries(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = [[(), (2,)], [1, 3, 6, 19], [9, 16, 31, 67], [1, 2, 5], [3, 16, 21, 70]]
    dtype = [torch.float32, torch.float32, torch.float64, torch.bfloat16][seed % 4]
    call = random_call(rng, *map(rng.choice, sizes))
    if dtype == torch.bfloat16 and "weight" in call.arguments:
        dtype = torch.float32  # a mapped row would be rounded
    assert_matches_reference(call.to(backend, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        ((), 75, 5, 24, 200),  # split by attribute
        ((2,), 9, 6, 70, 130),  # by episode and attribute
        ((), 700, 7, 2, 48),  # by query, in several chunks
        ((7,), 140, 3, 3, 40),  # by episode
        ((), 3, 300, 5, 90),  # by key
        ((), 2, 20, 90, 150),  # keys in the lanes, by attribute
        ((), 215, 230, 2, 37),  # several chunks of both
        ((), 215, 130, 2, 37),  # many held keys
        ((), 40, 3, 2, 2100),  # wide rows
    ],
    ids=str,
)
@pytest.mark.parametrize("threads", [1, 4])
def test_large_sizes_on_several_threads(backend, shape, threads, set_threads):
    set_threads(threads)
    rng = random.Random(str((shape, threads)))
    # There a broadcast operand's gradient sums 50,000 float32 terms or more, which cancel to 0.
    tolerance = 2e-4 if shape[1] * shape[2] > 25_000 else None
    for _ in range(3):
        call = random_call(rng, *shape).to(backend)
        assert_matches_reference(call, tolerance)
        assert_close(call.results(), call.results(), rtol=0, atol=0)
        assert_close(call.outputs(), call.leaves().outputs())


@pytest.mark.parametrize("case", ["diagonal", "linear"])
@pytest.mark.parametrize(("metric", "fusion"), list(itertools.product(METRICS, FUSIONS)))
def test_the_literal_equations(backend, case, metric, fusion):
    call = CASES[case].updated(metric=metric, fusion=fusion).to(backend)
    assert_close(call.results(), call.results(Literal))
    assert_close(call.results(reference), call.results(Literal))


class Literal:
    @staticmethod
    def attribute_logits(query, key, metric="cosine", **rest):
        maps = {name: rest.pop(name) for name in MAPS if name in rest}
        return baselines.fuse(
            baselines.literal_similarity(query, key, metric=metric, **maps), **rest
        )


def test_no_map_is_a_protonet(device):
    query, key = torch.randn(6, 8, device=device), torch.randn(3, 8, device=device)
    expected = F.log_softmax(-torch.cdist(query, key).square() / 4, -1)
    assert_close(ops.attribute_logits(query, key, metric="sqeuclidean", temperature=4), expected)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_padding_equals_leaving_out(backend, fusion):
    call = CASES["diagonal"].updated(fusion=fusion).to(backend)
    bias = call.arguments["bias"].clone()
    bias[:, :, 2], bias[..., 3] = -torch.inf, -torch.inf
    found = call.updated(bias=bias).results()
    kept = {3: slice(2), 4: slice(3)}  # the sizes of N and C
    small = call.map(lambda x: x[tuple(kept.get(size, slice(None)) for size in x.shape)])
    assert_close(found["output 0"][..., :2], small.outputs()[0])
    assert found["output 0"][..., 2].isneginf().all()
    assert all(found[name].isfinite().all() for name in call.inputs)
    for zero in (
        found["key"][:, 2],
        found["tau"][..., 2],
        found["scale"][3],
        found["bias"][..., 3],
    ):
        assert not zero.any()


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_fully_masked_query(backend, fusion):
    call = CASES["diagonal"].updated(fusion=fusion).to(backend, torch.float32)
    bias = torch.zeros(2, 5, 1, 1, device=backend)
    bias[0, 1] = -torch.inf
    call = call.updated(bias=bias)
    found = call.results()
    assert found["output 0"][0, 1].isneginf().all()
    assert not found["query"][0, 1].any()
    assert_matches_reference(call)


@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_context_of_zero(backend, fusion):
    log_context = torch.zeros(1, 1, 3, 4)
    log_context[..., 0], log_context[..., 1, :] = -torch.inf, -torch.inf
    call = CASES["diagonal"].updated(fusion=fusion, log_context=log_context).to(backend)
    assert_matches_reference(call)


@pytest.mark.parametrize("n", [5, 70])
def test_logits_far_below_the_underflow_of_a_probability(backend, n):
    arguments = {"query": torch.randn(9, 8), "key": torch.randn(n, 8), "scale": torch.rand(3, 8)}
    call = Call("attribute_logits", arguments | {"metric": "sqeuclidean", "temperature": 0.01})
    assert call.outputs(reference)[0].min() < -200
    assert_matches_reference(call.to(backend), tolerance=2e-4)


@pytest.mark.slow
def test_repeated_queries_get_their_own_dropout(backend, set_threads):
    set_threads(2)
    rows = {"query": torch.randn(1, 200).expand(192, 200), "key": torch.randn(300, 200)}
    call = Call("attribute_logits", rows | {"dropout_p": 0.3, "temperature": 0.1})
    assert_matches_reference(call.to(backend))


def test_tau_over_its_whole_range(backend):
    tau = torch.tensor([[0, 1e-42, 1e-30, 1e-8, 0.3, 0.70711, 0.999, 1]], device=backend)
    rows = torch.ones(8, 1, device=backend)
    expected = (tau.double() / tau.double().sum()).log().float()
    assert_close(ops.attribute_logits(rows[:1], rows, tau=tau), expected, rtol=5e-7, atol=2e-7)


def test_exp_over_its_whole_range(backend):
    x, one = torch.linspace(-80, 88, 2001, device=backend), torch.ones(1, 1, device=backend)
    found = ops.attribute_logits(
        one.expand(2001, 1), one, log_context=x.view(-1, 1, 1), fusion="sum"
    )
    assert_close(found.flatten().double(), x.double().exp(), rtol=3e-7, atol=0)


def test_dropout_drops_independently_at_its_rate(device):
    width, ones = 256, torch.ones(2, 32, 256, device=device, requires_grad=True)
    options = {"metric": "sqeuclidean", "fusion": "sum", "dropout_p": 0.3}

    def mask():
        out = ops.attribute_logits(ones, torch.zeros(2, 1, width, device=device), **options)
        return (torch.autograd.grad(out.sum(), ones)[0] * -0.5 * 0.7**2).flatten(0, 1)

    first, second = mask(), mask()
    assert_close(first, first.round())
    assert first.mean().item() == pytest.approx(0.7, abs=0.015)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(32, 0)):
        assert (first * other).mean().item() == pytest.approx(0.49, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("q", "n"), [(40, 7), pytest.param(30, 80, marks=pytest.mark.slow)])
def test_error_is_within_twice_plain_pytorchs(backend, q, n, metric, offset, dtype):
    c, d = 6, 320
    scale = 1 + torch.randn(c, d) / 10
    arguments = {
        "query": torch.randn(q, d) + offset,
        "key": torch.randn(n, d) + offset,
        "scale": scale,
        "shift": torch.randn(c, d) - offset * scale,
        "kappa_query": torch.rand(q, c),
        "temperature": {"cosine": 0.1, "projection": 1.0, "sqeuclidean": 50.0}[metric],
        "metric": metric,
    }
    call = Call("attribute_logits", arguments).to(backend, dtype)
    exact, plain = call.to(dtype=torch.float64).results(reference), call.results(Literal)
    for name, value in call.results().items():
        assert (value - exact[name]).norm() <= 2 * (plain[name] - exact[name]).norm(), name


def test_diagonal_maps_save_no_mapped_rows(device):
    q, c, d = 30, 16, 64
    inputs = [torch.randn(s, d, device=device, requires_grad=True) for s in (q, 3, c)]
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()), lambda _: None
    ):
        ops.attribute_logits(*inputs[:2], scale=inputs[2], dropout_p=0.5)
    assert 0 < sum(sizes) < c * q * d / 4


def test_mapped_rows_equal_linear_maps(device):
    call = CASES["linear"].to(device)
    rest = dict(call.arguments)
    weight = rest.pop("weight")
    query, key = (ops.map_rows(rest.pop(name), weight) for name in ("query", "key"))
    assert_close(query, torch.einsum("bqd,cde->bqce", call.arguments["query"], weight))
    assert_close(ops.mapped_logits(query, key, **rest), call.outputs()[0])


@pytest.mark.slow
def test_offsets_past_32_bits(device):
    """Rows 2^31 elements apart; the memory between them is never touched."""
    query = torch.empty(2**31 + 16, dtype=torch.bfloat16, device=device).as_strided(
        (2, 16), (2**31, 1)
    )
    query.copy_(torch.randn(2, 16))
    key = torch.randn(3, 16, device=device)
    assert_close(ops.attribute_logits(query, key), ops.attribute_logits(query.contiguous(), key))
