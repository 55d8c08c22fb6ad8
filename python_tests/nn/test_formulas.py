"""Each option against its equation, written with loops."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from leadnet_ext import reference
from leadnet_ext.nn import LeadNetHead, evidence

from .conftest import DIM, C, build, rows


def class_means(x, labels):
    return torch.stack([x[labels == label].mean(0) for label in labels.unique()])


def cosines(head, query, key, origin=0):
    query, key = (torch.einsum("rd,dce->rce", x - origin, head.maps.weight) for x in (query, key))
    return F.cosine_similarity(query[:, None], key[None], dim=-1)


def triplet_hidden(head, x, labels):
    triplets = torch.stack(reference.mine_triplets(x, labels, margin=0.8), 1)
    assert len(triplets)
    return head.context.triplet(x[triplets].flatten(1)).relu()


@pytest.mark.parametrize("block", [1 << 22, 20])
@pytest.mark.parametrize("with_view", [False, True])
def test_default_head(episode, with_view, block, monkeypatch):
    monkeypatch.setattr(evidence, "_BLOCK", block)
    head, (support, labels, query, query_labels) = build("default"), episode
    view = support + 0.3 * rows(8) if with_view else None
    prototypes = class_means(support, labels)

    def log_p(x, keys):
        return (cosines(head, x, keys, prototypes.mean(0)) / head.temperature).log_softmax(1)

    x, y = (torch.cat([support, view]), labels.repeat(2)) if with_view else (support, labels)
    total = 0
    for i in range(len(x)):
        rest = torch.arange(len(x)) != i
        if y[i] in y[rest]:
            total = total + log_p(x[i, None], class_means(x[rest], y[rest]))[0, y[i]]
    v = (head.context.log_beta.exp() * total).softmax(0)
    want = (log_p(query, prototypes).exp() @ v).log()

    got = head.details(support, labels, query, support_view=view, query_labels=query_labels)
    assert_close(got.v, v.expand(3, C))
    assert_close(got.scores, want)
    weights = list(head.parameters())
    want_grads = torch.autograd.grad(F.nll_loss(want, query_labels), weights)
    assert_close(torch.autograd.grad(got.loss, weights), want_grads)


def test_paper_preset_is_equations_7_to_10(episode):
    head, (support, labels, query, query_labels) = build("paper"), episode
    prototypes = class_means(support, labels)
    kappa_query, kappa_key = head.kappa(query).softmax(-1), head.kappa(prototypes).softmax(-1)
    joint = (kappa_query[:, None] * kappa_key * cosines(head, query, prototypes)).exp()
    v = head.context.classifier(triplet_hidden(head, support, labels).sum(0)).softmax(0)
    p = joint / joint.sum((1, 2), keepdim=True) @ v

    got = head.details(support, labels, query, query_labels=query_labels)
    assert_close(got.loss, F.nll_loss(p.log(), query_labels))
    assert_close(got.scores.exp(), p / p.sum(1, keepdim=True))
    assert_close((got.kappa_query, got.kappa_key), (kappa_query, kappa_key))


def test_one_vs_rest_context_with_mean_pooling(episode):
    head, (support, labels, query, _) = build("one-vs-rest"), episode
    net = head.context
    pooled = [net.inner(triplet_hidden(head, support, (labels == n).long())) for n in range(3)]
    v = net.classifier(net.outer(torch.stack([part.mean(0) for part in pooled]))).softmax(-1)
    assert_close(head.details(support, labels, query).v, v)


def test_rescaled_kappa_starts_out_neutral(episode):
    with_kappa = LeadNetHead(DIM, C, kappa=True).double().eval()
    without = LeadNetHead(DIM, C).double().eval()
    without.load_state_dict(with_kappa.state_dict(), strict=False)
    assert_close(with_kappa(*episode[:3]), without(*episode[:3]))


def test_protonet(episode):
    head, (support, labels, query, _) = build("protonet-mapped"), episode
    weight = head.maps.weight[:, 0]
    distances = torch.cdist(query @ weight, class_means(support, labels) @ weight).square()
    assert_close(head(support, labels, query), (-distances / head.temperature).log_softmax(1))


@pytest.mark.parametrize("name", ["default", "one-vs-rest"])
def test_omega_on_the_context(name, episode):
    head, base = build(name), torch.tensor([2, 0, 1])
    plain, log_v = head.loss(*episode), head.details(*episode[:3]).v.log()
    balance = head.config["balance"]
    assert_close(head.loss(*episode, base_classes=base), plain + balance * F.nll_loss(log_v, base))
    one = head.loss(*episode, task_attribute=torch.tensor(1))
    assert_close(one, plain - balance * log_v[:, 1].mean())


def test_omega_on_kappa_leaves_out_absent_classes(episode):
    head, base = build("authors"), torch.tensor([2, 0, 1])
    details = head.details(*episode[:3])
    log_kappa = torch.cat([details.kappa_key, details.kappa_query]).log()
    want = head.loss(*episode) + 1e-3 * F.nll_loss(log_kappa, torch.cat([base, base[episode[3]]]))
    assert_close(head.loss(*episode, base_classes=base), want, rtol=1e-12, atol=0)
    padded = head.loss(*episode, base_classes=F.pad(base, (0, 1), value=-1), n_way=4)
    assert_close(padded, want, rtol=1e-12, atol=0)


def test_spaces_are_the_maps():
    x, linear, diagonal = rows(2, 4), build("default"), build("authors")
    assert_close(linear.spaces(x), torch.einsum("brd,dce->brce", x, linear.maps.weight))
    scale = 1 + diagonal.maps.scale_offset
    assert_close(diagonal.spaces(x), x[..., None, :] * scale + diagonal.maps.shift)
    assert_close(build("protonet").spaces(x), x[..., None, :])


@pytest.mark.parametrize("training", [False, True])
def test_default_head_ignores_offset_and_scale(episode, training):
    head, (support, labels, query, _) = build("default"), episode
    offset, scores = 50 * rows(1), []
    for shift, scale in ((0, 1), (offset, 9)):
        torch.manual_seed(0)
        scores.append(head.train(training)(scale * support + shift, labels, scale * query + shift))
    assert_close(*scores)
