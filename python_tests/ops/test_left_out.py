import random

import pytest
import torch
from torch.testing import assert_close

from leadnet_ext import ops, reference

from .cases import CASES, Call, assert_matches_reference

METRICS = ["cosine", "projection", "sqeuclidean"]


def episode(b, m, n, c, e, metric):
    """Uneven classes, of which some may have one row or none."""
    support, labels, mask = torch.randn(b, m, c, e), torch.randint(n, (b, m)), torch.rand(m) < 0.9
    means, count = reference.prototypes(support.flatten(-2), labels, n_way=n, mask=mask)
    means = means.view(b, n, c, e)
    similarity = reference.mapped_similarity(support, means, metric=metric)
    rows = {"similarity": similarity, "support": support, "prototypes": means}
    rule = {"count": count, "labels": labels, "mask": mask, "metric": metric}
    temperature = torch.tensor(e / 2 if metric == "sqeuclidean" else 0.3)
    return Call("leave_one_out", rows | rule | {"temperature": temperature})


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize("metric", METRICS)
def test_it_equals_a_head_on_the_support_without_the_row(device, module, metric):
    call = episode(1, 12, 9, 3, 5, metric).to(device, torch.float64)
    _, (support,), _, (count,), (labels,), mask, _, temperature = call.arguments.values()
    assert {0, 1, 2} <= set(count.clamp_max(2).tolist())
    expected = torch.zeros(12, 3).to(support)
    for i in (mask & (count[labels] > 1)).nonzero()[:, 0]:
        rest = mask.index_fill(0, i, False)
        keys = reference.prototypes(support.flatten(1), labels, n_way=9, mask=rest)[0]
        z = reference.mapped_similarity(support[i, None], keys.view(9, 3, 5), metric=metric)[0]
        z = (z / temperature).masked_fill((count == 0)[:, None], -torch.inf)
        expected[i] = z.log_softmax(0)[labels[i]]
    assert_close(call.outputs(module)[0][0], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(9))
def test_odd_sizes(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sizes = map(rng.choice, [[1, 3], [2, 9, 37], [1, 4, 35], [1, 3], [2, 16, 43]])
    dtype = torch.float64 if seed % 4 == 0 else torch.float32
    assert_matches_reference(episode(*sizes, METRICS[seed % 3]).to(backend, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 300, 20, 4, 30), (9, 40, 5, 6, 64)], ids=str)
def test_large_sizes_on_several_threads(backend, shape, set_threads):
    set_threads(4)
    assert_matches_reference(episode(*shape, "cosine").to(backend))


def test_padding_may_hold_anything(backend):
    call = CASES["left out"].to(backend)
    padding = ~call.arguments["mask"][..., None, None]
    spoilt = {
        k: call.arguments[k].masked_fill(padding, torch.nan) for k in ("similarity", "support")
    }
    assert_close(call.updated(**spoilt).results(), call.results())
    assert_close(call.updated(**spoilt).results(reference), call.results())


def test_a_label_outside_the_classes(device, cuda_kernels):
    call = CASES["left out"].to(device)
    call = call.updated(labels=call.arguments["labels"] + 1)
    if cuda_kernels:
        assert call.outputs()[0].isnan().any()
    else:
        with pytest.raises(ValueError, match=r"labels must be in 0\.\.2"):
            call.outputs()
