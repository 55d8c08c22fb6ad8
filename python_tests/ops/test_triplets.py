import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks import baselines
from leadnet_ext import ops, reference
from leadnet_ext.reference import triplet_call

from .cases import Call, assert_matches_reference

KINDS = ["semihard", "all", "hard", "easy"]
DISTANCES = ["unit_euclidean", "cosine"]


def peer(module):
    return pytest.importorskip(f"pytorch_metric_learning.{module}")


def peer_distance(name):
    return (
        peer("distances").CosineSimilarity() if name == "cosine" else peer("distances").LpDistance()
    )


def batch(m, d, classes, device, dtype=torch.float64):
    return torch.randn(m, d).to(device, dtype), torch.randint(classes, (m,)).to(device) * 7


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", KINDS)
def test_mining_equals_pytorch_metric_learning(backend, kind, distance):
    (rows, labels), (refs, ref_labels) = batch(37, 9, 4, backend), batch(50, 9, 5, backend)
    miner = peer("miners").TripletMarginMiner(0.3, kind, distance=peer_distance(distance))
    for others in [
        (None, None),
        (refs, ref_labels),
        (rows + 0.1, labels),
        (rows + 0.1, labels.clone()),
    ]:
        expected = miner(rows, labels, *others)
        assert len(expected[0]) > 0
        options = {"ref_embeddings": others[0], "ref_labels": others[1], "distance": distance}
        for module in (ops, reference):
            assert_close(
                module.mine_triplets(rows, labels, margin=0.3, kind=kind, **options), expected
            )


@pytest.mark.parametrize("margin", [0.25, 0.0, -0.25])
@pytest.mark.parametrize("kind", KINDS)
def test_mining_from_a_matrix_with_gaps_on_the_bounds(backend, kind, margin):
    distances = torch.randint(6, (43, 43), device=backend) / 8
    rows, labels = batch(43, 2, 3, backend)

    class Given(peer("distances").LpDistance):
        def compute_mat(self, *_):
            return distances

    expected = peer("miners").TripletMarginMiner(margin, kind, distance=Given())(rows, labels)
    for module in (ops, reference):
        found = module.mine_triplets_from_distances(distances, labels, margin=margin, kind=kind)
        assert_close(found, expected)


@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("kind", KINDS)
def test_loss_equals_pytorch_metric_learning(backend, kind, distance):
    rows, labels = batch(41, 11, 5, backend)
    measure = peer_distance(distance)
    triplets = peer("miners").TripletMarginMiner(0.3, kind, distance=measure)(rows, labels)
    loss = peer("losses").TripletMarginLoss(0.3, distance=measure)
    expected = torch.autograd.functional.vjp(lambda x: loss(x, labels, triplets), rows)
    for module in (ops, reference):
        options = {"labels": labels, "margin": 0.3, "kind": kind, "distance": distance}
        found = torch.autograd.functional.vjp(lambda x: module.triplet_loss(x, **options), rows)  # noqa: B023
        assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["semihard", "all"])
def test_large_classes_on_several_threads(backend, kind, set_threads):
    set_threads(3)
    rows, labels = torch.randn(230, 19, dtype=torch.float64), (torch.randperm(230) < 205).long()
    for op in ("triplet_loss", "mine_triplets"):
        assert_matches_reference(
            Call(op, {"embeddings": rows, "labels": labels, "kind": kind}).to(backend)
        )


@pytest.mark.slow
def test_a_class_of_hundreds_in_float32(backend):
    rows, labels = torch.randn(420, 8), (torch.randperm(420) < 400).long()
    call = Call("triplet_loss", {"embeddings": rows, "labels": labels, "kind": "all"}).to(backend)
    assert_matches_reference(call, 1e-5)


@pytest.mark.parametrize("distance", DISTANCES)
def test_duplicates_tie_exactly_wherever_they_stand(backend, distance):
    distinct, copy_of = torch.randn(9, 37), torch.randint(9, (71,))
    rows, labels = distinct[copy_of].to(backend), torch.randint(3, (71,), device=backend)
    a, p, n = (x.cpu() for x in ops.mine_triplets(rows, labels, margin=9.0, distance=distance))
    assert len(a) > 0 and not (copy_of[p] == copy_of[n]).any()
    order = torch.randperm(71)
    shuffled = ops.mine_triplets(rows[order], labels[order], margin=9.0, distance=distance)
    restored = torch.stack([order[x.cpu()] for x in shuffled], 1).unique(dim=0)
    assert_close(restored, torch.stack([a, p, n], 1))


def test_loss_on_rows_with_a_large_common_offset(backend):
    rows, labels = batch(30, 64, 3, backend, torch.float32)
    call = Call("triplet_loss", {"embeddings": rows + 300, "labels": labels, "kind": "all"})
    exact = call.to(dtype=torch.float64).results(reference)
    for name, value in call.results().items():
        assert (value - exact[name]).norm() < 1e-4 * exact[name].norm()


def test_cosine_distance_of_a_zero_row(backend):
    rows, labels = batch(12, 5, 2, backend)
    rows[3] = 0
    a, p, n = ops.mine_triplets(rows, labels, margin=5.0, kind="all")

    def listed(x):
        cosine = F.normalize(x) @ F.normalize(x).T
        return (cosine[a, n] - cosine[a, p] + 5).mean()

    def fused(x):
        return ops.triplet_loss(x, labels, margin=5.0, kind="all", distance="cosine")

    assert_close(*(torch.autograd.functional.vjp(fn, rows) for fn in (fused, listed)))


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 2, 3]])
def test_no_triplets_at_all(device, labels):
    rows, labels = (
        torch.randn(4, 3, device=device, requires_grad=True),
        torch.tensor(labels, device=device),
    )
    assert [(x.shape, x.dtype) for x in ops.mine_triplets(rows, labels)] == [
        ((0,), torch.int64)
    ] * 3
    pooled, count = ops.triplet_pool(rows, labels, rows, rows, rows)
    for out in (ops.triplet_loss(rows, labels), pooled):
        assert not out.any() and not torch.autograd.grad(out.sum(), rows)[0].any()
    assert count.tolist() == [0]


@pytest.mark.parametrize("module", [ops, reference])
def test_mining_does_not_hide_a_nan_row(device, module):
    rows, labels = torch.randn(6, 3, device=device), torch.tensor([0, 0, 1, 1, 1, 2], device=device)
    rows[5, 0] = torch.nan
    assert (module.mine_triplets(rows, labels)[2] == 5).sum() == 2 + 6
    for y in (labels, labels * 0):
        loss = module.triplet_loss(rows.requires_grad_(), y)
        assert loss.isnan() and torch.autograd.grad(loss, rows)[0].isnan().any()


@pytest.mark.parametrize("module", [ops, reference])
def test_one_triplet_over_the_limit_is_refused(device, module, monkeypatch):
    rows, labels = torch.randn(12, 3, device=device), torch.arange(12, device=device) % 2
    monkeypatch.setattr(triplet_call, "triplet_limit", lambda _: 12 * 5 * 6)
    assert len(module.mine_triplets(rows, labels, margin=9.0, kind="all")[0]) == 12 * 5 * 6
    monkeypatch.setattr(triplet_call, "triplet_limit", lambda _: 12 * 5 * 6 - 1)
    with pytest.raises(ValueError, match="more than 359 triplets"):
        module.mine_triplets(rows, labels, margin=9.0, kind="all")


@pytest.mark.slow
def test_billions_of_triplets_are_refused(device, cuda_kernels):
    if cuda_kernels and device.type == "cpu":
        pytest.skip("too large to simulate")
    rows, labels = batch(4096, 8, 2, device, torch.float32)
    with pytest.raises(ValueError, match="too many to list"):
        ops.mine_triplets(rows, labels, margin=9.0, kind="all")


@pytest.mark.parametrize("module", [ops, reference])
def test_a_distance_matrix_that_cannot_fit_is_refused(device, module):
    rows = torch.zeros(1, 2, device=device).expand(10**7, 2)
    labels = torch.zeros(1, dtype=torch.int64, device=device).expand(10**7)
    for op, tables in [("mine_triplets", 0), ("triplet_loss", 0), ("triplet_pool", 3)]:
        with pytest.raises(ValueError, match="embeddings has too many rows"):
            getattr(module, op)(rows, labels, *[rows] * tables)


def random_pool(b, m, h, classes, one_vs_rest):
    arguments = {name: torch.randn(b, m, h) for name in ("anchor", "positive", "negative")}
    arguments |= {"embeddings": torch.randn(b, m, 7), "labels": torch.randint(classes, (b, m))}
    return Call("triplet_pool", arguments | {"one_vs_rest": classes if one_vs_rest else None})


@pytest.mark.parametrize("seed", range(12))
def test_pooling_on_odd_sizes(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    b, m, h, classes = map(rng.choice, [[1, 3], [3, 9, 14, 19], [1, 32, 45, 131], [2, 5]])
    call = random_pool(b, m, h, classes, seed % 2).updated(margin=rng.choice([0.2, 0.8]))
    if seed % 3 == 0:
        call = call.updated(mask=torch.rand(b, m) < 0.8)
    assert_matches_reference(call.to(backend, torch.float64 if seed % 4 < 2 else torch.float32))


@pytest.mark.slow
@pytest.mark.parametrize(("b", "m", "h"), [(1, 70, 20), (2, 25, 140), (9, 20, 33)])
@pytest.mark.parametrize("one_vs_rest", [False, True])
def test_pooling_on_several_threads(backend, b, m, h, one_vs_rest, set_threads):
    set_threads(4)
    assert_matches_reference(random_pool(b, m, h, 4, one_vs_rest).to(backend, torch.float64))


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize("one_vs_rest", [None, 4])
def test_pooling_equals_the_sum_over_listed_triplets(device, module, one_vs_rest):
    rows, labels = batch(15, 6, 4, device)
    tables, labels = torch.randn(3, 15, 10).to(rows), labels // 7
    mined = baselines.semihard_mask(rows, labels, 0.8, one_vs_rest)
    expected = baselines.literal_pool(*tables, mined), mined.flatten(1).sum(1)
    assert_close(module.triplet_pool(rows, labels, *tables, one_vs_rest=one_vs_rest), expected)


@pytest.mark.parametrize("module", [ops, reference])
def test_masked_rows_may_hold_anything(device, module):
    rows, labels = torch.randn(4, 12, 5, device=device), torch.arange(12, device=device) % 3
    mask = torch.arange(12, device=device) % 5 != 0
    expected = module.triplet_pool(rows[0, mask], labels[mask], *rows[1:, mask], one_vs_rest=3)
    rows[:, ~mask], labels[~mask] = torch.nan, -1
    found = module.triplet_pool(
        rows.requires_grad_()[0], labels, *rows[1:], one_vs_rest=3, mask=mask
    )
    assert_close(found, expected)
    (grad,) = torch.autograd.grad(found[0].sum(), rows)
    assert grad.isfinite().all() and not grad[:, ~mask].any()


def test_a_one_vs_rest_label_out_of_range_never_passes(device, cuda_kernels):
    rows, labels = torch.randn(4, 3, device=device), torch.tensor([0, 0, 1, 2], device=device)
    if cuda_kernels:
        assert ops.triplet_pool(rows, labels, rows, rows, rows, one_vs_rest=2)[0].isnan().all()
    else:
        with pytest.raises(ValueError, match=r"labels must be in 0\.\.1 when one_vs_rest=2"):
            ops.triplet_pool(rows, labels, rows, rows, rows, one_vs_rest=2)
