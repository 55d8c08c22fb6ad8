"""One table of calls, which every test of a promise runs through, and the means to run them."""

from dataclasses import dataclass, replace

import torch

from leadnet_ext import ops, reference


@dataclass(frozen=True)
class Call:
    """An op's name and its arguments, all by keyword."""

    op: str
    arguments: dict

    @property
    def floats(self):
        items = self.arguments.items()
        return {k: v for k, v in items if torch.is_tensor(v) and v.is_floating_point()}

    @property
    def inputs(self):
        """The tensors that get a gradient."""
        if self.op.startswith("mine"):
            return {}
        chooses = "embeddings" if self.op == "triplet_pool" else None
        return {name: x for name, x in self.floats.items() if name != chooses}

    def updated(self, **arguments):
        return replace(self, arguments=self.arguments | arguments)

    def map(self, fn):
        items = self.arguments.items()
        return self.updated(**{k: fn(v) for k, v in items if torch.is_tensor(v)})

    def to(self, device=None, dtype=None):
        return self.map(lambda x: x.to(device, dtype if x.is_floating_point() else None))

    def leaves(self):
        return self.updated(**{k: v.detach().requires_grad_() for k, v in self.inputs.items()})

    def outputs(self, module=ops, seeded=True):
        if seeded:
            torch.manual_seed(1)
        out = getattr(module, self.op)(**self.arguments)
        return out if isinstance(out, tuple) else (out,)

    def function(self, module=ops, seeded=True):
        """The first output as a function of `inputs`."""
        names = list(self.inputs)

        def fn(*inputs):
            return self.updated(**dict(zip(names, inputs, strict=True))).outputs(module, seeded)[0]

        return fn

    def results(self, module=ops):
        """Every output and gradient, by name."""
        call = self.leaves()
        outputs = call.outputs(module)
        found = {f"output {i}": out.detach() for i, out in enumerate(outputs)}
        if call.inputs:
            grads = torch.autograd.grad(outputs[0], [*call.inputs.values()], cotangent(outputs[0]))
            found |= dict(zip(call.inputs, grads, strict=True))
        return found


def cotangent(out):
    """A fixed gradient for `out`, exact in every dtype."""
    values = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    return values.bfloat16().half().to(out)


def assert_matches_reference(call, tolerance=None, module=ops):
    """Outputs and gradients equal the float64 reference's, relative to each one's largest value."""
    expected = call.to(dtype=torch.float64).results(reference)
    for name, value in call.results(module).items():
        if not value.is_floating_point():
            torch.testing.assert_close(value, expected[name])
            continue
        finite = expected[name][expected[name].isfinite()]
        size = max(1.0, finite.abs().max().item()) if finite.numel() else 1.0
        bound = tolerance or {8: 1e-11, 4: 5e-5, 2: 2e-2}[value.itemsize]
        torch.testing.assert_close(
            value.double(), expected[name], rtol=0, atol=bound * size,
            msg=lambda text, name=name: f"{name} of {describe(call)}: {text}",
        )  # fmt: skip


def describe(call):
    items = call.arguments.items()
    return call.op, {k: list(v.shape) if torch.is_tensor(v) else v for k, v in items}


def _table():
    generator = torch.Generator().manual_seed(3)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    b, q, n, c, d, e, m = 2, 5, 3, 4, 9, 6, 10
    rows = {"query": normal(b, q, d), "key": normal(b, n, d)}
    mapped = {"query": normal(b, q, c, e), "key": normal(b, n, c, e), "shift": normal(c, e)}
    diagonal = rows | {"scale": normal(c, d), "shift": normal(c, d)}
    linear = rows | {"weight": normal(c, d, e) / 3, "shift": normal(c, e)}
    scores = {
        "kappa_query": normal(b, q, c).softmax(-1),
        "kappa_key": normal(b, n, c).softmax(-1),
        "bias": normal(b, 1, n, c),
        "tau": normal(b, q, n).sigmoid(),
        "log_context": normal(c).log_softmax(-1),
        "temperature": torch.tensor(0.5, dtype=torch.float64),
    }
    labels = torch.tensor([2, 0, 1, 1, 0, 2, 2, 0, 1, 2])
    mask = torch.arange(b * m).view(b, m) % 7 != 3
    batch = {"embeddings": normal(m, d), "labels": labels}
    refs = {"ref_embeddings": normal(7, d), "ref_labels": labels[:7].clone()}
    pool = {"embeddings": normal(b, m, d), "labels": labels}
    pool |= {name: normal(b, m, e) for name in ("anchor", "positive", "negative")}
    support = {"support": normal(b, m, d), "labels": labels}
    others = torch.Generator().manual_seed(4)
    shapes = {"similarity": (b, m, n, c), "support": (b, m, c, e), "prototypes": (b, n, c, e)}
    left_out = {k: torch.randn(s, generator=others, dtype=torch.float64) for k, s in shapes.items()}
    left_out |= {"count": torch.tensor([[3, 1, 4], [0, 2, 4]]), "labels": labels, "mask": mask}

    def other(*shape):
        return torch.randn(shape, generator=others, dtype=torch.float64)

    many = 13  # keys enough to take the lanes of a CPU kernel from three queries
    few_queries = {"query": rows["key"], "key": other(b, many, d), "scale": diagonal["scale"]}
    few_queries |= {"kappa_key": other(b, many, c).softmax(-1), "bias": other(b, 1, many, c)}
    return {
        "similarity": Call("attribute_similarity", diagonal),
        "mapped similarity": Call("mapped_similarity", mapped | {"metric": "projection"}),
        "protonet": Call("attribute_logits", rows | {"metric": "sqeuclidean"}),
        "diagonal": Call("attribute_logits", diagonal | scores),
        "few queries": Call("attribute_logits", few_queries | {"metric": "projection"}),
        "linear": Call("attribute_logits", linear | scores | {"fusion": "paper"}),
        "mapped": Call("mapped_logits", mapped | scores),
        "dropout": Call(
            "attribute_logits",
            diagonal | scores | {"fusion": "sum", "metric": "projection", "dropout_p": 0.25},
        ),
        "prototypes": Call("prototypes", support | {"n_way": 4, "mask": mask}),
        "left out": Call("leave_one_out", left_out | {"temperature": scores["temperature"]}),
        "loss": Call("triplet_loss", batch | {"margin": 0.5}),
        "cosine loss": Call("triplet_loss", batch | {"kind": "all", "distance": "cosine"}),
        "pool": Call("triplet_pool", pool),
        "one-vs-rest pool": Call("triplet_pool", pool | {"one_vs_rest": 3, "mask": mask}),
        "pair pool": Call(
            "pair_pool",
            {"query": rows["query"], "query_labels": labels[:q], "support": support["support"]}
            | {"support_labels": labels, "mask": mask},
        ),
        "gate": Call("pair_gate", rows | {"weight": normal(d) / 3, "bias": normal()}),
        "average": Call(
            "weighted_average",
            {"similarity": normal(b, q, n, c), "values": normal(b, n, e)}
            | {"bias": scores["bias"], "temperature": scores["temperature"]},
        ),
        "average of few": Call(
            "weighted_average",
            {"similarity": other(b, n, many, c), "values": other(b, many, e)}
            | {"bias": few_queries["bias"]},
        ),
        "mine": Call("mine_triplets", batch | refs),
        "mine distances": Call(
            "mine_triplets_from_distances", {"distances": normal(m, m).abs(), "labels": labels}
        ),
    }


CASES = _table()
DIFFERENTIABLE = [name for name, call in CASES.items() if call.inputs]
