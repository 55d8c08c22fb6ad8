"""Triplet pooling beside plain PyTorch; mining and the loss beside pytorch-metric-learning."""

import pytest
import torch

from leadnet_ext import ops

from . import baselines
from .shapes import Cost, Shape, sweep
from .timing import MODES


def pool_cost(s, one_vs_rest):
    groups = s.N if one_vs_rest else 1
    triplets = s.M**2 * (s.K - 1 + (s.M if one_vs_rest else 0)) / 2
    return Cost(s.B * s.M**2 * s.D, s.B * (groups * s.M**3 / 4 + (triplets + s.M) * s.E))


def compare_pool(compare, leaf, request, device, s, groups):
    embeddings = torch.randn(s.B, s.M, s.D, device=device).to(s.dtype)
    labels = torch.arange(s.M, device=device) % s.N
    masks = torch.vmap(lambda rows: baselines.semihard_mask(rows.float(), labels, 0.8, groups))

    def fused(*tables):
        return ops.triplet_pool(embeddings, labels, *tables, one_vs_rest=groups)[0]

    def literal(*tables):
        episodes = zip(*tables, masks(embeddings), strict=True)
        return torch.stack([baselines.literal_pool(*episode) for episode in episodes])

    def tuned(masks, pool):
        def form(*tables):
            episode, group, *rows = masks(embeddings).nonzero(as_tuple=True)
            if s.B > 1:
                group, rows = group + episode * (groups or 1), [row + episode * s.M for row in rows]
            flat = [table.flatten(0, 1).float() for table in tables]
            return pool(*flat, (group, *rows), s.B * (groups or 1)).view(s.B, -1, s.E).to(s.dtype)

        return form

    forms = [tuned(masks, baselines.tuned_pool)]
    if not request.config.option.no_compile:  # in two parts, for the one triplet count it will see
        forms.append(
            tuned(*(torch.compile(f, dynamic=False) for f in (masks, baselines.tuned_pool)))
        )
    compare(
        f"triplet_pool{', one-vs-rest' if groups else ''}",
        [leaf(s.B, s.M, s.E) for _ in range(3)],
        fused,
        forms,
        compiles=False,
        tolerance=1e-2,  # a gap within rounding of 0 may differ
        literal=literal,
    )


@pytest.mark.parametrize("mode", MODES)
@sweep(
    "BNKDE",
    lambda s: pool_cost(s, True),
    Shape(N=5, K=5, D=640, E=1280),
    Shape(N=5, K=2, D=64, E=128),
)
def test_pool_one_vs_rest(compare, leaf, request, device, shape):
    compare_pool(compare, leaf, request, device, shape, shape.N)


@pytest.mark.parametrize("mode", MODES)
@sweep(
    "BNKDE",
    lambda s: pool_cost(s, False),
    Shape(256, N=5, K=5, D=64, E=128),
    Shape(N=20, K=5, D=256, E=300),
)
def test_pool(compare, leaf, request, device, shape):
    compare_pool(compare, leaf, request, device, shape, None)


def peer(module):
    return pytest.importorskip(f"pytorch_metric_learning.{module}")


def peer_cost(s):
    return Cost(s.M**2 * s.D, s.M**3 / 16 + s.M**2 * s.K)


def batch_of(rows):
    return Shape(N=rows // 8, K=8, D=128)


@pytest.mark.parametrize("mode", ["forward"])
@sweep("NKD", peer_cost, *map(batch_of, (1024, 512, 256, 128)))
def test_mine_triplets(compare, leaf, device, shape):
    labels = torch.randperm(shape.M, device=device) // shape.K
    miner = peer("miners").TripletMarginMiner(0.2, "semihard")
    compare(
        "mine_triplets",
        [leaf(shape.M, shape.D)],
        lambda rows: ops.mine_triplets(rows, labels)[0],
        tolerance=None,
        peer=lambda rows: miner(rows.float(), labels)[0],
    )


@pytest.mark.parametrize("mode", ["forward"])
@sweep("NK", peer_cost)
def test_mine_from_distances(compare, leaf, device, shape):
    labels = torch.randperm(shape.M, device=device) // shape.K
    every_triplet = peer("utils.loss_and_miner_utils").get_all_triplets_indices

    def listed(distances):
        a, p, n = every_triplet(labels)
        gap = distances[a, n] - distances[a, p]
        kept = (gap > 0) & (gap <= 0.2)
        anchor, _, _ = a[kept], p[kept], n[kept]
        return anchor

    compare(
        "mine_triplets_from_distances",
        [leaf(shape.M, shape.M, then=lambda x: 1.4 + x / 10)],
        lambda distances: ops.mine_triplets_from_distances(distances, labels)[0],
        tolerance=None,
        peer=listed,
    )


@pytest.mark.parametrize("mode", MODES)
@sweep("NKD", peer_cost, batch_of(1024))
def test_triplet_loss(compare, leaf, device, shape):
    labels = torch.randperm(shape.M, device=device) // shape.K
    miner = peer("miners").TripletMarginMiner(0.2, "semihard")
    loss = peer("losses").TripletMarginLoss(0.2)
    compare(
        "triplet_loss",
        [leaf(shape.M, shape.D)],
        lambda rows: ops.triplet_loss(rows, labels),
        peer=lambda rows: loss(rows.float(), labels, miner(rows.float(), labels)).to(rows.dtype),
    )
