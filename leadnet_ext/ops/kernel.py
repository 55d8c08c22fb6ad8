"""Autograd for the private ops of csrc/ops/schemas.cpp, written once for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.numerics import transformed


def needs_gradient(tensors: Sequence[Any]) -> bool:
    """Whether a backward may follow. An exported program does not know yet, so there it may."""
    if torch.compiler.is_exporting():
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _fold(tensor: Tensor | None, batch: torch.Size, rank: int) -> Tensor | None:
    if tensor is None or tensor.dim() <= rank:
        return tensor
    if any(size != 1 for size in tensor.shape[: len(batch)]):
        tensor = tensor.expand(*batch, *tensor.shape[len(batch) :])
    return tensor.flatten(0, len(batch) - 1)


class Kernel:
    """A differentiable op, `leadnet::<name>`, with its backward, `leadnet::<name>_backward`.

    The op's first arguments are tensors or None, with `ranks` axes each after any batch axes, and
    the first `differentiable` of them get gradients. `fake(*arguments)` gives the outputs' shapes.
    `twin(extra_outputs, *arguments)` computes the first output in plain PyTorch, making the
    choices that the kernel made.
    """

    def __init__(
        self,
        name: str,
        differentiable: int,
        ranks: tuple[int, ...],
        fake: Callable[..., Any],
        twin: Callable[..., Tensor],
    ) -> None:
        self.differentiable, self.ranks, self.tensors = differentiable, ranks, len(ranks)
        self.twin = twin
        self.op = getattr(torch.ops.leadnet, name).default
        self.backward_op = getattr(torch.ops.leadnet, f"{name}_backward").default
        self.extras = len(self.op._schema.returns) - 1
        register_fake(name, fake)
        register_fake(f"{name}_backward", self._fake_backward)
        # Tracers keep only a registered backward. Eager calls take an autograd.Function, which
        # costs a third as much.
        torch.library.register_autograd(self.op, self._backward, setup_context=self._remember)
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.function: Any = type(f"leadnet_{name}", (torch.autograd.Function,), methods)

    def __call__(
        self, *arguments: Any, ranks: tuple[int, ...] | None = None, tracked: bool | None = None
    ) -> tuple[Tensor, ...]:
        """All the op's outputs. `ranks` overrides the usual ones; `tracked` is `needs_gradient`."""
        ranks = ranks or self.ranks
        if arguments[0].dim() > ranks[0] + 1:
            return self._call_folded(arguments, ranks)
        if torch.compiler.is_compiling():
            output = self.op(*arguments)
        elif needs_gradient(arguments[: self.differentiable]) if tracked is None else tracked:
            output = self.function.apply(*arguments)
        else:
            output = self._run(arguments)
        return output if self.extras else (output,)

    def _call_folded(self, arguments: tuple, ranks: tuple[int, ...]) -> tuple[Tensor, ...]:
        """Kernels take one batch axis, so merge several. A flat output is the kernel's own."""
        batch = arguments[0].shape[: -ranks[0]]
        folded = [_fold(x, batch, rank) for x, rank in zip(arguments, ranks, strict=False)]
        outputs = self(*folded, *arguments[self.tensors :], ranks=ranks)
        return tuple(torch.unflatten(x, 0, batch) if x.dim() > 1 else x for x in outputs)

    def _run(self, arguments: tuple) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.op(*arguments)

    def _forward(self, ctx: Any, *arguments: Any) -> Any:
        output = self._run(arguments)
        self._remember(ctx, arguments, output)
        return output

    def _remember(self, ctx: Any, inputs: tuple, output: Any) -> None:
        extras = output[1:] if self.extras else ()
        ctx.save_for_backward(*extras, *inputs[: self.tensors])
        ctx.options = inputs[self.tensors :]
        ctx.mark_non_differentiable(*extras)
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * (self.tensors + len(ctx.options))
        needs = ctx.needs_input_grad
        wanted = [i for i in range(self.differentiable) if needs[i]]
        if grad is not None and wanted:
            arguments = (*ctx.saved_tensors, *ctx.options)
            batched = torch._C._functorch.is_legacy_batchedtensor(grad)
            if torch.is_grad_enabled() or batched or transformed():
                found = self._through_twin(grad, wanted, arguments)
            else:
                with torch._C._AutoDispatchBelowAutograd():
                    found = self.backward_op(grad, sum([1 << i for i in wanted]), *arguments)
            for i, gradient in zip(wanted, found, strict=True):
                grads[i] = gradient
        return tuple(grads)

    def _through_twin(self, grad: Tensor, wanted: list[int], saved: tuple) -> Sequence[Tensor]:
        create_graph = torch.is_grad_enabled()
        extras, arguments = saved[: self.extras], list(saved[self.extras :])
        with torch.enable_grad():
            # Fresh views keep each derivative partial when one input is, or derives from, another.
            for i in wanted:
                arguments[i] = arguments[i].view_as(arguments[i])
            return torch.autograd.grad(
                self.twin(extras, *arguments),
                [arguments[i] for i in wanted],
                grad,
                create_graph=create_graph,
                materialize_grads=True,
            )

    def _fake_backward(self, grad: Tensor, needs: int, *saved: Any) -> list[Tensor]:
        inputs = saved[self.extras :][: self.differentiable]
        return [x.new_empty(x.shape) for i, x in enumerate(inputs) if needs >> i & 1]


def register_fake(name: str, fake: Callable[..., Any]) -> None:
    torch.library.register_fake(f"leadnet::{name}", fake)
