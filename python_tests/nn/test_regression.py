import pytest
import torch
import torch.nn.functional as F

from leadnet_ext.models import build_backbone
from leadnet_ext.nn import AverageHead, MixedAverageHead, MixedRidgeHead, RidgeHead

D, C = 4, 3


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def task(shots, *batch):
    return [torch.randn(*batch, *shape).double() for shape in ((shots, D), (shots,), (7, D), (7,))]


@pytest.mark.parametrize("shots", [1, 5, 20])
def test_ridge_heads_are_gaussian_processes_weighted_by_their_evidence(shots):
    head = RidgeHead(D, C).double()
    head.log_noise.data.normal_(std=0.3)
    head.log_prior.data.normal_()
    support, y, query, _ = task(shots, 2)
    inputs = support.requires_grad_(), y.requires_grad_(), *head.parameters()
    means, evidence = [], []
    for c in range(C):
        z, z_query = (rows @ head.maps.weight[:, c] + head.shift[c] for rows in (support, query))
        gram = z @ z.mT + (head.log_noise[c].exp() + 1e-6) * torch.eye(shots)
        prior = torch.distributions.MultivariateNormal(torch.zeros_like(y), gram)
        evidence.append(prior.log_prob(y) + head.log_prior[c])
        means.append(z_query @ z.mT @ gram.inverse() @ y[..., None])
    wanted = (torch.cat(means, -1) * torch.stack(evidence, -1).softmax(-1)[:, None]).sum(-1)
    got = head(support, y, query)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (got, wanted)))


def test_the_printed_average_is_equation_5():
    head = AverageHead.paper(D, 1).double()
    support, y, query, _ = task(5)
    rows, queries = (x @ head.average.maps.weight[:, 0] for x in (support, query))
    weights = F.cosine_similarity(queries[:, None], rows, dim=-1).softmax(-1)
    torch.testing.assert_close(head(support, y, query), weights @ y)


@pytest.mark.parametrize("form", [RidgeHead, AverageHead])
def test_padding_changes_nothing_and_nan_is_not_hidden(form):
    head = form(**form(D, C).config).double()
    support, y, query, wanted = task(12)
    kept = torch.arange(12) % 3 == 0
    support[~kept], y[~kept] = torch.nan, torch.nan
    losses = (
        head.loss(support, y, query, wanted, support_mask=kept),
        head.loss(support[kept], y[kept], query, wanted),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(x, [*head.parameters()]) for x in losses))
    assert head(support, y, query).isnan().all()


@pytest.mark.parametrize("form", [RidgeHead, AverageHead, MixedAverageHead])
def test_targets_that_would_broadcast_are_refused(form):
    head = form(D, C).double()
    support, y, query, wanted = task(5)
    with pytest.raises(ValueError, match="query_targets must have shape"):
        head.loss(support, y, query, wanted[:, None])
    with pytest.raises(ValueError, match="support_targets must have shape"):
        head(support, y[:, None], query)
    with pytest.raises(ValueError, match="at least one row"):
        head(support[:0], y[:0], query)


def test_the_printed_mixture_predicts_from_the_rows_given_to_each_attribute():
    head = MixedAverageHead.paper(D, 2).double()
    support, y, query, _ = task(40)
    y *= 10
    chosen, predicted = head.log_v(support, y).argmax(-1), head(support, y, query)
    assert len(chosen.unique()) == 2
    for c in range(2):
        alone = head(support[chosen == c], y[chosen == c], query)
        torch.testing.assert_close(predicted[:, c], alone[:, c])


def test_the_repaired_mixture_learns_two_lines():
    head, x = MixedAverageHead(2, 2), 2 * torch.rand(96) - 1
    rows, line = torch.stack([x, torch.ones_like(x)], -1), torch.arange(96) % 2
    y, known = x + 3 * line, line.masked_fill(torch.arange(96) >= 4, -1)
    optimizer = torch.optim.Adam(head.parameters(), 2e-2)
    for step in range(60):
        optimizer.zero_grad()
        head.loss(
            rows[48:], y[48:], rows[:48], y[:48], known=known[:48], noise=0.97**step
        ).backward()
        optimizer.step()
    assert F.mse_loss(head(rows, y, rows), torch.stack([x, x + 3], -1)) < 0.02


@pytest.mark.parametrize(("scale", "offset", "noise"), [(1, 0, 0), (1e4, 1e6, 0.03)])
def test_crossing_curves_other_than_the_papers_are_joined_up_rightly(scale, offset, noise):
    x = 2 * torch.rand(240, 1).double() - 1
    curves = torch.cat([(5 * x).cos(), 2 * x**2 - 0.8, x.exp() - 1.2], -1)
    y = curves[range(240), torch.randint(C, (240,))] + noise * torch.randn(240)
    known = torch.full((240,), -1)
    known[:C], y[:C] = torch.arange(C), curves.diagonal()
    rows = build_backbone("bumps", (1,), count=9)(x)
    head = MixedRidgeHead(9, C).fit(rows, scale * y + offset, known=known, positions=x)
    errors = ((head(rows) - offset) / scale - curves).square().mean(0).tolist()
    assert max(errors) < 2e-3


def test_a_mixture_of_constant_targets_and_bad_calls():
    head, (rows, y, query, _) = MixedRidgeHead(D, C, restarts=2), task(20)
    for message, call in {
        "not fitted": lambda: head(query),
        "finite": lambda: head.fit(rows, y / 0),
        r"known must be in 0\.\.2": lambda: head.fit(rows, y, known=torch.arange(20)),
        "positions must have shape": lambda: head.fit(rows, y, positions=query),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    torch.testing.assert_close(head.fit(rows, y * 0 + 2)(query), torch.full((7, C), 2.0).double())
