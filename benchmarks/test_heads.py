"""Whole heads, as users call them, beside the same heads in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from leadnet_ext import nn, ops
from leadnet_ext.interop import authors_key
from leadnet_ext.nn import LeadNetHead

from . import baselines, plain_heads
from .shapes import Cost, Shape, sweep
from .timing import MODES


def episodes(device, s):
    """Support, labels, queries and their labels: clustered features that take gradients."""
    centres, parts = torch.randn(s.B, s.N, s.D), []
    for size in (s.M, s.Q):
        labels = torch.arange(size) % s.N
        rows = 0.5 * centres[:, labels] + torch.randn(s.B, size, s.D)
        parts += [rows.relu().to(device, s.dtype).requires_grad_(), labels.to(device)]
    return parts


def authors_state(head):
    return {authors_key(name): value for name, value in head.named_parameters()}


def head_cost(s):
    rows = s.B * (s.M + s.Q)
    products = rows * s.C * s.E * (s.D + s.N) * (20 if s.dtype == torch.bfloat16 else 1)
    return Cost(products, rows * (s.C * (3 * s.N + 4 * s.E) + 2 * s.D) + s.C * s.D * s.E)


def compare_losses(compare, device, s, mode, name, head, tuned=None, literal=None):
    """The forward is in eval mode. With no `tuned` form, the head runs on the ops' twins."""
    support, labels, query, answers = episodes(device, s)
    head.to(device, s.dtype).eval()
    keywords = {} if isinstance(head, nn.MixedAttributeHead) else {"n_way": s.N}
    if isinstance(head, nn.AverageHead | nn.RidgeHead):
        keywords, (labels, answers) = {}, (torch.randn(s.B, n).to(query) for n in (s.M, s.Q))

    def fused(support, query):
        return head.loss(support, labels, query, answers, **keywords)

    def plain(loss):
        return loss and (lambda support, query: loss(head, support, labels, query, answers, s.N))

    for form in filter(None, map(plain, (tuned, literal))) if s.dtype == torch.float32 else ():
        torch.testing.assert_close(
            form(support, query), fused(support, query), rtol=2e-3, atol=2e-3
        )
    head.train(mode != "forward")
    used = torch.autograd.grad(fused(support, query), [*head.parameters()], allow_unused=True)
    compare(
        name,
        [support, query],
        fused,
        [plain(tuned)] if tuned else [],
        weights=[p for p, grad in zip(head.parameters(), used, strict=True) if grad is not None],
        tolerance=None,
        literal=plain(literal),
        reference=None if tuned else ops.use_reference()(fused),
        compiles_ours=bool(tuned) and not s.drawn,
    )


@pytest.mark.parametrize("mode", MODES)
@sweep(
    "BQNKCDE",
    head_cost,
    Shape(8, 75, 5, 4, 512),
    Shape(1, 75, 5, 2, 64),
    Shape(4, 300, 20, 16, 256),
)
def test_default_head(compare, device, shape, mode):
    s, tuned = shape, plain_heads.tuned_default_loss
    fits = s.B * s.C < 1000 and Cost(0, 2 * s.B * (s.Q + s.M) * s.N * s.C * s.E).within(2)
    literal = plain_heads.literal_default_loss if fits else None
    head = LeadNetHead(s.D, s.C, map_dim=s.E)
    compare_losses(compare, device, s, mode, "default head", head, tuned, literal)


@pytest.mark.parametrize("mode", MODES)
@sweep("BQNKD", lambda s: head_cost(s._replace(C=1, E=1, D=s.D * (1 + s.N // 100))))
def test_protonet_head(compare, device, shape, mode):
    head, tuned = nn.ProtoNetHead(shape.D), plain_heads.tuned_protonet_loss
    compare_losses(compare, device, shape, mode, "ProtoNet head", head, tuned)


def slow_head_cost(s):
    """Heads that pair each query with each support row, or pool triplets."""
    products, elements = head_cost(s._replace(N=s.M))
    wide = s.B * (s.M + s.Q) * s.D**2 * (200 if s.dtype == torch.bfloat16 else 10)
    return Cost(products + wide, elements + s.B * s.M**2 * (s.M + s.K * s.D) + 10 * s.D**2)


OTHER_HEADS = {
    "paper": lambda s: LeadNetHead.paper(s.D, s.C, map_dim=s.E),
    "mixed": lambda s: nn.MixedAttributeHead(s.D, s.C, s.N, map_dim=s.E),
    "average": lambda s: nn.AverageHead(s.D, s.C, map_dim=s.E),
    "ridge": lambda s: nn.RidgeHead(s.D, s.C),  # on torch.linalg, so the same either way
}


@pytest.mark.full
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", OTHER_HEADS)
@sweep("BQNKCDE", slow_head_cost)
def test_other_heads(compare, device, shape, mode, kind):
    compare_losses(compare, device, shape, mode, f"{kind} head", OTHER_HEADS[kind](shape))


@pytest.mark.parametrize("n_shot", [1, 5])
def test_authors_training_step(timed, device, n_shot):
    head = LeadNetHead.authors(640, 64).to(device)
    support, labels, query, query_labels = episodes(device, Shape(D=640, K=n_shot))
    support, query = (rows[0].detach().requires_grad_() for rows in (support, query))
    view = (support + 0.5 * torch.randn_like(support)).detach() if n_shot == 1 else None
    state, leaves = authors_state(head), [support, query, *head.parameters()]

    def fused():
        loss = head.loss(support, labels, query, query_labels, support_view=view, n_way=5)
        return torch.autograd.grad(loss, leaves)

    def literal():
        logits = baselines.literal_authors_head(state, support, labels, query, view, dropout_p=0.5)
        return torch.autograd.grad(F.cross_entropy(logits, query_labels), leaves)

    names = {"op": f"authors head, {n_shot}-shot", "shape": "5-way C=64 D=640"}
    timed({"fused": fused, "literal": literal}, **names, mode="training step", capture=["fused"])


@torch.no_grad()
def test_authors_evaluation(timed, device):
    """Per episode of a 10,000-episode test on 12,000 rows, with its share of `encode`."""
    head, batch = LeadNetHead.authors(640, 64).to(device).eval(), 50
    features = episodes(device, Shape(N=20, K=600, D=640))[0][0]
    labels = torch.arange(5, device=device).repeat(5)
    classes = torch.rand(batch, 20).argsort()[:, None, :5]
    rows = (20 * torch.rand(batch, 600, 5).argsort(1)[:, :20] + classes).flatten(1).to(device)
    support, query, state = rows[:, :25], rows[:, 25:], authors_state(head)
    encoded = head.encode(features)

    def fused():
        head.encode(features[: len(features) * batch // 10_000])
        return head(encoded[support], labels, encoded[query], n_way=5)

    def literal():
        return baselines.literal_authors_head(
            state, features[support[0]], labels, features[query[0]]
        )

    timed(
        {"fused": fused, "literal": literal},
        op="authors head",
        mode="evaluation, per episode",
        shape="5-way 5-shot C=64 D=640",
        capture=["fused"],
        per={"fused": batch},
    )


@pytest.mark.parametrize("mode", ["fit", "one query"])
@pytest.mark.parametrize("n_way", [100, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("preset", ["default", "authors"])
def test_support_set(timed, device, preset, n_way, mode):
    head = (LeadNetHead(640, 4) if preset == "default" else LeadNetHead.authors(640, 64)).to(device)
    labels = torch.arange(n_way).repeat_interleave(1 + torch.arange(n_way) % 9).to(device)
    support = torch.randn(len(labels), 640, device=device)
    fitted = None if mode == "fit" else head.fit(support, labels)
    timed(
        {"fused": lambda: head.fit(support, labels) if fitted is None else fitted(support[0])},
        op=f"support set, {preset} head",
        mode=mode,
        shape=f"{n_way} classes of 1 to 9 rows, D=640",
        rounds=2 if mode == "fit" else None,
    )
