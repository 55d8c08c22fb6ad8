"""The MAT head against its formulas, written out with every pair listed."""

import pytest
import torch
import torch.nn.functional as F

from leadnet_ext.nn import MixedAttributeHead

D, C, L = 6, 2, 5
FORMS = {
    "table": lambda: MixedAttributeHead(D, C, L),
    "pairs": lambda: MixedAttributeHead(D, C, L, selector="pairs", evenness=1.0),
    "tied": lambda: MixedAttributeHead(D, C, L, selector="pairs", tau="tied"),
    "free": lambda: MixedAttributeHead(D, C, L, selector="pairs", tau="free"),
    "paper": lambda: MixedAttributeHead.paper(D, C, L),
    "minus": lambda: MixedAttributeHead.minus(D, C, L),
}


@pytest.fixture(params=FORMS)
def head(request):
    torch.manual_seed(0)
    head = FORMS[request.param]().double()
    for parameter in head.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return head


def task(*batch):
    support, query = (torch.randn(*batch, rows, D).double() for rows in (12, 7))
    return support, torch.randperm(12) % L, query, torch.randint(L, (*batch, 7))


def literal_v(head, support, labels, x, y):
    if head.table is not None:
        return head.table[y].softmax(-1)
    if head.selector is None:
        return torch.ones(C).double()
    net, code = head.selector, F.one_hot(y, L)
    weight = torch.cat([net.support.weight, net.query.row.weight, net.query.label.weight.T], 1)
    pairs = torch.stack([torch.cat([row, x, code]) for row in support[labels == y]])
    hidden = F.linear(pairs, weight, net.query.row.bias).relu()
    pooled = hidden.sum(0) if head.mixed.pooling == "sum" else hidden.mean(0)
    return net.classifier(pooled).softmax(-1)


def literal(head, support, labels, x, y, shares=1):
    options, classes = head.mixed, torch.arange(L)
    keys = torch.stack([support[labels == n].mean(0) for n in classes])
    z = F.cosine_similarity(head.spaces(x[None]), head.spaces(keys), dim=-1) / options.temperature
    if options.kappa:
        z = z * head.kappa(x[None]).softmax(-1) * head.kappa(keys).softmax(-1)
    v, tau = literal_v(head, support, labels, x, y), torch.ones(L, 1).double()
    if options.tau == "tied":
        each = torch.stack(
            [literal_v(head, support, labels, *row) for row in zip(support, labels, strict=True)]
        )
        tau = torch.stack([each[labels == n].mean(0) @ v for n in classes])[:, None]
    if options.tau == "free":
        net = head.gate
        parts = net.query.row.weight, net.key.row.weight
        weight = torch.cat([*parts, net.query.label.weight.T, net.key.label.weight.T], 1)
        pairs = [torch.cat([x, keys[n], F.one_hot(y, L), F.one_hot(n, L)]) for n in classes]
        tau = net.output(F.linear(torch.stack(pairs), weight, net.query.row.bias).relu()).sigmoid()
    if options.fusion == "paper":
        return ((v * z[y].exp()).sum() / (tau * z).exp().sum()).log()
    weights = tau * z.exp() * (1 if head.table is None else head.table.softmax(-1))
    return (shares * v * weights[y] / weights.sum(0)).sum().log()


def test_values_and_gradients_are_those_of_the_formulas(head):
    support, labels, query, own = task(2)
    inputs = support.requires_grad_(), query.requires_grad_(), *head.parameters()
    got = head(support, labels, query, own)
    wanted = [
        literal(head, support[b], labels, query[b, q], own[b, q]) for b in (0, 1) for q in range(7)
    ]
    wanted = torch.stack(wanted).view(2, 7)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (got, wanted)))


@pytest.mark.parametrize("parsimony", [0, 0.9])
def test_the_loss_weighs_each_space_by_its_share_of_the_labels(parsimony):
    torch.manual_seed(0)
    head = MixedAttributeHead(D, C, L, parsimony=parsimony).double()
    head.table.data.normal_()
    support, labels, query, own = task()
    shares = head.table.softmax(-1).mean(0) ** parsimony
    rows = zip(query, own, strict=True)
    wanted = -torch.stack([literal(head, support, labels, *row, shares) for row in rows]).mean()
    losses = head.loss(support, labels, query, own), wanted
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(x, [*head.parameters()]) for x in losses))


@pytest.mark.parametrize(("options", "whole"), [({}, True), ({"parsimony": 0}, False)])
def test_spare_spaces_end_up_empty(options, whole):
    torch.manual_seed(0)
    truth = torch.stack([torch.randint(4, (2000,)), torch.randint(4, 10, (2000,))], 1)
    rows = (F.one_hot(truth).sum(1) + 0.25 * torch.randn(2000, 10)) @ torch.randn(10, 16)
    labels = truth.gather(1, torch.randint(2, (2000, 1)))[:, 0]
    head = MixedAttributeHead(16, 4, 10, **options)
    optimizer = torch.optim.Adam(head.parameters(), 2e-2)
    for support, query in torch.randint(2000, (150, 2, 80)):
        optimizer.zero_grad()
        head.loss(rows[support], labels[support], rows[query], labels[query]).backward()
        optimizer.step()
    head.remember(rows, labels)
    owned = sorted(space.nonzero()[:, 0].tolist() for space in head.offered.T)
    assert (owned == [[], [], [0, 1, 2, 3], [4, 5, 6, 7, 8, 9]]) == whole


def test_padding_and_labels_without_support_change_nothing(head):
    support, labels, query, own = task()
    own[0], kept = 3, labels != 3
    padded = support.masked_fill(~kept[:, None], torch.nan)
    assert head(padded, labels, query, own, support_mask=kept)[0] == -torch.inf
    losses = (
        head.loss(padded, labels, query, own, support_mask=kept),
        head.loss(support[kept], labels[kept], query[own != 3], own[own != 3]),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(x, [*head.parameters()]) for x in losses))


def test_nan_is_not_hidden(head):
    support, labels, query, own = task()
    query[2, 0] = torch.nan
    assert head.loss(support, labels, query, own).isnan()


def test_a_rebuilt_head_predicts_alike_among_the_labels_of_each_space(head):
    support, labels, query, _ = task()
    head.remember(support[labels != 3], labels[labels != 3])
    again = MixedAttributeHead(**head.config).double()
    again.load_state_dict(head.state_dict())
    predicted = again.predict(query[None])[0]
    assert predicted.equal(head.predict(query)) and not head.offered[3].any()
    for space in range(C):
        assert set(predicted[:, space].tolist()) <= set(
            head.offered[:, space].nonzero()[:, 0].tolist() or [-1]
        )


def test_bad_calls_name_their_cause(head):
    support, labels, query, own = task()
    for message, call in {
        "call remember": lambda: head.predict(query),
        r"query_labels must be in 0\.\.4": lambda: head(support, labels, query, own + L),
        "labels": lambda: head(support, labels + 1, query, own),
        "query must have shape": lambda: head(support, labels, query[:, 1:], own),
        "leading sizes": lambda: head(support, labels, query[None], own),
        "finite": lambda: head.remember(support * torch.nan, labels),
        "selector must be one of": lambda: MixedAttributeHead(D, C, L, selector="x"),
        "parsimony must be in": lambda: MixedAttributeHead(D, C, L, parsimony=2),
        "needs a selector": lambda: MixedAttributeHead.minus(D, C, L, tau="tied"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
