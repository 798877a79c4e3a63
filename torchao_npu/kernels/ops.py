"""The operators that tracers and compilers see. Each calls a method of the layer's bound kernel.

A layer is passed as its tensors and its `Form`, so no schema changes when a scheme is added.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layouts import ceil_div
from .binding import bound_for
from .kernel import PLANAR
from .operands import Norm, form_from_json
from .registry import choose_kernel

# Library.define costs a third of torch.library.custom_op per call.
_library = torch.library.Library("torchao_npu", "DEF")
_ops = torch.ops.torchao_npu

# It reads `ends` on the host. torch 2.7 lacks this tag.
HOST_READING = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
NORM = "Tensor? norm_weight, Tensor? norm_bias, float norm_eps"
_LAYER = "Tensor[] parts, str form"
_TOKENS = "Tensor codes, Tensor token_scale"


class TracedLinear:
    """Stands in for a `BoundLinear` under a tracer: each method is one operator."""

    def __init__(self, parts: list[Tensor], form: str) -> None:
        self.parts, self.form = parts, form

    def quantize(self, x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        gain, bias, eps = norm or (None, None, 0.0)
        return _ops.quantize_tokens.parts(x.detach(), gain, bias, eps, self.parts, self.form)

    def add_quantize(
        self, x: Tensor, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        return _ops.add_quantize_tokens.parts(x, residual, *norm, self.parts, self.form)

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return _ops.scaled_matmul.parts(codes, scale, bias, dtype, self.parts, self.form)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _ops.linear.parts(x, bias, self.parts, self.form)

    def grouped_matmul(
        self, codes: Tensor, scale: Tensor, ends: Tensor, dtype: torch.dtype
    ) -> Tensor:
        on_device = groups_on_device(codes.device, self.form)
        operator = _ops.device_grouped_matmul if on_device else _ops.grouped_matmul
        return operator.parts(codes, scale, ends, dtype, self.parts, self.form)


@torch.compiler.assume_constant_result
def groups_on_device(device: torch.device, form: str) -> bool:
    """Whether a CUDA graph can hold these experts. Only the form decides, and no tensor."""
    layer = form_from_json(form)
    operands = layer.operands([torch.empty(0, device="meta")] * len(layer.tensors))
    return device.type != "meta" and choose_kernel(device, *operands)[0].groups_on_device


def define(
    schema: str, real: Callable, fake: Callable, tags: list[torch.Tag] | None = None
) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=tags or ())
    _library.impl(name, real, "CompositeExplicitAutograd")
    # Gradients are the tensor subclass's business: it goes straight through the rounding.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"torchao_npu::{name}", fake, lib=_library)


def quantize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, parts: list[Tensor], form: str
) -> tuple[Tensor, Tensor]:
    norm = None if gain is None else Norm(gain, bias, eps)
    return bound_for(parts, form, x.device).quantize(x, norm)


def fake_quantize(
    x: Tensor, gain: Any, bias: Any, eps: float, parts: list[Tensor], form: str
) -> tuple[Tensor, Tensor]:
    rule, weight = form_from_json(form).operands(parts)
    width, dtype = rule.padded_width, rule.grid.code_dtype
    groups = [rule.grid.group_count(width)] if rule.grid.group_size else []
    if not x.is_meta:
        kernel, _ = choose_kernel(x.device, rule, weight)
        if rule.bits == 4 and kernel.packs_codes:
            width, dtype = ceil_div(width, 8), torch.int32
        if kernel.writes_planar(rule, weight, has_norm=gain is not None):
            dtype = PLANAR
    codes = x.new_empty((*x.shape[:-1], width), dtype=dtype)
    return codes, x.new_empty((*x.shape[:-1], *groups), dtype=torch.float32)


def add_quantize(
    x: Tensor,
    residual: Tensor,
    gain: Tensor,
    bias: Tensor | None,
    eps: float,
    parts: list[Tensor],
    form: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return bound_for(parts, form, x.device).add_quantize(x, residual, Norm(gain, bias, eps))


def fake_add_quantize(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *fake_quantize(x, *rest), x.new_empty(x.shape)


def matmul(
    codes: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    parts: list[Tensor],
    form: str,
) -> Tensor:
    return bound_for(parts, form, codes.device).matmul(codes, scale, bias, dtype)


def grouped_matmul(
    codes: Tensor, scale: Tensor, ends: Tensor, dtype: torch.dtype, parts: list[Tensor], form: str
) -> Tensor:
    return bound_for(parts, form, codes.device).grouped_matmul(codes, scale, ends, dtype)


def fake_matmul(
    codes: Tensor, scale: Tensor, other: Any, dtype: torch.dtype, parts: list[Tensor], form: str
) -> Tensor:
    outputs: Any = form_from_json(form).out_features
    return codes.new_empty((*codes.shape[:-1], outputs), dtype=dtype)


def linear(x: Tensor, bias: Tensor | None, parts: list[Tensor], form: str) -> Tensor:
    return bound_for(parts, form, x.device).linear(x, bias)


def fake_linear(x: Tensor, bias: Tensor | None, parts: list[Tensor], form: str) -> Tensor:
    return fake_matmul(x, x, bias, x.dtype, parts, form)


define(
    f"quantize_tokens.parts(Tensor x, {NORM}, {_LAYER}) -> (Tensor, Tensor)",
    quantize,
    fake_quantize,
)
define(
    f"add_quantize_tokens.parts(Tensor x, Tensor residual, {NORM}, {_LAYER})"
    " -> (Tensor, Tensor, Tensor)",
    add_quantize,
    fake_add_quantize,
)
define(
    f"scaled_matmul.parts({_TOKENS}, Tensor? bias, ScalarType dtype, {_LAYER}) -> Tensor",
    matmul,
    fake_matmul,
)
define(f"linear.parts(Tensor x, Tensor? bias, {_LAYER}) -> Tensor", linear, fake_linear)
_GROUPED = f"({_TOKENS}, Tensor ends, ScalarType dtype, {_LAYER}) -> Tensor"
define(f"grouped_matmul.parts{_GROUPED}", grouped_matmul, fake_matmul, HOST_READING)
define(f"device_grouped_matmul.parts{_GROUPED}", grouped_matmul, fake_matmul)
