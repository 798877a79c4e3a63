"""The back end's operators. `reference.py` defines what each computes."""

import math

import torch
from torch import Tensor

from ..operands import FLOAT_DTYPES, Norm, PackedWeight, TokenRule
from . import library
from .binding import DTYPE_CODES, Binding, check_bits


def quantize(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """Tokens (M, width) to int8 codes (M, rows * columns) and float32 scales (M,)."""
    binding, tokens = Binding(), math.prod(x.shape[:-1])
    address = binding.address("x", x, (tokens, rule.width), *FLOAT_DTYPES)
    bound_rule = binding.rule(rule)
    norm_weight, norm_bias, eps = norm or (None, None, 0.0)
    codes = x.new_empty((tokens, rule.rows * rule.columns), dtype=torch.int8)
    token_scale = x.new_empty(tokens, dtype=torch.float32)
    library.require().quantize(
        *(library.rank, torch.get_num_threads(), address, DTYPE_CODES[x.dtype], tokens, bound_rule),
        binding.floats("the norm's weight", norm_weight, rule.width),
        binding.floats("the norm's bias", norm_bias, rule.width),
        *(eps, codes.data_ptr(), token_scale.data_ptr()),
    )
    return codes, token_scale


def accumulate(codes: Tensor, bits: int, weight: PackedWeight) -> Tensor:
    """The exact int32 sums (M, N) of token codes times integer weights, plus `quant_bias`."""
    return _multiply(codes, None, bits, weight, None, torch.int32)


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
    return _multiply(codes, token_scale, bits, weight, bias, dtype)


def _multiply(
    codes: Tensor,
    token_scale: Tensor | None,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    check_bits(bits)
    binding, tokens, scales = Binding(), math.prod(codes.shape[:-1]), 0
    bound_weight = binding.weight(weight)
    address = binding.address("codes", codes, (tokens, weight.width), torch.int8)
    if dtype != torch.int32:
        scales = binding.address("token_scale", token_scale, (tokens,), torch.float32)
    y = codes.new_empty((tokens, weight.out_features), dtype=dtype)
    library.require().matmul(
        *(library.rank, torch.get_num_threads(), address, scales, tokens, bits, bound_weight),
        *(y.data_ptr(), DTYPE_CODES[dtype], *binding.bias(bias, weight.out_features)),
    )
    return y
