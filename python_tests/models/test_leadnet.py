import pytest
import torch
from torch import nn

from leadnet_ext.models import Conv4, LeadNet


class Echo(nn.Module):
    """A head that hands back what it was given."""

    def forward(self, support, support_labels, query, *query_labels, **options):
        return support, query, options

    details = loss = forward


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_support_view_and_query_share_one_pass(batch):
    model = LeadNet(Conv4((1, 8, 8), width=4), Echo()).eval()
    support, view, query = (torch.randn(*batch, rows, 1, 8, 8) for rows in (3, 3, 5))
    calls = []
    model.backbone.register_forward_hook(lambda *_: calls.append(1))
    got = model.loss(support, torch.arange(3), query, torch.zeros(5), support_view=view, n_way=3)
    assert len(calls) == 1 and got[2]["n_way"] == 3 and got[0].shape == (*batch, 3, 4)
    torch.testing.assert_close(
        (got[0], got[1], got[2]["support_view"]), tuple(map(model.encode, (support, query, view)))
    )


@pytest.mark.parametrize(
    ("shape", "labels", "features"),
    [((3, 6), (3,), (3, 6)), ((2, 3, 6), (3,), (2, 3, 6)), ((2, 3, 4, 5), (2, 3), (2, 3, 20))],
)
def test_the_sample_rank_is_inferred_for_any_module(shape, labels, features):
    inputs = torch.randn(shape)
    assert LeadNet(None, Echo())(inputs, torch.zeros(labels), inputs)[0].shape == features


def test_padding_does_not_reach_batch_norm():
    model = LeadNet(nn.BatchNorm1d(4), Echo())
    support, query = torch.randn(4, 4), torch.randn(5, 4)
    support[3] = torch.nan
    padded = model(support, torch.arange(4), query, support_mask=torch.arange(4) < 3)
    plain = model(support[:3], torch.arange(3), query)
    torch.testing.assert_close((padded[0][:3], padded[1]), plain[:2])


def test_mismatched_images_are_named():
    with pytest.raises(ValueError, match="query must hold samples of shape"):
        LeadNet(None, Echo())(torch.zeros(2, 1, 8, 8), torch.arange(2), torch.zeros(2, 3, 8, 8))
