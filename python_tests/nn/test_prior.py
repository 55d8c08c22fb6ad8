"""The prior of one-shot classes: its formula, what trains it, and that it finds the attribute."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from leadnet_ext.data import EpisodeSampler
from leadnet_ext.nn import LeadNetHead

from .conftest import DIM, C, build


def prior_logits(head, rows):
    points = head.spaces(rows).flatten(1)
    scaled = points / (points.square().mean(1, keepdim=True) + 1e-6).sqrt()
    return head.prior.classifier(head.prior.hidden(scaled).relu()).sum(0)


def without_prior(head):
    plain = LeadNetHead(**head.config | {"prior": False}).double().train(head.training)
    plain.load_state_dict(head.state_dict(), strict=False)
    return plain


def test_only_the_lone_row_of_a_class_adds_to_the_evidence(episode):
    head, (support, labels, query, _) = build("prior"), episode
    evidence = without_prior(head).details(support, labels, query).v.log()
    want = (evidence + prior_logits(head, support[labels == 1])).softmax(-1)
    assert_close(head.details(support, labels, query).v, want)


def test_several_shots_teach_the_prior_and_nothing_else(episode):
    built, (support, labels, query, query_labels) = build("prior"), episode
    head = LeadNetHead(**built.config | {"input_dropout": 0.0}).double()
    head.load_state_dict(built.state_dict())
    plain = without_prior(head)
    assert_close(head.train().loss(*episode), head.eval().loss(*episode))

    labels[2] = 1
    mask = torch.arange(8) != 0
    got = head.train().loss(*episode, support_mask=mask)
    want = plain.details(support, labels, query, query_labels=query_labels, support_mask=mask)
    guess = prior_logits(head, support[[1, 2, 5]]).log_softmax(0)
    assert_close(got, want.loss + F.kl_div(guess, want.v[0], reduction="sum"))
    assert_close(
        torch.autograd.grad(got, head.maps.weight),
        torch.autograd.grad(want.loss, plain.maps.weight),
    )


@pytest.mark.parametrize("options", [{}, {"prior": True, "context": "none"}])
def test_other_heads_have_no_weights_for_it(options):
    assert not any("prior" in name for name in LeadNetHead(DIM, C, **options).state_dict())


def test_a_head_trained_at_several_shots_tells_the_attribute_from_one():
    torch.manual_seed(0)
    codes = torch.multinomial(torch.tensor([8.0, 1, 1]), 1200, replacement=True).view(600, 2)
    features = F.one_hot(codes).flatten(1) + 0.3 * torch.randn(600, 6)
    head = LeadNetHead(6, 2, map_dim=8, hidden_dim=16, input_dropout=0.0, prior=True)
    optimizer = torch.optim.Adam(head.parameters(), 3e-2)
    sampler = EpisodeSampler(codes, 3, 3, 2, batch_size=16)
    for step in range(60):
        tasks = sampler.batch(step)
        support, query = features[tasks.support], features[tasks.query]
        optimizer.zero_grad()
        head.loss(support, tasks.support_labels, query, tasks.query_labels, n_way=3).backward()
        optimizer.step()
    tasks = EpisodeSampler(codes, 3, 1, 2).episodes(0, 200)
    v = head.eval().details(features[tasks.support], tasks.support_labels, features[tasks.query]).v
    agreement = (v[:, 0].argmax(-1) == tasks.column).double().mean()
    assert max(agreement, 1 - agreement) > 0.8
