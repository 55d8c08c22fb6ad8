"""A gradient is right, of whatever order and however it is asked for."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from leadnet_ext import ops, reference

from .cases import cotangent


@pytest.mark.slow
def test_gradcheck(smooth):
    inputs = [*smooth.inputs.values()]
    assert torch.autograd.gradcheck(smooth.function(), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(smooth.function(), inputs, fast_mode=True)


def test_maml_meta_gradient(smooth):
    def meta_gradient(module):
        fn, start = smooth.function(module), [*smooth.inputs.values()]
        inner = torch.autograd.grad(fn(*start).sin().sum(), start, create_graph=True)
        adapted = [x - 1e-3 * g for x, g in zip(start, inner, strict=True)]
        return torch.autograd.grad(fn(*adapted).cos().sum(), start)

    assert_close(meta_gradient(ops), meta_gradient(reference))


def test_second_order_when_one_input_derives_from_another(device):
    rows = torch.randn(4, 6, dtype=torch.float64, device=device, requires_grad=True)

    def penalty_gradient(module):
        out = module.attribute_logits(rows, rows) + module.attribute_logits(rows, rows.exp())
        (grad,) = torch.autograd.grad(out.sin().sum(), rows, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), rows)

    assert_close(penalty_gradient(ops), penalty_gradient(reference))


def test_func_grad(smooth):
    fn, expected = smooth.function(), smooth.results()
    weights, positions = cotangent(expected["output 0"]), tuple(range(len(smooth.inputs)))
    found = torch.func.grad(lambda *x: (fn(*x) * weights).sum(), positions)(*smooth.inputs.values())
    assert_close(found, tuple(expected[name] for name in smooth.inputs))


def test_vmap(smooth):
    first, *others = smooth.inputs.values()
    stack, fn = torch.stack([first, first.flip(-1), first + 1]), smooth.function()
    found = torch.func.vmap(lambda x: fn(x, *others), randomness="same")(stack)
    assert_close(found, torch.stack([fn(x, *others) for x in stack]))


def test_forward_mode(smooth):
    expected, (name, x) = smooth.results(), next(iter(smooth.inputs.items()))
    direction = torch.randn_like(x)
    with torch.no_grad(), forward_ad.dual_level():
        out = smooth.updated(**{name: forward_ad.make_dual(x, direction)}).outputs()[0]
        tangent = forward_ad.unpack_dual(out).tangent
    assert_close((tangent * cotangent(tangent)).sum(), (expected[name] * direction).sum())


def test_batched_gradients(smooth):
    inputs, out = [*smooth.inputs.values()], smooth.outputs()[0]
    grad = cotangent(out)
    single = torch.autograd.grad(out, inputs, grad, retain_graph=True)
    both = torch.autograd.grad(out, inputs, torch.stack([grad, -grad]), is_grads_batched=True)
    assert_close(both, tuple(torch.stack([g, -g]) for g in single))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(smooth, reentrant):
    expected = smooth.results()
    torch.manual_seed(1)
    out = checkpoint(
        smooth.function(seeded=False), *smooth.inputs.values(), use_reentrant=reentrant
    )
    torch.rand(3, device=out.device)
    out.backward(cotangent(out))
    for name, x in smooth.inputs.items():
        assert_close(x.grad, expected[name])


def test_changing_an_input_before_backward_is_an_error(device):
    query = torch.randn(3, 4, device=device, requires_grad=True) + 0
    out = ops.attribute_logits(query, torch.randn(2, 4, device=device))
    query += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
