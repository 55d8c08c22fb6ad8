"""What the swap in each of examples/ gains, on the part that it replaces."""

import pytest
import torch
import torch.nn.functional as F

from examples import maml, own_protonet


def cdist_logits(support, labels, query, n_way):
    """Faster than the example's plain form, though it loses digits on features with an offset."""
    members = F.one_hot(labels, n_way).to(support.dtype)
    return -torch.cdist(query, members.mT @ support / members.sum(-2).unsqueeze(-1)).square()


@pytest.mark.parametrize(("n_way", "dim"), [(5, 64), (5, 640), (30, 1600)])
def test_own_protonet(timed, device, n_way, dim):
    shots, queries = (torch.arange(n_way, device=device).repeat(k) for k in (5, 15))
    rows = [torch.randn(len(y), dim, device=device, requires_grad=True) for y in (shots, queries)]

    def step(logits):
        return lambda: torch.autograd.grad(
            F.cross_entropy(logits(rows[0], shots, rows[1], n_way), queries), rows
        )

    forms = {"fused": step(own_protonet.fused_logits), "plain": step(own_protonet.plain_logits)}
    forms["cdist"] = step(cdist_logits)
    shape = f"{n_way}-way 5-shot D={dim}"
    timed(forms, op="example: own ProtoNet", mode="training step", shape=shape, capture=forms)


@pytest.mark.parametrize("order", ["first order", "second order"])
@pytest.mark.parametrize(("n_attributes", "dim"), [(8, 64), (64, 640)])
def test_maml(timed, device, n_attributes, dim, order):
    scale = (1 + 0.1 * torch.randn(n_attributes, dim, device=device)).requires_grad_()
    task = [part.to(device) for part in maml.random_task(dim, 5)]

    def step(logits):
        return lambda: maml.meta_gradient(logits, scale, task, order == "second order")

    forms = {"fused": step(maml.fused_logits), "plain": step(maml.plain_logits)}
    timed(forms, op="example: MAML", mode=order, shape=f"5-way 5-shot C={n_attributes} D={dim}")


@pytest.mark.parametrize("n_way", [5, 50])
@torch.no_grad()
def test_easyfsl(timed, device, n_way):
    example = pytest.importorskip("examples.with_easyfsl", exc_type=ModuleNotFoundError)
    support, labels, query = (x.to(device) for x in next(iter(example.tasks(640, n_way, 1)))[:3])

    def task(make):
        classifier = make(640).to(device).eval()
        return lambda: (classifier.process_support_set(support, labels), classifier(query))

    forms = {"fused": task(example.fused_classifier), "plain": task(example.plain_classifier)}
    timed(forms, op="example: easyfsl", mode="one task", shape=f"{n_way}-way 5-shot D=640")


@pytest.mark.parametrize("swapped", ["miner", "loss"])
@pytest.mark.parametrize("n_rows", [128, 512])
def test_metric_learning(timed, device, n_rows, swapped):
    example = pytest.importorskip("examples.with_metric_learning", exc_type=ModuleNotFoundError)
    embeddings = torch.randn(n_rows, 128, device=device, requires_grad=True)
    labels = torch.arange(n_rows, device=device) // 8

    def step(criterion):
        return lambda: torch.autograd.grad(criterion(embeddings, labels), embeddings)

    timed(
        {"fused": step(getattr(example, f"fused_{swapped}")()), "plain": step(example.plain())},
        op=f"example: metric learning, {swapped} swapped",
        mode="training step",
        shape=f"M={n_rows} D=128",
    )
