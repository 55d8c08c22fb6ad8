import pytest
import torch

from leadnet_ext.data import DataError, Labels
from leadnet_ext.data.augment import POSES, turned
from leadnet_ext.training import Inputs, Pairs, Runtime, Schedule, pretrain
from leadnet_ext.training.pair_loss import PairSampler


def test_the_poses_are_the_turns_of_an_image_and_of_its_mirror():
    image = torch.arange(9).view(1, 3, 3)
    posed = turned(image.expand(POSES, 1, 3, 3), torch.arange(POSES))
    expected = [side.rot90(k, (1, 2)) for side in (image, image.flip(-1)) for k in range(4)]
    assert posed[0].equal(image)
    assert sorted(posed.tolist()) == sorted(torch.stack(expected).tolist())


@pytest.mark.parametrize(("batch_size", "count"), [(8, 4), (100, 7)])
def test_a_batch_has_two_rows_of_distinct_classes_in_one_pose(batch_size, count):
    codes = torch.cat([torch.arange(24) % 8, torch.tensor([8, -1, -1])])
    rows = (codes != 0).nonzero()[:, 0]
    inputs, options = Inputs(torch.zeros(27, 1, 2, 2)), Pairs(poses=True, neighbours=3)
    sampler, seen = PairSampler(inputs, Labels.from_codes(codes), rows, batch_size, options), set()
    for _ in range(50):
        (one, other), poses = sampler.draw()
        assert (one != other).all()
        assert codes[one].equal(codes[other])
        assert len(one) == len(codes[one].unique()) == count
        assert poses[0].equal(poses[1])
        seen |= {*one.tolist(), *other.tolist()}
    assert seen == {row for row in range(24) if row % 8}


def test_pairs_teach_a_backbone():
    codes = torch.arange(200) % 10
    x = torch.cat([torch.eye(10)[codes], 0.5 * torch.randn(200, 10)], 1)
    labels, rows, backbone = Labels.from_codes(codes), torch.arange(200), torch.nn.Linear(20, 10)
    options = {"pairs": Pairs(), "runtime": Runtime(device="cpu", precision="float32")}
    history = pretrain(backbone, x, labels, rows, Schedule(steps=60, lr=0.05), **options)
    assert history.curves["train/loss"][-1][1] < 0.5


def test_pairs_refuse_what_they_cannot_serve():
    inputs, rows = Inputs(torch.zeros(4, 3)), torch.arange(4)
    with pytest.raises(DataError, match="square images"):
        PairSampler(inputs, Labels.from_codes(rows % 2), rows, 8, Pairs(poses=True))
    with pytest.raises(DataError, match="one label column"):
        PairSampler(inputs, Labels.from_codes(rows.expand(4, 4)), rows, 8, Pairs())
