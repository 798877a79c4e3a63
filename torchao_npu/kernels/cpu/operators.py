"""The back end's operators. `reference.py` defines what each computes."""

import math

import torch
from torch import Tensor

from ..operands import FLOAT_DTYPES, Linear, Norm, PackedWeight, TokenRule
from . import library
from .binding import DTYPE_CODES, Binding, check, check_bits

_FLOAT_CODES = {dtype: DTYPE_CODES[dtype] for dtype in FLOAT_DTYPES}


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


def prepare(rule: TokenRule, weight: PackedWeight) -> Linear:
    """The whole layer, as a function of tokens (..., width) and a bias.

    Decoding calls it hundreds of times a token, so the operands are checked again only after
    one of them has moved.
    """
    if rule.rows * rule.columns != weight.width:
        raise ValueError(
            f"tokens of {rule.rows} x {rule.columns} codes do not fit a weight of width "
            f"{weight.width}"
        )
    run, thread_count, data_ptr = library.require().linear, torch.get_num_threads, Tensor.data_ptr
    width, out_features = rule.width, weight.out_features
    tensors = [operand for operand in (*rule, *weight) if isinstance(operand, Tensor)]

    def bind() -> tuple[list[int] | None, bytes, bytes, Binding]:
        binding = Binding()
        bound = binding.rule(rule), binding.weight(weight)
        return (None if binding.copied else [*map(data_ptr, tensors)], *bound, binding)

    # One tuple, replaced whole, so that other threads never see half of it. Copies stay out.
    cached = (*bind()[:3], None)

    def linear(x: Tensor, bias: Tensor | None) -> Tensor:
        nonlocal cached
        addresses, bound_rule, bound_weight, _binding = cached
        if addresses != [*map(data_ptr, tensors)]:
            addresses, bound_rule, bound_weight, _binding = bind()
            cached = (addresses, bound_rule, bound_weight, None)

        *leading, last = x.shape or (None,)
        dtype, x = _FLOAT_CODES.get(x.dtype), x.contiguous()
        if last != width or dtype is None or not x.is_cpu or not (address := x.data_ptr()):
            check("x", x, (*leading, width), *FLOAT_DTYPES)
            address = 0  # only an input without tokens passes that check
        bias_address = bias_dtype = 0
        if bias is not None:
            check("bias", bias, (out_features,), *FLOAT_DTYPES)
            bias = bias.contiguous()
            bias_address, bias_dtype = bias.data_ptr(), _FLOAT_CODES[bias.dtype]

        y = x.new_empty((*leading, out_features))
        run(
            library.rank,
            thread_count(),
            address,
            dtype,
            math.prod(leading),
            bound_rule,
            bound_weight,
            y.data_ptr(),
            bias_address,
            bias_dtype,
        )
        return y

    return linear
