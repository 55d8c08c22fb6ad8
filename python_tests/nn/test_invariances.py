"""What holds for every head, whatever its options."""

import copy
import json
import pickle

import pytest
import torch
from torch.testing import assert_close

from leadnet_ext.nn import HEADS

from .conftest import build, rows


def gradients(head, loss):
    return torch.autograd.grad(loss, list(head.parameters()))


def test_scores_are_normalised_except_the_authors(head, episode):
    total = head(*episode[:3]).exp().sum(-1)
    assert torch.allclose(total, torch.ones_like(total)) == head.options.normalize


def test_row_order_and_label_values_only_permute_the_scores(head, episode):
    support, labels, query, query_labels = episode
    order, names = torch.randperm(8), torch.tensor([42, -7, 35], dtype=torch.int32)
    got = head.details(
        support[order], names[labels[order]], query, query_labels=names[query_labels]
    )
    assert got.classes.tolist() == [-7, 35, 42]
    assert_close(got.scores, head(support, labels, query)[:, [1, 2, 0]])
    assert_close(got.loss, head.loss(*episode))


def test_a_batch_is_its_episodes(head, episode):
    support, query = rows(2, 2, 8), rows(2, 2, 5)
    labels = torch.stack([episode[1].roll(i) * (i + 1) for i in range(4)]).view(2, 2, 8)
    assert_close(head(support, labels, query)[1, 0], head(support[1, 0], labels[1, 0], query[1, 0]))
    shared = head(support, episode[1], query, n_way=3)
    assert_close(shared[0, 1], head(support[0, 1], episode[1], query[0, 1]))


def test_queries_do_not_affect_each_other(head, episode):
    support, labels, query, _ = episode
    assert_close(head(support, labels, query[3:4]), head(support, labels, query)[3:4])
    assert head(support, labels, query[:0]).shape == (0, 3)


@pytest.mark.parametrize("n_way", [None, 3])
def test_masked_rows_may_hold_anything(head, episode, n_way):
    support, labels, query, query_labels = episode
    view, padding = support + 0.1 * rows(8), torch.full_like(support[:2], torch.nan)
    got = head.loss(
        torch.cat([padding, support]),
        torch.cat([torch.tensor([-1, 99]), labels]),
        query,
        query_labels,
        support_view=torch.cat([padding, view]),
        support_mask=torch.arange(10) >= 2,
        n_way=n_way,
    )
    want = head.loss(*episode, support_view=view)
    assert_close((got, gradients(head, got)), (want, gradients(head, want)))


def test_an_absent_class_scores_minus_infinity(head, episode):
    support, labels, query, query_labels = episode
    got = head.details(support, labels + 1, query, query_labels=query_labels + 1, n_way=4)
    assert got.scores[:, 0].isneginf().all()
    assert_close(got.scores[:, 1:], head(support, labels, query))
    assert_close(gradients(head, got.loss), gradients(head, head.loss(*episode)))
    nothing = torch.zeros(8, dtype=torch.bool)
    assert head(support, labels, query, support_mask=nothing, n_way=3).isneginf().all()


@pytest.mark.parametrize("labels", [[5], [5, 5, 5], [0, 1], [0, 1, 2, 3]])
@pytest.mark.parametrize("with_view", [False, True])
def test_one_class_and_one_shot(head, labels, with_view):
    labels, support = torch.tensor(labels), rows(len(labels)).requires_grad_()
    view = support + 0.1 * rows(len(labels)) if with_view else None
    got = head.details(support, labels, support.detach(), support_view=view, query_labels=labels)
    got.loss.backward()
    assert got.scores.isfinite().all()
    assert all(value.grad.abs().max() < 1e4 for value in (support, *head.parameters()))
    assert_close(got.v.sum(-1), torch.ones_like(got.v[:, 0]))
    if head.options.normalize and len(labels.unique()) == 1:
        assert_close(got.scores, torch.zeros_like(got.scores))


def test_one_shot_evidence_comes_only_from_a_view():
    head, support, labels = build("default"), rows(4), torch.arange(4)
    alone = head.details(support, labels, support)
    assert alone.scores.argmax(-1).tolist() == labels.tolist()
    assert_close(alone.v, torch.full_like(alone.v, 1 / 3))
    assert head.details(support, labels, support, support_view=support + rows(4)).v.std() > 0.01


def test_a_view_changes_only_the_context(head, episode):
    alone = head.details(*episode[:3])
    viewed = head.details(*episode[:3], support_view=rows(8))
    assert torch.equal(alone.scores, viewed.scores) != head.uses_view
    assert_close(viewed.kappa_key, alone.kappa_key)


@pytest.mark.parametrize("side", [0, 2])
def test_nan_rows_show_in_the_loss(head, episode, side):
    episode[side][3, 1] = torch.nan
    assert head.loss(*episode).isnan()


def test_encoded_rows_stand_for_their_features(head, episode):
    features, views = rows(20), rows(20)
    support, query = torch.randint(1, 20, (3, 8)), torch.randint(1, 20, (3, 5))
    mask = torch.arange(8) != 1

    def details(x, view):
        keywords = {"support_view": view[support], "support_mask": mask, "query_labels": episode[3]}
        result = head.details(x[support], episode[1], x[query], **keywords)
        return tuple(result), gradients(head, result.loss)

    assert_close(details(head.encode(features), head.encode(views)), details(features, views))


def test_copies_give_the_same_scores(head, episode):
    rebuilt = HEADS[head.kind](**json.loads(json.dumps(head.config))).double().eval()
    rebuilt.load_state_dict(head.state_dict())
    want = head(*episode[:3])
    for other in (rebuilt, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert torch.equal(other(*episode[:3]), want)


def test_functional_call_uses_only_the_given_weights(head, episode):
    before, other = head(*episode[:3]), copy.deepcopy(head)
    weights = {name: value * 1.5 for name, value in head.named_parameters()}
    other.load_state_dict(weights)
    assert_close(torch.func.functional_call(head, weights, episode[:3]), other(*episode[:3]))
    assert torch.equal(head(*episode[:3]), before)


def test_meta_gradient_equals_finite_differences(head, episode):
    support, labels, query, query_labels = episode
    weights = dict(head.named_parameters())
    direction = {name: torch.randn_like(value) for name, value in weights.items()}

    def loss(values, x):
        scores = torch.func.functional_call(head, values, (support, labels, x))
        return torch.nn.functional.cross_entropy(scores, query_labels)

    def after_one_step(t):
        start = {name: weights[name] + t * direction[name] for name in weights}
        grads = torch.autograd.grad(loss(start, query), list(start.values()), create_graph=True)
        adapted = {name: start[name] - 0.01 * g for name, g in zip(start, grads, strict=True)}
        return loss(adapted, query.flip(1))

    assert torch.autograd.gradcheck(
        after_one_step, torch.zeros((), dtype=torch.float64).requires_grad_()
    )


def test_dropout_acts_only_in_training_and_follows_the_seed(head, episode):
    quiet, drops = head(*episode[:3]), head.options.input_dropout + head.options.map_dropout > 0
    noisy = []
    for _ in range(2):
        torch.manual_seed(5)
        noisy.append(head.train()(*episode[:3]))
    assert torch.equal(*noisy) and torch.equal(noisy[0], quiet) != drops


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_features(head, episode, dtype):
    head, (support, labels, query, query_labels) = head.float(), episode
    support, query = support.to(dtype), query.to(dtype)
    want = head(support.float(), labels, query.float())
    assert_close(head(support, labels, query).float(), want, rtol=0.05, atol=0.1)
    with torch.autocast("cpu", dtype):
        got = head.details(support, labels, query, query_labels=query_labels, n_way=3)
    assert got.scores.dtype == got.loss.dtype == torch.float32
    assert_close(got.scores.softmax(-1), want.softmax(-1), rtol=0, atol=0.05)
    assert all(grad.isfinite().all() for grad in gradients(head, got.loss))
