"""What every op promises about dtypes, layouts and values."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from leadnet_ext import ops, reference

from .cases import CASES, assert_matches_reference, cotangent

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
ROWS = {"query", "key", "support", "embeddings"}


def test_every_op_has_a_twin_and_a_case():
    assert set(ops.__all__) - {"use_reference"} == set(reference.__all__)
    for name in reference.__all__:
        assert inspect.signature(getattr(ops, name)) == inspect.signature(getattr(reference, name))
    fused = {
        name for name in reference.__all__ if getattr(ops, name) is not getattr(reference, name)
    }
    assert fused == {call.op for call in CASES.values()}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(call, dtype):
    call = call.to(dtype=dtype)
    assert_matches_reference(call)
    results = call.results()
    assert {x.dtype for x in results.values() if x.is_floating_point()} <= {dtype}
    assert results["output 0"].dtype == call.outputs(reference)[0].dtype


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_mixed_dtypes_promote(call, wide):
    narrow = {name: x.bfloat16() for name, x in call.floats.items() if name in ROWS}
    assert_matches_reference(call.to(dtype=wide).updated(**narrow))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_half_features_and_float32_maps(smooth, device, half):
    narrow = {name: x.to(half) for name, x in smooth.floats.items() if name in ROWS}
    call = smooth.to(dtype=torch.float32).updated(**narrow).leaves()
    expected = call.to(dtype=torch.float64).results(reference)
    with torch.autocast(device.type, half):
        out = call.outputs()[0]
        assert out.dtype == call.outputs(reference)[0].dtype == torch.float32
    out.backward(cotangent(out))
    precision = 3e-2 if "weight" in call.arguments else 1e-5  # only a GEMM is done in half
    assert_close(out.double(), expected["output 0"], atol=precision, rtol=precision)
    for name, x in call.inputs.items():
        assert (x.grad - expected[name]).norm() <= 5e-2 * expected[name].norm()


def transposed(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def by_column(x):
    return x.mT.contiguous().mT if x.dim() > 1 else x


def sliced(x):
    """Every other element of a buffer of NaN, off any alignment."""
    wide = x.new_full((*x.shape, 2), torch.nan if x.is_floating_point() else 1)
    wide[..., 1] = x
    return wide[..., 1]


def unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def expanded(x):
    return x[:1].expand(x.shape) if x.dim() > 2 else x


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [transposed, by_column, sliced, unaligned, expanded])
def test_strided_inputs(call, layout, dtype):
    assert_matches_reference(call.to(dtype=dtype).map(layout))


@pytest.mark.parametrize("layout", [transposed, sliced, lambda g: g.sum().expand(g.shape)])
def test_strided_incoming_gradient(smooth, layout):
    inputs, out = [*smooth.inputs.values()], smooth.outputs()[0]
    grad = layout(cotangent(out))
    assert_close(
        torch.autograd.grad(out, inputs, grad, retain_graph=True),
        torch.autograd.grad(smooth.outputs(reference)[0], inputs, grad.contiguous()),
    )


def test_each_gradient_alone(smooth):
    expected = smooth.results()
    for name, x in smooth.inputs.items():
        out = smooth.map(torch.detach).updated(**{name: x}).outputs()[0]
        assert_close(torch.autograd.grad(out, x, cotangent(out))[0], expected[name])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(call, mode):
    expected = call.leaves().outputs()
    with mode():
        assert_close(call.map(torch.clone).leaves().outputs(), expected)


def test_inputs_stay_unchanged_and_the_result_may_be_changed_in_place(smooth):
    before, expected = smooth.map(torch.clone), smooth.results()
    out = smooth.outputs()[0]
    out *= 2
    out.backward(cotangent(out))
    assert_close(smooth.floats, before.floats, rtol=0, atol=0)
    for name, x in smooth.inputs.items():
        assert_close(x.grad, 2 * expected[name])


def test_the_same_call_gives_the_same_bits(call):
    call = call.to(dtype=torch.float32)
    assert_close(call.results(), call.results(), rtol=0, atol=0)


@pytest.mark.slow
def test_calls_from_several_threads(call):
    call = call.updated(dropout_p=0.0) if "dropout_p" in call.arguments else call
    expected = call.results()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: call.results(), range(8)):
            assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows(smooth, value):
    for name in ROWS & set(smooth.floats):
        rows = smooth.floats[name].detach().clone()
        rows.view(-1)[0] = value
        call = smooth.updated(**{name: rows})
        out = call.outputs()[0]
        saturates = call.op == "pair_gate" and value == torch.inf
        assert saturates or not out.isfinite().all(), name
        assert torch.equal(out.isfinite(), call.outputs(reference)[0].isfinite()), name


def test_nan_in_any_operand_gives_nan(smooth):
    for name, x in smooth.floats.items():
        assert smooth.updated(**{name: x * torch.nan}).outputs()[0].isnan().any(), name


@pytest.mark.parametrize("change", ["duplicate", "zero", "huge"])
def test_special_rows(smooth, change):
    special = {}
    for name in ROWS & set(smooth.floats):
        rows = smooth.floats[name].detach().clone()
        first = rows if rows.dim() == 2 else rows[0]
        first[1] = {"duplicate": first[0], "zero": 0, "huge": first[1] * 1e15}[change]
        special[name] = rows
    call = smooth.updated(**special)
    if change == "zero" and "shift" in call.arguments:
        call = call.updated(shift=call.arguments["shift"] * 0)
    # Rounding alone decides these: all triplets of a zero row tie, and so do a huge query's keys.
    ties = change == "zero" and "embeddings" in special
    if ties or (change == "huge" and call.arguments.get("metric") == "sqeuclidean"):
        assert all(x.isfinite().all() for x in call.results().values())
    else:
        assert_matches_reference(call)


@pytest.mark.parametrize(("q", "n"), [(3, 3), (1, 20)])
def test_rows_whose_norm_overflows_give_no_nan(device, q, n):
    query, key = (torch.randn(rows, 8, device=device) * 1e30 for rows in (q, n))
    call = CASES["protonet"].updated(query=query, key=key, metric="cosine")
    assert_close(call.results(), call.results(reference))


@pytest.mark.parametrize("size", [2, 5, 3, 4, 9, 6, 10], ids=list("BQNCDEM"))
def test_an_empty_axis(call, size):
    def emptied(x):
        return x[tuple(slice(0 if length == size else None) for length in x.shape)]

    empty = call.map(emptied)
    if call.op == "leave_one_out" and size == 3:  # with no classes, no label is valid
        empty = empty.updated(mask=empty.arguments["mask"] & False)
    assert_matches_reference(empty)


def test_two_batch_axes(call):
    batched = {
        k: v for k, v in call.arguments.items() if torch.is_tensor(v) and v.shape[:1] == (2,)
    }
    stacked = {
        name: x[None] if name == "bias" else torch.stack([x, x.flip(0), x])
        for name, x in batched.items()
    }
    assert_matches_reference(call.updated(**stacked))


def test_meta_tensors_give_shapes(smooth):
    for found, expected in zip(smooth.to("meta").outputs(), smooth.outputs(), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
