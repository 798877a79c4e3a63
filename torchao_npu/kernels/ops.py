"""The operators that tracers and compilers see. Each forwards to the device's back end."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..layouts import ceil_div
from ..layouts.nibbles import unpack_nibbles
from .backends import Backend, backend_for, choose_backend
from .operands import Norm, PackedWeight, TokenRule

# Library.define costs a third of torch.library.custom_op per call.
_library = torch.library.Library("torchao_npu", "DEF")
_RULE = (
    "int width, int rows, int columns, int bits, float clip_ratio, Tensor? shift, "
    "Tensor? pre_scale, Tensor? left, Tensor? right, Tensor? static_scale, Tensor? static_offset"
)
_NORM_AND_RULE = f"Tensor? norm_weight, Tensor? norm_bias, float norm_eps, {_RULE}"
_RULE_SIZE = len(TokenRule._fields)
_library.define(f"quantize_tokens(Tensor x, {_NORM_AND_RULE}) -> (Tensor, Tensor)")
_library.define(
    f"add_quantize_tokens(Tensor x, Tensor residual, {_NORM_AND_RULE}) -> (Tensor, Tensor, Tensor)"
)
_WEIGHT = (
    "str layout, int out_features, int width, Tensor qdata, Tensor scale, Tensor? group_scale, "
    "Tensor? quant_bias, Tensor? bias_correction"
)
_TOKENS = "Tensor codes, Tensor token_scale, int bits"
_library.define(f"scaled_matmul({_TOKENS}, Tensor? bias, ScalarType dtype, {_WEIGHT}) -> Tensor")
_library.define(
    f"linear(Tensor x, Tensor? bias, {_RULE}, {_WEIGHT.replace('width', 'padded_width')}) -> Tensor"
)
_library.define(
    f"grouped_matmul({_TOKENS}, Tensor ends, ScalarType dtype, {_WEIGHT}) -> Tensor",
    # It reads `ends` on the host. torch 2.7 lacks this tag.
    tags=[torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else [],
)


def quantize_tokens(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """Tokens (M, width) to int8 codes (M, rows * columns) and float32 scales (M,).

    On an NPU, 4-bit codes come packed in int32 words, as its operators pass them on.
    """
    return torch.ops.torchao_npu.quantize_tokens.default(x, *(norm or (None, None, 0.0)), *rule)


def add_quantize_tokens(
    x: Tensor, residual: Tensor, rule: TokenRule, norm: Norm
) -> tuple[Tensor, Tensor, Tensor]:
    """`quantize_tokens(x + residual, rule, norm)`, and that sum. The two share shape and dtype."""
    return torch.ops.torchao_npu.add_quantize_tokens.default(x, residual, *norm, *rule)


def scaled_matmul(
    codes: Tensor,
    token_scale: Tensor,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Quantized tokens times a packed weight, scaled and biased: (M, N) in `dtype`."""
    return torch.ops.torchao_npu.scaled_matmul.default(
        codes, token_scale, bits, bias, dtype, *weight
    )


def quantized_linear(
    x: Tensor, rule: TokenRule, weight: PackedWeight, bias: Tensor | None
) -> Tensor:
    """`quantize_tokens` and `scaled_matmul` for the cost of one call: (M, N) in the dtype of x."""
    return torch.ops.torchao_npu.linear.default(x, bias, *rule, *weight)


def grouped_matmul(
    codes: Tensor,
    token_scale: Tensor,
    bits: int,
    experts: PackedWeight,
    ends: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """Tokens `ends[e - 1]:ends[e]` times expert `e`, for each."""
    return torch.ops.torchao_npu.grouped_matmul.default(
        codes, token_scale, bits, ends, dtype, *experts
    )


def _quantize(
    x: Tensor, gain: Tensor | None, bias: Tensor | None, eps: float, *rule: Any
) -> tuple[Tensor, Tensor]:
    norm = None if gain is None else Norm(gain, bias, eps)
    return backend_for(x.device).quantize(x, TokenRule(*rule), norm)


def _quantize_fake(x: Tensor, gain: Any, bias: Any, eps: float, *rest: Any) -> tuple[Tensor, ...]:
    rule = TokenRule(*rest)
    width, dtype = rule.rows * rule.columns, torch.int8
    if rule.bits == 4 and not x.is_meta and _packs_codes(choose_backend(x.device)[0]):
        width, dtype = ceil_div(width, 8), torch.int32
    codes = x.new_empty((x.shape[0], width), dtype=dtype)
    return codes, x.new_empty(x.shape[:1], dtype=torch.float32)


def _add_quantize(
    x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor | None, eps: float, *rule: Any
) -> tuple[Tensor, ...]:
    backend, operands = backend_for(x.device), (TokenRule(*rule), Norm(gain, bias, eps))
    if hasattr(backend, "add_quantize"):
        return backend.add_quantize(x, residual, *operands)
    total = (x + residual).contiguous()
    return *backend.quantize(total, *operands), total


def _add_quantize_fake(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *_quantize_fake(x, *rest), x.new_empty(x.shape)


def _packs_codes(backend: Backend) -> bool:
    return getattr(backend, "PACKS_CODES", False)


def _matmul(
    codes: Tensor, scale: Tensor, bits: int, bias: Tensor | None, dtype: torch.dtype, *weight: Any
) -> Tensor:
    packed = PackedWeight(*weight)
    backend = backend_for(codes.device, packed)
    if codes.dtype == torch.int32 and not _packs_codes(backend):  # quantized on an NPU, then moved
        codes = unpack_nibbles(codes)[:, : packed.width]
    return backend.matmul(codes, scale, bits, packed, bias, dtype)


def _linear(x: Tensor, bias: Tensor | None, *operands: Any) -> Tensor:
    rule, weight = TokenRule._make(operands[:_RULE_SIZE]), PackedWeight._make(operands[_RULE_SIZE:])
    backend: Any = backend_for(x.device, weight)
    if hasattr(backend, "linear"):
        return backend.linear(x, rule, weight, bias)
    return backend.matmul(*backend.quantize(x, rule), rule.bits, weight, bias, x.dtype)


def _linear_fake(x: Tensor, bias: Tensor | None, *operands: Any) -> Tensor:
    return x.new_empty((x.shape[0], PackedWeight._make(operands[_RULE_SIZE:]).out_features))


def _grouped_matmul(
    codes: Tensor, scale: Tensor, bits: int, ends: Tensor, dtype: torch.dtype, *weight: Any
) -> Tensor:
    experts = PackedWeight(*weight)
    backend: Any = backend_for(codes.device, experts)
    has_operator = hasattr(backend, "grouped_matmul")
    if has_operator and len(codes) and backend.takes_groups(experts, bits, dtype):
        return backend.grouped_matmul(codes, scale, bits, experts, ends, dtype)
    y = codes.new_zeros((len(codes), experts.out_features), dtype=dtype)
    for index, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if not 0 <= start <= stop <= len(codes):
            raise ValueError(f"The experts' token ranges must rise from 0 to at most {len(codes)}.")
        if start < stop:
            expert = (part[index] if isinstance(part, Tensor) else part for part in experts)
            y[start:stop] = _matmul(
                codes[start:stop], scale[start:stop], bits, None, dtype, *expert
            )
    return y


def _matmul_fake(
    codes: Tensor, scale: Tensor, bits: int, bias: Any, dtype: torch.dtype, *weight: Any
) -> Tensor:
    return codes.new_empty((codes.shape[0], PackedWeight(*weight).out_features), dtype=dtype)


for _name, _real, _fake in (
    ("quantize_tokens", _quantize, _quantize_fake),
    ("add_quantize_tokens", _add_quantize, _add_quantize_fake),
    ("scaled_matmul", _matmul, _matmul_fake),
    ("linear", _linear, _linear_fake),
    ("grouped_matmul", _grouped_matmul, _matmul_fake),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    # Gradients are the tensor subclass's business: it goes straight through the rounding.
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"torchao_npu::{_name}", _fake, lib=_library)
