import random

import pytest
import torch
from torch.testing import assert_close

from leadnet_ext import ops, reference

from .cases import CASES, Call, assert_matches_reference


def random_average(rng, b, q, n, c, v):
    bias = torch.randn(rng.choice([[c], [rng.choice([1, size]) for size in (b, q, n, c)]]))
    arguments = {"similarity": torch.randn(b, q, n, c), "values": torch.randn(b, n, v)}
    arguments["bias"] = rng.choice([None, bias, bias.masked_fill(bias < -0.5, -torch.inf)])
    arguments["temperature"] = rng.choice([0.3, torch.tensor(0.3)])
    return Call("weighted_average", arguments)


@pytest.mark.parametrize("seed", range(16))
def test_odd_sizes(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = map(rng.choice, [[1, 3], [1, 8, 19], [1, 4, 45], [1, 3], [1, 2, 9]])
    dtype = torch.float64 if seed % 4 == 0 else torch.float32
    assert_matches_reference(random_average(rng, *sizes).to(backend, dtype))


@pytest.mark.parametrize("seed", range(24))
def test_attributes_that_fill_the_lanes(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = map(rng.choice, [[1, 2], [1, 5], [1, 7], [9, 16, 37], [1, 4, 12, 21]])
    dtype = [torch.float32, torch.float64, torch.bfloat16][seed % 3]
    assert_matches_reference(random_average(rng, *sizes).to(backend, dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [(1, 300, 70, 3, 1), (5, 40, 90, 2, 3), (1, 700, 21, 3, 2), (1, 20, 30, 70, 2)],
    ids=str,
)
def test_large_sizes_on_several_threads(backend, shape, set_threads):
    set_threads(4)
    call = random_average(random.Random(0), *shape).updated(bias=torch.randn(shape[3]))
    assert_matches_reference(call.updated(temperature=torch.tensor(0.5)).to(backend))


@pytest.mark.parametrize("module", [ops, reference])
def test_the_literal_equation(device, module):
    call = CASES["average"].to(device)
    similarity, values, bias, temperature = call.arguments.values()
    weights = (similarity / temperature + bias).softmax(-2)
    assert_close(call.outputs(module)[0], torch.einsum("bqnc,bnv->bqcv", weights, values))


def test_an_attribute_with_no_entries_predicts_zero(backend):
    bias = torch.tensor([0, -torch.inf, 0, 0])
    found = CASES["average"].updated(bias=bias).to(backend).results()
    assert not found["output 0"][:, :, 1].any() and not found["similarity"][..., 1].any()
    assert all(x.isfinite().all() for x in found.values())
