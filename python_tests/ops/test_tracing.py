"""torch.compile, torch.export and opcheck."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from leadnet_ext import ops

from .cases import CASES, cotangent

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Caller(torch.nn.Module):
    """A call whose tensors are the module's input."""

    def __init__(self, call):
        super().__init__()
        self.op = getattr(ops, call.op)
        self.options = {k: v for k, v in call.arguments.items() if not torch.is_tensor(v)}

    def forward(self, tensors):
        return self.op(**tensors, **self.options)


def tensors_of(arguments):
    return {k: v for k, v in arguments.items() if torch.is_tensor(v)}


class Through:
    """Stands in for the `ops` module, and sends every call to `fn`."""

    def __init__(self, fn):
        self.fn = fn

    def __getattr__(self, _):
        return lambda **arguments: self.fn(tensors_of(arguments))


def resized_call(call):
    """The same call with another number of queries or rows."""
    lengths = {5: 7, 10: 8}

    def resized(x):
        for axis, size in enumerate(x.shape):
            if size in lengths:
                x = x.index_select(axis, torch.arange(lengths[size], device=x.device) % size)
        return x

    return call.map(resized)


def test_full_graph_with_dynamic_shapes(call):
    compiled = torch.compile(Caller(call), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(call.results(Through(compiled)), call.results())
    other = resized_call(call)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(other.results(Through(compiled)), other.results())


def test_inductor(device):
    calls = [CASES[name].to(device, torch.float32).leaves() for name in ("diagonal", "loss")]
    calls += [CASES[name].to(device, torch.float32).leaves() for name in ("prototypes", "pool")]
    callers = [(Caller(call), tensors_of(call.arguments)) for call in calls]
    inputs = [x for call in calls for x in call.inputs.values()]

    def results():
        outputs = [caller(tensors) for caller, tensors in callers]
        return [out[0] if isinstance(out, tuple) else out for out in outputs]

    found, expected = torch.compile(results, fullgraph=True)(), results()
    grads = [cotangent(out) for out in expected]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(out, inputs, grads) for out in (found, expected)))


def test_export_keeps_values_and_gradients(call):
    with torch.no_grad():
        program = torch.export.export(Caller(call), (tensors_of(call.arguments),))
    assert "leadnet" in str(program.graph)
    assert_close(call.results(Through(program.module())), call.results())


def test_prototypes_compile_without_n_way(device):
    support, labels = (
        torch.randn(2, 6, 4, device=device),
        torch.tensor([7, 3, 7, 9, 3, 3], device=device),
    )
    for y in (labels, torch.stack([labels, labels.flip(0) * 2])):
        compiled = torch.compile(ops.prototypes, fullgraph=True, backend="aot_eager")
        assert_close(compiled(support, y), ops.prototypes(support, y))


def test_opcheck(call):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "leadnet":
                seen.append((op, args))
            return op(*args, **(kwargs or {}))

    with Recorder():
        call.results()
    assert seen
    for op, args in seen:
        forward = not op.name().endswith("backward")
        args = [
            x.detach().requires_grad_(forward and x.requires_grad) if torch.is_tensor(x) else x
            for x in args
        ]
        torch.library.opcheck(op, tuple(args))
