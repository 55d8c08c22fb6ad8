"""Matrix products, each through the faster of the GEMMs that torch has for this processor."""

import functools
import platform
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .numerics import autocasting, full_precision, promoted, transformed

_PLAIN = (Tensor, torch.nn.Parameter)
_SPAN = 256  # terms of one sum; longer ones would round over twice as badly as those of `@`
_FEWEST_FOR_ONEDNN = 1 << 22  # multiply-adds; it takes about 0.4 ms to prepare for a new shape


def _has_gemm(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies `dtype` itself. If not, float32 is many times faster."""
    if platform.machine() != "x86_64":
        return True
    if dtype == torch.bfloat16:
        allowed = torch.ops.mkldnn._is_mkldnn_bf16_supported  # ONEDNN_MAX_CPU_ISA may forbid it
        return torch.cpu._is_avx512_bf16_supported() and allowed()
    return torch.cpu._is_amx_fp16_supported()


def _onednn_is_faster() -> bool:
    """On AMD's processors with AVX-512, MKL, which is behind `@`, reaches under half its speed."""
    processors = Path("/proc/cpuinfo")
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not processors.exists():
        return False
    with processors.open() as lines:
        return "AuthenticAMD" in lines.read(200) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


_EMULATED = [dtype for dtype in (torch.bfloat16, torch.float16) if not _has_gemm(dtype)]
_ONEDNN = _onednn_is_faster()


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    turned = weight.T.contiguous() if weight.stride(0) == 1 else weight.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), turned, None, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    """`[R, D] @ [D, E]`. Its backward is made of products, and so has derivatives of its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        needs_rows, needs_weight = ctx.needs_input_grad
        ctx.save_for_backward(rows if needs_weight else None, weight if needs_rows else None)
        ctx.turned = weight.stride(0) == 1
        spans = zip(rows.split(_SPAN, 1), weight.split(_SPAN), strict=True)
        return functools.reduce(Tensor.add_, (_onednn(*span) for span in spans))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        of_rows = None if weight is None else _matmul(grad, weight.T)
        if rows is None:
            return of_rows, None
        return of_rows, _matmul(grad.T, rows).T if ctx.turned else _matmul(rows.T, grad)


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    """Only plain eager calls do: tracers and transforms must see an op that they know."""
    return (
        _ONEDNN
        and not torch.compiler.is_compiling()
        and type(rows) in _PLAIN
        and rows.numel() * weight.shape[1] >= _FEWEST_FOR_ONEDNN
        and type(weight) in _PLAIN
        and rows.is_cpu
        and weight.is_cpu
        and rows.dtype == weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not (autocasting(rows) or transformed() or torch.jit.is_tracing())
        and not torch._C._functorch.is_legacy_batchedtensor(rows)
        and not torch._C._functorch.is_legacy_batchedtensor(weight)
        and not torch._C._len_torch_dispatch_stack()
    )


def _matmul(rows: Tensor, weight: Tensor) -> Tensor:
    if not _suits_onednn(rows, weight):
        return rows @ weight
    flat = _OneDnnProduct.apply(rows.reshape(-1, rows.shape[-1]), weight)
    return flat.view(*rows.shape[:-1], -1)


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`[..., D]` by `[D, E]`, or `[R, D]` by `[C, D, E]`, for any mix of dtypes."""
    dtype = promoted(rows, weight)
    if dtype != torch.float64 and autocasting(rows):
        dtype = torch.get_autocast_dtype(rows.device.type)
    if rows.is_cpu and dtype in _EMULATED:
        with full_precision(rows):
            return product(rows.float(), weight.float()).to(dtype)
    if rows.dtype != weight.dtype:
        rows, weight = rows.to(dtype), weight.to(dtype)
    if weight.dim() == 2:
        return _matmul(rows, weight)
    return rows.expand(weight.shape[0], -1, -1).bmm(weight)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if not _ONEDNN or not _suits_onednn(rows, weight.T):
        return torch.nn.functional.linear(rows, weight, bias)
    out = _matmul(rows, weight.T)
    return out if bias is None else out + bias
