import pytest
import torch

from leadnet_ext.nn import LeadNetHead, ProtoNetHead

DIM, C = 7, 3
BUILDERS = {
    "default": lambda: LeadNetHead(DIM, C, map_dim=5),
    "evidence-diagonal": lambda: LeadNetHead(DIM, C, maps="diagonal", metric="sqeuclidean"),
    "prior": lambda: LeadNetHead(DIM, C, map_dim=5, prior=True, hidden_dim=6),
    "triplet": lambda: LeadNetHead(DIM, C, map_dim=5, context="triplet", kappa=True, hidden_dim=6),
    "one-vs-rest": lambda: LeadNetHead(
        DIM, C, map_dim=5, context="one_vs_rest", deep_context=True, hidden_dim=6
    ),
    "no-context": lambda: LeadNetHead(DIM, C, map_dim=5, context="none", kappa=True),
    "paper": lambda: LeadNetHead.paper(DIM, C, map_dim=5),
    "authors": lambda: LeadNetHead.authors(DIM, C),
    "protonet": lambda: ProtoNetHead(DIM),
    "protonet-mapped": lambda: ProtoNetHead(DIM, map_dim=4, metric="sqeuclidean"),
}


def build(name):
    """A float64 head in eval mode, moved off its initial weights, some of which are zero."""
    torch.manual_seed(0)
    head = BUILDERS[name]().double().eval()
    with torch.no_grad():
        for value in head.parameters():
            value += 0.05 * torch.randn_like(value)
    return head


def rows(*shape):
    return torch.randn(*shape, DIM, dtype=torch.float64)


@pytest.fixture(params=BUILDERS)
def head(request):
    return build(request.param)


@pytest.fixture
def episode():
    """Support with 3, 1 and 4 shots, its labels, and 5 queries with theirs."""
    torch.manual_seed(1)
    return rows(8), torch.tensor([2, 0, 2, 1, 0, 2, 2, 0]), rows(5), torch.tensor([0, 2, 1, 1, 0])
