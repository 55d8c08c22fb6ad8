"""Whole heads, as users call them, beside the same heads in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from leadnet_ext import ops
from leadnet_ext.interop import authors_key
from leadnet_ext.nn import LeadNetHead

from . import baselines

N_QUERY = 15


def episodes(device, dim, n_way, n_shot, batch=()):
    """Support, labels, queries and their labels: clustered features that take gradients."""
    centres = torch.randn(*batch, n_way, dim)
    parts = []
    for per_class in (n_shot, N_QUERY):
        labels = torch.arange(n_way).repeat(per_class)
        rows = 0.5 * centres[..., labels, :] + torch.randn(*batch, len(labels), dim)
        parts += [rows.relu().to(device).requires_grad_(), labels.to(device)]
    return parts


def authors_state(head):
    return {authors_key(name): value for name, value in head.named_parameters()}


@pytest.mark.parametrize("form", ["fused", "literal"])
@pytest.mark.parametrize("n_shot", [1, 5])
def test_authors_training_step(timed, device, n_shot, form):
    head = LeadNetHead.authors(640, 64).to(device)
    support, labels, query, query_labels = episodes(device, 640, 5, n_shot)
    view = (support + 0.5 * torch.randn_like(support)).detach() if n_shot == 1 else None
    state, leaves = authors_state(head), [support, query, *head.parameters()]

    def fused():
        return head.loss(support, labels, query, query_labels, support_view=view, n_way=5)

    def literal():
        logits = baselines.literal_authors_head(state, support, labels, query, view, dropout_p=0.5)
        return F.cross_entropy(logits, query_labels)

    loss = {"fused": fused, "literal": literal}[form]
    timed(
        lambda: torch.autograd.grad(loss(), leaves),
        op=f"authors head, {n_shot}-shot",
        mode="training step",
        shape="5-way C=64 D=640",
        form=form,
        capture=form == "fused",
    )


@pytest.mark.parametrize("form", ["fused", "literal"])
@torch.no_grad()
def test_authors_evaluation(timed, device, form):
    """Per episode of a 10,000-episode test on 12,000 rows, with its share of `encode`."""
    head, batch = LeadNetHead.authors(640, 64).to(device).eval(), 50
    features = episodes(device, 640, 20, 600)[0].detach()
    labels = torch.arange(5, device=device).repeat(5)
    classes = torch.rand(batch, 20).argsort()[:, None, :5]
    rows = (20 * torch.rand(batch, 600, 5).argsort(1)[:, :20] + classes).flatten(1).to(device)
    support, query, state = rows[:, :25], rows[:, 25:], authors_state(head)
    encoded = head.encode(features) if form == "fused" else None

    def fused():
        head.encode(features[: len(features) * batch // 10_000])
        return head(encoded[support], labels, encoded[query], n_way=5)

    def literal():
        return baselines.literal_authors_head(
            state, features[support[0]], labels, features[query[0]]
        )

    timed(
        {"fused": fused, "literal": literal}[form],
        op="authors head",
        mode="evaluation, per episode",
        shape="5-way 5-shot C=64 D=640",
        form=form,
        capture=form == "fused",
        per=batch if form == "fused" else 1,
    )


def tuned_default_loss(head, support, labels, query, query_labels, n_way):
    """The default head's loss, for balanced episodes only: one GEMM, then batched products."""
    n_rows, temperature = support.shape[-2], head.temperature
    rows = torch.cat([support, query], -2) - support.mean(-2, keepdim=True)
    rows = F.dropout(rows, head.options.input_dropout, head.training)
    mapped = (rows @ head.maps.weight.flatten(1)).unflatten(-1, head.maps.weight.shape[1:])
    mapped = (mapped - mapped[:, :n_rows].mean(1, keepdim=True)).transpose(1, 2)
    members = F.one_hot(labels, n_way).to(support.dtype)
    sums, unit = members.T @ mapped[:, :, :n_rows], F.normalize(mapped, dim=-1)
    z = unit @ F.normalize(sums, dim=-1).mT / temperature
    left_out = F.normalize(members @ sums - mapped[:, :, :n_rows], dim=-1)
    own = (unit[:, :, :n_rows] * left_out).sum(-1, keepdim=True) / temperature
    evidence = (own.where(members > 0, z[:, :, :n_rows]).log_softmax(-1) * members).sum((-2, -1))
    log_v = (head.context.log_beta.exp() * evidence).log_softmax(-1)
    scores = (z[:, :, n_rows:].log_softmax(-1) + log_v[..., None, None]).logsumexp(1)
    return F.nll_loss(scores.flatten(0, 1), query_labels.repeat(len(scores)))


@pytest.mark.parametrize("form", ["fused", "tuned", "reference"])
@pytest.mark.parametrize("mode", ["forward", "training step"])
@pytest.mark.parametrize(
    ("batch", "n_way", "n_attributes", "dim"), [(1, 5, 2, 64), (8, 5, 4, 512), (4, 20, 16, 256)]
)
def test_default_head(timed, device, batch, n_way, n_attributes, dim, mode, form):
    head = LeadNetHead(dim, n_attributes).to(device).eval()
    episode = episodes(device, dim, n_way, 5, [batch])
    leaves = [episode[0], episode[2], *head.parameters()]
    forms = {
        "fused": lambda: head.loss(*episode, n_way=n_way),
        "tuned": lambda: tuned_default_loss(head, *episode, n_way),
    }
    forms["reference"] = ops.use_reference()(forms["fused"])
    torch.testing.assert_close(forms["fused"](), forms["tuned"](), rtol=1e-3, atol=1e-3)
    head.train(mode != "forward")
    loss = forms[form]
    timed(
        torch.no_grad()(loss) if mode == "forward" else lambda: torch.autograd.grad(loss(), leaves),
        op="default head",
        mode=mode,
        shape=f"B={batch} {n_way}-way 5-shot C={n_attributes} D={dim}",
        form=form,
    )


@pytest.mark.parametrize("mode", ["fit", "one query"])
@pytest.mark.parametrize("n_way", [100, 1000])
@pytest.mark.parametrize("preset", ["default", "authors"])
def test_support_set(timed, device, preset, n_way, mode):
    head = (LeadNetHead(640, 4) if preset == "default" else LeadNetHead.authors(640, 64)).to(device)
    labels = torch.arange(n_way).repeat_interleave(1 + torch.arange(n_way) % 9).to(device)
    support = torch.randn(len(labels), 640, device=device)
    fitted = None if mode == "fit" else head.fit(support, labels)
    timed(
        lambda: head.fit(support, labels) if fitted is None else fitted(support[0]),
        op=f"support set, {preset} head",
        mode=mode,
        shape=f"{n_way} classes of 1 to 9 rows, D=640",
        rounds=1 if mode == "fit" else None,
        capture=False,
    )
