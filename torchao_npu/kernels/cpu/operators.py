"""The back end's operators. `reference.py` defines what each computes."""

import torch
from torch import Tensor

from ..operands import FLOAT_DTYPES, Norm, PackedWeight, TokenRule
from . import calls
from .binding import bound, check_bits, check_fit


def quantize(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """Tokens (M, width) to int8 codes (M, rows * columns) and float32 scales (M,)."""
    native, _held = bound(rule)
    return calls.quantize(x, norm, rule, native)


def accumulate(codes: Tensor, bits: int, weight: PackedWeight) -> Tensor:
    """The exact int32 sums (M, N) of token codes times integer weights, plus `quant_bias`."""
    check_bits(bits)
    native, _held = bound(weight)
    return calls.matmul(codes, None, bits, None, torch.int32, weight, native)


def matmul(
    codes: Tensor,
    token_scale: Tensor,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The layer's output (M, N), computed in float32 and rounded once to `dtype`."""
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"the output dtype must be one of {FLOAT_DTYPES}, not {dtype}")
    check_bits(bits)
    native, _held = bound(weight)
    return calls.matmul(codes, token_scale, bits, bias, dtype, weight, native)


def linear(x: Tensor, rule: TokenRule, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    check_fit(rule, weight)
    (native_rule, _held), (native_weight, _also_held) = bound(rule), bound(weight)
    return calls.linear(x, bias, rule.width, weight.out_features, native_rule, native_weight)
