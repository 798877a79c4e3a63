"""Choosing a weight's scales and rounding it to codes, without data."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import GROUP_SIZE, Layout, MarlinQQQLayout, Plain

WEIGHT_SCALES = ("mse", "absmax")

# The shares of a row's largest value that the search tries to represent, by code width.
_CLIP_RATIOS = {
    4: [0.3 + 0.05 * step for step in range(15)],
    8: [0.85, 0.9, 0.95, 1.0],
}

Rounder = Callable[[Tensor], Tensor]


def round_weight(weight: Tensor, layout: Layout, method: str, half_steps: bool = False) -> Plain:
    """Quantize float32 rows (N, K) for `layout`.

    With `half_steps`, Marlin QQQ's absmax rule rounds each step to float16, as it does for
    float16 weights in the format's original code.
    """
    qqq_rule = method == "absmax" and isinstance(layout, MarlinQQQLayout)
    step = _to_half if half_steps and qqq_rule else torch.Tensor.float
    if layout.grouped:
        return _round_groups(weight, method, step)
    high = (1 << (layout.bits - 1)) - 1
    if method == "mse":
        scale = search_scale(weight, layout.bits)
        return Plain(_codes(weight, scale, -high - 1, high, step), scale)
    scale = step(weight.abs().amax(-1, keepdim=True) / high)
    codes = _codes(weight, scale, -high, high, step)
    return Plain(codes, 16 * step(scale / 16) if qqq_rule else scale)


def search_scale(weight: Tensor, bits: int) -> Tensor:
    """The scale (..., 1) with the least squared rounding error along the last axis."""
    high = (1 << (bits - 1)) - 1
    peak = weight.abs().amax(-1, keepdim=True)
    unit = weight / torch.where(peak > 0, peak, 1)  # so that no square overflows or vanishes
    codes = torch.empty_like(unit)
    best_error, best_scale = torch.full_like(peak, torch.inf), torch.zeros_like(peak)
    for ratio in _CLIP_RATIOS[bits]:
        steps = high / ratio
        torch.mul(unit, steps, out=codes).round_().clamp_(-high - 1, high)
        error = (
            torch.linalg.vector_norm(codes.sub_(unit, alpha=steps), dim=-1, keepdim=True) / steps
        )
        best_scale = torch.where(error < best_error, 1 / steps, best_scale)
        best_error = torch.minimum(error, best_error)
    return best_scale * peak


def shortened(scale: Tensor) -> Tensor:
    """With 16 significant bits, so that its product with a bfloat16 static scale is exact.

    Ascend checkpoints store only that product.
    """
    return ((scale.contiguous().view(torch.int32) + 0x80) & ~0xFF).view(torch.float32)


def static_bias(codes: Tensor, step: Tensor, offset: Tensor, constant: Tensor | None) -> Tensor:
    """A static layer's `quant_bias`, in output steps: `constant`, less what `offset` adds."""
    total = -offset * codes.sum(-1).to(step.dtype)
    if constant is not None:
        total += constant / step.where(step > 0, torch.inf)
    return total.round().clamp(-(2**30), 2**30).int()


def split_group_scales(
    codes: Tensor, scale: Tensor, step: Rounder = torch.Tensor.float
) -> tuple[Tensor, Tensor]:
    """Turn the scales (N, groups, 1) of codes (N, groups, 128) into QQQ's two levels.

    Returns the float32 channel scale (N, 1), and float16 group scales (N, groups) that lift
    the codes to int8.
    """
    largest = codes.float().abs().amax(-1)
    scale = scale.squeeze(-1)
    channel = step(step(largest * scale).amax(-1, keepdim=True) / 127)
    groups = torch.where(channel > 0, scale / channel, 0)
    # A subnormal channel scale is coarse enough to push a product past int8.
    return channel, groups.minimum(127.4 / largest.clamp(min=1)).half()


def _round_groups(weight: Tensor, method: str, step: Rounder) -> Plain:
    width = weight.shape[-1]
    groups = F.pad(weight, (0, -width % GROUP_SIZE)).unflatten(-1, (-1, GROUP_SIZE))
    if method == "mse":
        scale = search_scale(groups, bits=4)
    else:
        scale = step(groups.abs().amax(-1, keepdim=True) * (2 / 15))
    codes = _codes(groups, scale, -8, 7, step)
    return Plain(codes.flatten(-2)[..., :width], *split_group_scales(codes, scale, step))


def _codes(weight: Tensor, scale: Tensor, low: int, high: int, step: Rounder) -> Tensor:
    steps = step(weight / torch.where(scale > 0, scale, torch.inf))
    return steps.round_().clamp_(low, high).to(torch.int8)


def _to_half(values: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return values.clamp(-limit, limit).half().float()
