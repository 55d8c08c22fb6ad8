"""With `n_way`, a step reads no tensor's value on the host, so it can be compiled and captured."""

import pytest
import torch
from torch.testing import assert_close

from .conftest import build, rows


def step(head, support, labels, query, query_labels):
    view, mask = support.flip(-1), labels >= 0
    keywords = {"support_view": view, "support_mask": mask, "base_classes": labels[[0, 1, 3]]}
    return head.loss(support, labels, query, query_labels, n_way=3, **keywords)


@pytest.mark.parametrize("name", ["default", "authors"])
def test_compiles_to_one_graph_for_any_number_of_rows(name, episode):
    torch.compiler.reset()
    head, (_, labels, _, query_labels) = build(name), episode
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    larger = rows(16), labels.repeat(2), rows(10), query_labels.repeat(2)
    for arguments, stance in ((episode, "default"), (larger, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got, want = compiled(head, *arguments), step(head, *arguments)
        grads = [torch.autograd.grad(loss, list(head.parameters())) for loss in (got, want)]
        assert_close((got, grads[0]), (want, grads[1]))


def test_a_training_step_runs_on_tensors_without_values(head, episode):
    head = head.train().to("meta")
    step(head, *(part.to("meta") for part in episode)).backward()
    assert all(value.grad.shape == value.shape for value in head.parameters())


@pytest.mark.parametrize("name", ["default", "authors"])
def test_export(name, episode):
    head = build(name)
    exported = torch.export.export(head, episode[:3], {"n_way": 3}).module()
    arguments = rows(8), episode[1].flip(0), rows(5)
    assert_close(exported(*arguments, n_way=3), head(*arguments))


@pytest.mark.parametrize("name", ["default", "authors"])
def test_per_episode_gradients_by_vmap(name, episode):
    head, (_, labels, _, query_labels) = build(name), episode

    def loss(support, query):
        return head.loss(support, labels, query, query_labels, n_way=3)

    support, query = rows(2, 8).requires_grad_(), rows(2, 5)
    got = torch.func.vmap(torch.func.grad(loss))(support, query)
    assert_close(got, torch.autograd.grad(2 * loss(support, query), support)[0])


def test_the_prior_trains_in_one_graph(episode):
    torch.compiler.reset()
    head = build("prior").train()
    assert torch.compile(step, fullgraph=True, backend="eager")(head, *episode).isfinite()
