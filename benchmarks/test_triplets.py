"""Triplet pooling beside plain PyTorch; mining and the loss beside pytorch-metric-learning."""

import pytest
import torch

from leadnet_ext import ops

from . import baselines
from .timing import MODES, step

FULL = pytest.mark.full
# episodes, ways, shots, width of the embeddings, hidden units, one-vs-rest
POOLS = [
    (1, 5, 5, 640, 1280, True),
    pytest.param((1, 5, 2, 64, 128, True), marks=FULL),
    pytest.param((1, 20, 5, 256, 300, False), marks=FULL),
    (256, 5, 5, 64, 128, False),
]


def pool_label(shape):
    b, ways, shots, d, h, one_vs_rest = shape
    return f"B={b} {ways}-way {shots}-shot D={d} H={h}{' one-vs-rest' * one_vs_rest}"


@pytest.mark.parametrize("form", ["fused", "literal", "tuned eager", "tuned compiled"])
@pytest.mark.parametrize("shape", POOLS, ids=pool_label)
@pytest.mark.parametrize("mode", MODES)
def test_triplet_pool(timed, device, shape, mode, form):
    b, ways, shots, d, h, one_vs_rest = shape
    m, groups = ways * shots, ways if one_vs_rest else None
    embeddings, labels = torch.randn(b, m, d, device=device), torch.arange(m, device=device) % ways
    tables = [torch.randn(b, m, h, device=device, requires_grad=True) for _ in range(3)]
    masks = torch.vmap(lambda rows: baselines.semihard_mask(rows, labels, 0.8, groups))
    pool = baselines.tuned_pool
    if form == "tuned compiled":
        masks = torch.compile(masks, dynamic=False)
        pool = torch.compile(pool, dynamic=False)  # on the one triplet count that it will see

    def fused():
        return ops.triplet_pool(embeddings, labels, *tables, one_vs_rest=groups)[0]

    def literal():
        episodes = zip(*tables, masks(embeddings), strict=True)
        return torch.stack([baselines.literal_pool(*episode) for episode in episodes])

    def tuned():
        episode, group, *rows = masks(embeddings).nonzero(as_tuple=True)
        if b > 1:
            group, rows = group + episode * (groups or 1), [row + episode * m for row in rows]
        flat = [table.flatten(0, 1) for table in tables]
        return pool(*flat, (group, *rows), b * (groups or 1)).view(b, -1, h)

    fn = {"fused": fused, "literal": literal}.get(form, tuned)
    names = {"op": "triplet_pool", "mode": mode, "shape": pool_label(shape), "form": form}
    timed(step(fn, mode, tables), **names, capture=form == "fused")
    with torch.set_grad_enabled(mode != "forward"):  # a gap within rounding of 0 may differ
        assert (fn() - fused()).norm() < 1e-2 * fused().norm()


def metric_batch(rows, device, per_class=8):
    embeddings = torch.randn(rows, 128, device=device, requires_grad=True)
    return embeddings, torch.randperm(rows, device=device) // per_class


def peer(module):
    return pytest.importorskip(f"pytorch_metric_learning.{module}")


@pytest.mark.parametrize("form", ["fused", "pytorch-metric-learning"])
@pytest.mark.parametrize("rows", [128, *(pytest.param(m, marks=FULL) for m in (256, 512)), 1024])
def test_mine_triplets(timed, device, rows, form):
    batch = metric_batch(rows, device)
    mine = (
        ops.mine_triplets if form == "fused" else peer("miners").TripletMarginMiner(0.2, "semihard")
    )
    names = {"op": "mine_triplets", "mode": "forward", "shape": f"M={rows} D=128, 8 per class"}
    timed(lambda: mine(*batch), **names, form=form, capture=False)


@pytest.mark.parametrize("form", ["fused", "pytorch-metric-learning"])
@pytest.mark.parametrize("mode", MODES)
def test_triplet_loss(timed, device, mode, form):
    batch = metric_batch(1024, device)

    def fused():
        return ops.triplet_loss(*batch)

    def mined():
        triplets = peer("miners").TripletMarginMiner(0.2, "semihard")(*batch)
        return peer("losses").TripletMarginLoss(0.2)(*batch, triplets)

    fn = fused if form == "fused" else mined
    names = {"op": "triplet_loss", "mode": mode, "shape": "M=1024 D=128, 8 per class", "form": form}
    timed(step(fn, mode, batch[:1]), **names, capture=form == "fused")
    torch.testing.assert_close(fn(), fused(), atol=1e-4, rtol=1e-4)
