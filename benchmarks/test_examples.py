"""What the swap in each of examples/ gains, on the part that it replaces."""

import pytest
import torch
import torch.nn.functional as F

from examples import maml, own_protonet


def cdist_logits(support, labels, query, n_way):
    """Faster than the example's plain form, though it loses digits on features with an offset."""
    members = F.one_hot(labels, n_way).to(support.dtype)
    return -torch.cdist(query, members.mT @ support / members.sum(-2).unsqueeze(-1)).square()


@pytest.mark.parametrize("form", ["fused", "plain", "cdist"])
@pytest.mark.parametrize(("n_way", "dim"), [(5, 64), (5, 640), (30, 1600)])
def test_own_protonet(timed, device, n_way, dim, form):
    logits = cdist_logits if form == "cdist" else getattr(own_protonet, f"{form}_logits")
    shots, queries = (torch.arange(n_way, device=device).repeat(k) for k in (5, 15))
    rows = [torch.randn(len(y), dim, device=device, requires_grad=True) for y in (shots, queries)]

    def step():
        loss = F.cross_entropy(logits(rows[0], shots, rows[1], n_way), queries)
        return torch.autograd.grad(loss, rows)

    shape = f"{n_way}-way 5-shot D={dim}"
    timed(step, op="example: own ProtoNet", mode="training step", shape=shape, form=form)


@pytest.mark.parametrize("form", ["fused", "plain"])
@pytest.mark.parametrize("order", ["first order", "second order"])
@pytest.mark.parametrize(("n_attributes", "dim"), [(8, 64), (64, 640)])
def test_maml(timed, device, n_attributes, dim, order, form):
    logits = getattr(maml, f"{form}_logits")
    scale = (1 + 0.1 * torch.randn(n_attributes, dim, device=device)).requires_grad_()
    task = [part.to(device) for part in maml.random_task(dim, 5)]
    timed(
        lambda: maml.meta_gradient(logits, scale, task, order == "second order"),
        op="example: MAML",
        mode=order,
        shape=f"5-way 5-shot C={n_attributes} D={dim}",
        form=form,
        capture=False,
    )


@pytest.mark.parametrize("form", ["fused", "plain"])
@pytest.mark.parametrize("n_way", [5, 50])
@torch.no_grad()
def test_easyfsl(timed, device, n_way, form):
    example = pytest.importorskip("examples.with_easyfsl", exc_type=ModuleNotFoundError)
    classifier = getattr(example, f"{form}_classifier")(640).to(device).eval()
    support, labels, query = (x.to(device) for x in next(iter(example.tasks(640, n_way, 1)))[:3])

    def task():
        classifier.process_support_set(support, labels)
        return classifier(query)

    shape = f"{n_way}-way 5-shot D=640"
    timed(task, op="example: easyfsl", mode="one task", shape=shape, form=form, capture=False)


@pytest.mark.parametrize("form", ["fused", "plain"])
@pytest.mark.parametrize("swapped", ["miner", "loss"])
@pytest.mark.parametrize("n_rows", [128, 512])
def test_metric_learning(timed, device, n_rows, swapped, form):
    example = pytest.importorskip("examples.with_metric_learning", exc_type=ModuleNotFoundError)
    criterion = example.plain() if form == "plain" else getattr(example, f"fused_{swapped}")()
    embeddings = torch.randn(n_rows, 128, device=device, requires_grad=True)
    labels = torch.arange(n_rows, device=device) // 8
    timed(
        lambda: torch.autograd.grad(criterion(embeddings, labels), embeddings),
        op=f"example: metric learning, {swapped} swapped",
        mode="training step",
        shape=f"M={n_rows} D=128",
        form=form,
        capture=False,
    )
