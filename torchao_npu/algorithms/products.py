"""Calibration's large float32 matmuls.

On x86 PyTorch gives them to MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which it
also ships, uses it on all, at the same precision. Where a processor multiplies bfloat16 itself,
that is at least twice as fast again, and exact enough for sums over many tokens and for gradients.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat.shadowing import replaced_forward

_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# Older releases of torch cannot say. Emulated bfloat16 is slower than float32.
_FEATURES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
_HAS_BFLOAT16 = bool(_FEATURES.get("avx512_bf16"))
_DTYPES = (torch.float32, torch.bfloat16) if _HAS_BFLOAT16 else (torch.float32,)
_FEWEST_PRODUCTS = 1 << 24  # below this, oneDNN's setup costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, with gradients."""
    if _is_emulated(x) and _is_emulated(weight):
        y = linear(x.float(), weight.float(), None if bias is None else bias.float())
        return y.to(x.dtype)
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    y = _Linear.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def rough_rows(x: Tensor, partner_rows: int) -> Tensor:
    """`x`, contiguous, in the fastest dtype for a `linear` with a matrix of that many rows."""
    is_large = x.numel() * partner_rows >= _FEWEST_PRODUCTS
    dtype = torch.bfloat16 if _HAS_BFLOAT16 and x.is_cpu and is_large else x.dtype
    return x.to(dtype).contiguous()


def rough_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, but its operands and their product may have been rounded to bfloat16."""
    if not (_HAS_BFLOAT16 and _suits_onednn(x, weight)):
        return linear(x, weight, bias)
    y = _Linear.apply(x.bfloat16().flatten(0, -2), weight.bfloat16())
    y = y.to(x.dtype).unflatten(0, x.shape[:-1])
    return y if bias is None else y + bias


def multiplying_by(product: Callable[..., Tensor], module: nn.Module) -> ExitStack:
    """A context in which the module's `nn.Linear` layers call `product`, unless patched already."""

    def forward(layer: nn.Linear, input: Tensor) -> Tensor:
        return product(input, layer.weight, layer.bias)

    stack = ExitStack()
    for layer in module.modules():
        if type(layer) is nn.Linear and "forward" not in vars(layer):
            stack.enter_context(replaced_forward(layer, partial(forward, layer)))
    return stack


def _is_plain_on_cpu(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu


def _is_emulated(tensor: Tensor) -> bool:
    """For such 16-bit floats, PyTorch may take a matmul's gradient in a scalar loop."""
    is_narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    return is_narrow and tensor.dtype not in _DTYPES and _is_plain_on_cpu(tensor)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    for tensor in (x, weight):
        if not (_is_plain_on_cpu(tensor) and tensor.dtype in _DTYPES and tensor.dim() > 1):
            return False
    return _HAS_BOTH and x.dtype == weight.dtype and x.numel() * len(weight) >= _FEWEST_PRODUCTS


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(x, weight)
        if not weight.mT.is_contiguous():  # for other strides, oneDNN has only a scalar loop
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight = ctx.needs_input_grad
        return (
            linear(grad, weight.mT) if for_x else None,
            linear(grad.mT, x.mT) if for_weight else None,
        )
