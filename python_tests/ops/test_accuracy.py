"""In float32, an op is within twice its twin's error. The attribute ops have their own test."""

import pytest
import torch

from leadnet_ext import reference

from .cases import Call

M, N, C, D = 60, 6, 3, 200


def calls(offset):
    def rows(*shape):
        return torch.randn(shape) + offset

    labels = torch.arange(M) % N
    tables = {name: rows(M, D) for name in ("anchor", "positive", "negative")}
    pairs = {"query": rows(M, D), "query_labels": labels, "support_labels": labels}
    support = rows(M, C, D)
    means = support.view(-1, N, C, D).mean(0)
    left_out = {"similarity": reference.mapped_similarity(support, means), "support": support}
    left_out |= {"prototypes": means, "count": labels.bincount(), "labels": labels}
    weight = torch.randn(D) / (D**0.5 * (1 + offset))
    return {
        "prototypes": {"support": rows(M, D), "labels": labels},
        "leave_one_out": left_out | {"temperature": 0.1},
        "triplet_loss": {"embeddings": rows(M, D), "labels": labels, "kind": "all", "margin": 3.0},
        "triplet_pool": {"embeddings": torch.randn(M, 3), "labels": labels, **tables},
        "pair_pool": pairs | {"support": rows(M, D)},
        "pair_gate": {"query": rows(M, D), "key": rows(N, D), "weight": weight},
        "weighted_average": {"similarity": rows(M, M, C), "values": rows(M, 2), "temperature": 0.5},
    }


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("op", list(calls(0)))
def test_error_is_within_twice_the_twins(backend, op, offset):
    call = Call(op, calls(offset)[op]).to(backend)
    exact, plain = call.to(dtype=torch.float64).results(reference), call.results(reference)
    for name, value in call.results().items():
        if value.is_floating_point():
            one_rounding = 2**-24 * exact[name].norm()
            allowed = 2 * max((plain[name] - exact[name]).norm(), one_rounding)
            assert (value - exact[name]).norm() <= allowed, name
