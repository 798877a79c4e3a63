"""The definition of every kernel, in plain PyTorch. Correct on any device, and slow."""

import torch
from torch import Tensor

from ..layouts import LAYOUTS, Plain
from ..transforms import Transform, without_autocast
from .operands import Norm, PackedWeight, TokenRule

# 1024 products of int8 values sum to at most 2^24, which float32 holds exactly. That gives
# exact integer sums on devices that have no integer matmul.
_EXACT_SPAN = 1024


def unavailable_reason() -> str | None:
    return None


def rejects(weight: PackedWeight) -> str | None:
    """Why this back end cannot multiply by `weight`, if it cannot. The reference takes any."""
    return None


def route(rule: TokenRule, weight: PackedWeight, dtype: torch.dtype) -> str:
    """A short name for the kernels that run this layer on `dtype` input, for `summary`."""
    return "reference"


def transform_tokens(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> Tensor:
    """The float32 values (M, rows * columns) that `quantize` rounds."""
    x = x.float()
    if norm is not None:
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        x = x if norm.bias is None else x + norm.bias
    if rule.shift is not None:
        x = x - rule.shift
    transform = Transform(*rule[:3], rule.left, rule.right, rule.pre_scale)
    return transform.apply(x)


def quantize(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    """Tokens (M, width) to int8 codes (M, rows * columns) and float32 scales (M,)."""
    z = transform_tokens(x, rule, norm)
    peak = z.abs().amax(-1, keepdim=True)
    low, high = (-8, 7) if rule.bits == 4 else (-127, 127)
    if rule.static_scale is None or rule.static_offset is None:
        scale = rule.clip_ratio * peak / high
        steps = z / scale
    else:
        scale, low = rule.static_scale.expand_as(peak), -128
        steps = z / scale + rule.static_offset
    # Codes cannot hold a NaN, so the scale carries it to the token's output.
    scale = torch.where(peak.isfinite(), scale, torch.nan)
    codes = torch.where(scale > 0, steps.round().clamp(low, high), 0)
    return codes.to(torch.int8), scale.squeeze(-1)


def accumulate(codes: Tensor, bits: int, weight: PackedWeight) -> Tensor:
    """The exact int32 sums (M, N) of token codes times integer weights, plus `quant_bias`."""
    return _sums(codes, _unpack(weight), weight.quant_bias)


def matmul(
    codes: Tensor,
    token_scale: Tensor,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The layer's output (M, N), computed in float32 and rounded once to `dtype`."""
    plain = _unpack(weight)
    y = _sums(codes, plain, weight.quant_bias).float() * plain.scale.mT * token_scale[:, None]
    for term in (weight.bias_correction, bias):
        if term is not None:
            y = y + term.float()
    return y.to(dtype)


def _unpack(weight: PackedWeight) -> Plain:
    return LAYOUTS[weight.layout].unpack(
        weight.qdata, weight.scale, weight.group_scale, shape=(weight.out_features, weight.width)
    )


def _sums(codes: Tensor, plain: Plain, quant_bias: Tensor | None) -> Tensor:
    integers = plain.integers()
    sums = codes.new_zeros((codes.shape[0], integers.shape[0]), dtype=torch.int32)
    spans = zip(codes.split(_EXACT_SPAN, -1), integers.split(_EXACT_SPAN, -1), strict=True)
    with without_autocast(codes.device):
        for tokens, rows in spans:
            sums += (tokens.float() @ rows.float().mT).to(torch.int32)
    return sums if quant_bias is None else sums + quant_bias
