import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("pytorch_metric_learning")

from pytorch_metric_learning import distances, losses, miners, reducers, regularizers
from pytorch_metric_learning.utils.distributed import DistributedMinerWrapper

from leadnet_ext.interop.pytorch_metric_learning import TripletMarginLoss, TripletMarginMiner

KINDS = ["all", "hard", "semihard", "easy"]
STATISTICS = ["num_triplets", "pos_pair_dist", "neg_pair_dist", "avg_triplet_margin"]


def batch(n_rows, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(n_rows, 9, generator=generator, dtype=dtype)
    return embeddings, torch.randint(5, (n_rows,), generator=generator) * 7


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("references", ["none", "own", "copied", "other"])
@pytest.mark.parametrize(
    "distance",
    [
        None,
        distances.CosineSimilarity(),
        distances.LpDistance(p=1, normalize_embeddings=False),
        distances.SNRDistance(),
    ],
    ids=["default", "cosine", "l1", "snr"],
)
def test_miner_gives_the_same_triplets_and_statistics(kind, references, distance):
    x, y = batch(37)
    x[5] = x[20]
    refs = {"none": (), "own": (x, y), "copied": (x, y.clone()), "other": batch(53, 1)}[references]
    ours, theirs = (
        miner(0.3, kind, distance=distance, collect_stats=True)
        for miner in (TripletMarginMiner, miners.TripletMarginMiner)
    )
    assert_close(ours(x, y, *refs), theirs(x, y, *refs))
    assert theirs.num_triplets > 0
    for name in STATISTICS:
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name), abs=1e-5)


@pytest.mark.parametrize("convert", [lambda y: y / 10, lambda y: y > 10, lambda y: y.int()])
def test_miner_takes_the_labels_that_the_library_takes(convert):
    (x, y), (ref_x, ref_y) = batch(20), batch(30, 1)
    for arguments in ((x, convert(y)), (x, convert(y), ref_x, convert(ref_y))):
        assert_close(TripletMarginMiner()(*arguments), miners.TripletMarginMiner()(*arguments))


def test_no_triplets():
    x, y = batch(6)[0].requires_grad_(), torch.arange(6)
    assert [len(part) for part in TripletMarginMiner(collect_stats=True)(x, y)] == [0, 0, 0]
    loss = TripletMarginLoss()(x, y)
    loss.backward()
    assert loss == 0 and not x.grad.any()


def test_miner_in_the_librarys_wrappers():
    assert isinstance(DistributedMinerWrapper(TripletMarginMiner()).miner, miners.BaseMiner)
    ours = losses.CrossBatchMemory(TripletMarginLoss(), 9, 40, TripletMarginMiner())
    theirs = losses.CrossBatchMemory(losses.TripletMarginLoss(), 9, 40, miners.TripletMarginMiner())
    for seed in range(4):
        assert_close(ours(*batch(16, seed)), theirs(*batch(16, seed)))


def test_memory_bank_of_thousands():
    (x, _), (bank, _) = batch(16), batch(4000, 1)
    y, bank_y = torch.arange(16), torch.arange(4000) % 500
    anchor, positive, negative = TripletMarginMiner(0.05, "semihard")(x, y, bank, bank_y)
    _, *want = miners.TripletMarginMiner(0.05, "semihard")(x, y, bank[:300], bank_y[:300])
    in_part = (positive < 300) & (negative < 300)
    assert_close([positive[in_part], negative[in_part]], want)
    assert anchor.unique().tolist() == y.tolist() and positive.max() > 3000


@pytest.mark.parametrize("kind", [None, *KINDS])
@pytest.mark.parametrize("with_references", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"distance": distances.CosineSimilarity()},
        {"distance": distances.LpDistance(power=2)},
        {"distance": distances.DotProductSimilarity(normalize_embeddings=False)},
        {"reducer": reducers.MeanReducer()},
        {"embedding_regularizer": regularizers.LpRegularizer()},
        {"smooth_loss": True},
        {"swap": True},
    ],
    ids=lambda options: next(iter(options), "default"),
)
def test_loss_equals_the_librarys_miner_and_loss(kind, with_references, options):
    x, y = batch(23, dtype=torch.float64)
    refs = batch(19, 1, torch.float64) if with_references else ()
    x.requires_grad_()
    miner = miners.TripletMarginMiner(0.3, kind, distance=options.get("distance"))
    want = losses.TripletMarginLoss(0.3, **options)(x, y, kind and miner(x, y, *refs), *refs)
    got = TripletMarginLoss(0.3, type_of_triplets=kind, **options)(x, y, None, *refs)
    assert_close((got, torch.autograd.grad(got, x)), (want, torch.autograd.grad(want, x)))


def test_default_loss_does_not_fall_back_to_the_library(monkeypatch):
    monkeypatch.delattr(losses.TripletMarginLoss, "compute_loss")
    assert TripletMarginLoss(type_of_triplets="semihard")(*batch(12)) > 0


def test_two_miners_are_an_error():
    x, y = batch(12)
    with pytest.raises(ValueError, match="not both"):
        TripletMarginLoss(type_of_triplets="hard")(x, y, TripletMarginMiner()(x, y))
