import pytest
import torch

from leadnet_ext.nn.dropout import centred_dropout


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_elements_drop_independently_and_keep_their_mean(device, rate):
    rows = torch.ones(2000, 7, device=device)
    out = centred_dropout(rows, 0 * rows, None, rate)
    kept = (out != 0).float()
    assert out.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert (kept.mean(0) - (1 - rate)).abs().max() < 0.04
    assert (kept.T.corrcoef() - torch.eye(7, device=device)).abs().max() < 0.08


def test_each_episode_of_a_vmap_gets_its_own_mask():
    rows = torch.ones(2, 20, 9)
    out = torch.vmap(lambda x: centred_dropout(x, 0 * x, None, 0.5), randomness="different")(rows)
    assert not torch.equal(*out)
