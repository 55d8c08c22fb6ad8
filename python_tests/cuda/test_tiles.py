"""Shapes that cross each boundary of the CUDA kernels' tiles and launch plans.

These are also the cases that `make gpu-check` runs under compute-sanitizer.
"""

import pytest
import torch

from leadnet_ext import ops, reference

from .conftest import SIMULATED

TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
F64, F32, F16, BF16 = TOLERANCE
TOO_LARGE = [pytest.mark.slow, pytest.mark.skipif(SIMULATED, reason="too large to simulate")]


class Inputs:
    """Seeded tensors, each with a float64 double for the reference."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.doubles = device, dtype, {}
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape, low=-1.0):
        values = low + (1 - low) * torch.rand(shape, generator=self.generator, dtype=F64)
        tensor = values.to(self.device, self.dtype).requires_grad_()
        self.doubles[tensor] = tensor.detach().double().requires_grad_()
        return tensor

    def labels(self, classes, *shape):
        return torch.randint(classes, shape, generator=self.generator).to(self.device)

    def double(self, value):
        return self.doubles.get(value, value) if torch.is_tensor(value) else value

    def assert_close(self, got, expected):
        size = expected.detach().abs().max().clamp_min(1e-3).item()
        torch.testing.assert_close(
            got.double(), expected, rtol=0, atol=TOLERANCE[self.dtype] * size
        )

    def check(self, name, *arguments, **options):
        """Compare an op's outputs and gradients with its twin's."""
        torch.manual_seed(0)
        got = getattr(ops, name)(*arguments, **options)
        torch.manual_seed(0)
        expected = getattr(reference, name)(
            *map(self.double, arguments), **{key: self.double(x) for key, x in options.items()}
        )
        if isinstance(got, tuple):
            assert torch.equal(got[1], expected[1])
            got, expected = got[0], expected[0]
        self.assert_close(got, expected)
        leaves, doubles = list(self.doubles), list(self.doubles.values())
        grad = self(*got.shape)
        for ours, theirs in zip(
            torch.autograd.grad(got, leaves, grad),
            torch.autograd.grad(expected, doubles, self.double(grad)),
            strict=True,
        ):
            self.assert_close(ours, theirs)


# (B, Q, N, C, D), maps, metric, fusion, dropout_p, dtype
SMALL = {
    "many-chunks": ((1, 9, 6, 2, 1100), "diagonal", "cosine", "paper", 0, F32),
    "many-doubles": ((2, 9, 6, 3, 283), "diagonal", "sqeuclidean", "sum", 0.3, F64),
    "many-halves": ((2, 17, 3, 5, 328), "diagonal", "cosine", "sum", 0.5, F16),
    "odd-halves": ((2, 3, 7, 2, 77), "mapped", "projection", "paper", 0, BF16),
    "query-slabs": ((2, 211, 3, 2, 12), "diagonal", "cosine", "per_attribute", 0, F32),
    "idle-warp": ((1, 97, 6, 1, 70), "none", "sqeuclidean", "paper", 0.2, F32),
    "key-tiles": ((2, 3, 88, 6, 8), "diagonal", "cosine", "per_attribute", 0.2, F32),
    "attributes": ((2, 5, 5, 70, 8), "diagonal", "projection", "per_attribute", 0, F64),
    "mapped-tiles": ((2, 43, 11, 5, 36), "mapped", "cosine", "per_attribute", 0.2, F32),
    "long-softmax": ((1, 2, 700, 1, 4), "none", "cosine", "per_attribute", 0, F32),
    "scratch-in-memory": ((2, 3, 90, 17, 2), "diagonal", "cosine", "paper", 0, F32),
    "episodes": ((70, 2, 2, 2, 4), "diagonal", "cosine", "sum", 0, F32),
}
LARGE = {
    "batch": ((64, 75, 5, 64, 640), "diagonal", "cosine", "per_attribute", 0, F32),
    "huge-batch": ((70_000, 3, 2, 2, 8), "mapped", "cosine", "paper", 0.1, F64),
    "gallery": ((1, 3000, 1000, 2, 64), "mapped", "cosine", "per_attribute", 0, F64),
}


@pytest.mark.parametrize(
    ("shape", "maps", "metric", "fusion", "dropout_p", "dtype"),
    [
        pytest.param(*case, id=name, marks=TOO_LARGE if name in LARGE else [])
        for name, case in (SMALL | LARGE).items()
    ],
)
def test_attribute_logits(cuda_kernels, shape, maps, metric, fusion, dropout_p, dtype):
    (b, q, n, c, d), new = shape, Inputs(cuda_kernels, dtype)
    row = (c, d) if maps == "mapped" else (d,)
    diagonal = {"diagonal": ("scale", "shift"), "mapped": ("shift",), "none": ()}[maps]
    new.check(
        "mapped_logits" if maps == "mapped" else "attribute_logits",
        new(b, q, *row),
        new(b, n, *row),
        **{name: new(c, d) for name in diagonal},
        kappa_query=new(b, q, c),
        kappa_key=new(b, n, c),
        bias=new(1, 1, n, 1),
        tau=new(b, q, n, low=0.2),
        log_context=new(b, 1, n, c),
        temperature=new(low=0.5),
        metric=metric,
        fusion=fusion,
        dropout_p=dropout_p,
    )


@pytest.mark.parametrize("axes", range(16))
def test_each_broadcast_of_the_bias(cuda_kernels, axes):
    new = Inputs(cuda_kernels, F64)
    shape = [size if axes >> axis & 1 else 1 for axis, size in enumerate((2, 7, 3, 2))]
    new.check(
        "attribute_logits",
        new(2, 7, 3),
        new(2, 3, 3),
        scale=new(2, 3),
        bias=new(*shape),
        fusion="sum",
    )


@pytest.mark.parametrize(
    ("rows", "width", "dtype"), [(600, 5, F32), (40, 264, BF16), (70, 67, F64)]
)
def test_prototypes(cuda_kernels, rows, width, dtype):
    new = Inputs(cuda_kernels, dtype)
    mask = new.labels(4, 2, rows) > 0
    new.check("prototypes", new(2, rows, width), new.labels(3, 2, rows), n_way=4, mask=mask)


@pytest.mark.parametrize(("rows", "refs", "classes"), [(2, 1100, 2), (300, 7, 3), (3, 140, 30)])
def test_mining(cuda_kernels, rows, refs, classes):
    new = Inputs(cuda_kernels, F32)
    arguments = new(rows, refs, low=0).detach(), new.labels(classes, rows)
    options = {"margin": 0.05, "ref_labels": new.labels(classes, refs)}
    got = torch.stack(ops.mine_triplets_from_distances(*arguments, **options))
    assert got.numel() > 0
    assert torch.equal(
        got, torch.stack(reference.mine_triplets_from_distances(*arguments, **options))
    )


@pytest.mark.parametrize(
    ("rows", "width", "classes", "dtype"),
    [
        (70, 69, 5, F64),
        (70, 70, 2, F32),
        (140, 3, 20, F64),
        pytest.param(1100, 8, 40, F64, marks=TOO_LARGE),
    ],
)
def test_triplet_loss(cuda_kernels, rows, width, classes, dtype):
    new = Inputs(cuda_kernels, dtype)
    # With this margin no gap is near a bound, so float32 and float64 mine the same triplets.
    options = {"margin": 3.0, "kind": "all"} if dtype == F32 else {}
    new.check("triplet_loss", new(rows, width), new.labels(classes, rows), **options)


@pytest.mark.parametrize(
    ("batch", "rows", "hidden", "one_vs_rest", "dtype"),
    [
        (1, 35, 5, 3, F64),
        (1, 35, 3, None, F64),
        (2, 9, 136, 3, BF16),
        (1, 7, 131, None, F32),
        (9, 10, 4, 3, F64),
        pytest.param(64, 25, 160, 3, F64, marks=TOO_LARGE),
    ],
)
def test_triplet_pool(cuda_kernels, batch, rows, hidden, one_vs_rest, dtype):
    new = Inputs(cuda_kernels, dtype)
    embeddings = Inputs(cuda_kernels, F64)(batch, rows, 6).detach()
    tables = [new(batch, rows, hidden) for _ in range(3)]
    labels, mask = new.labels(3, batch, rows), new.labels(12, batch, rows) > 0
    new.check("triplet_pool", embeddings, labels, *tables, one_vs_rest=one_vs_rest, mask=mask)


PAIRS = pytest.mark.parametrize(
    ("queries", "keys", "hidden", "dtype"), [(3, 270, 3, F64), (40, 6, 133, F32), (5, 9, 136, F16)]
)


@PAIRS
def test_pair_pool(cuda_kernels, queries, keys, hidden, dtype):
    new = Inputs(cuda_kernels, dtype)
    query, key = ((new(2, n, hidden), new.labels(3, 2, n)) for n in (queries, keys))
    new.check("pair_pool", *query, *key, mask=new.labels(5, 2, keys) > 0)


@PAIRS
def test_pair_gate(cuda_kernels, queries, keys, hidden, dtype):
    new = Inputs(cuda_kernels, dtype)
    new.check("pair_gate", new(2, queries, hidden), new(2, keys, hidden), new(hidden), new())


@pytest.mark.parametrize(
    ("queries", "keys", "values", "dtype"), [(190, 3, 2, F64), (2, 70, 9, F32), (4, 9, 8, BF16)]
)
def test_weighted_average(cuda_kernels, queries, keys, values, dtype):
    new = Inputs(cuda_kernels, dtype)
    options = {"bias": new(1, 1, keys, 1), "temperature": new(low=0.5)}
    new.check("weighted_average", new(2, queries, keys, 3), new(2, keys, values), **options)
