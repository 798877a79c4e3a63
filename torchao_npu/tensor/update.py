"""Quantizing a weight again after its `dequantize()` was changed in place, as PEFT's merge does.

Starting afresh would lose what calibration fitted, and rounding to the nearest code would lose an
adapter's update, which is far smaller than a step.
"""

import torch
from torch import Tensor

from ..layouts import GROUP_SIZE, Layout, Plain
from ..transforms import Transform
from .rounding import round_weight, shortened
from .weight import AffineQuantizedTensor

# Past this many steps on average, the old scales no longer fit and are searched again.
_LARGEST_NUDGE = 0.25


def updated(old: AffineQuantizedTensor, weight: Tensor, method: str) -> AffineQuantizedTensor:
    """`weight`, with the transform and the rule for tokens that `old` has."""
    spec, before = old.spec, old.get_plain()
    transform = old.transform or Transform(spec.in_features, 1, spec.in_features)
    change = weight.detach().float() - old.dequantize(weight.dtype).float()
    change = change.mT if spec.transposed else change
    plain = _moved(before, transform.apply_to_weight(change), old.layout, method)
    # What the shift takes out of the output comes back as a constant, which must follow.
    constant = change.new_zeros(change.shape[:-1]) if old.shift is None else change @ old.shift
    tensors: dict[str, Tensor | None] = {}
    if old.static_scale is not None and old.static_offset is not None:
        assert old.quant_bias is not None
        plain = plain._replace(scale=shortened(plain.scale))
        steps = [each.scale[..., 0].double() * old.static_scale for each in (before, plain)]
        offsets = [old.static_offset * each.codes.sum(-1).double() for each in (before, plain)]
        total = (old.quant_bias + offsets[0]) * steps[0] + constant
        total = total / steps[1].where(steps[1] > 0, torch.inf) - offsets[1]
        tensors["quant_bias"] = total.round().clamp(-(2**30), 2**30).int()
    elif old.shift is not None:
        known = old.bias_correction
        tensors["bias_correction"] = constant if known is None else known + constant
    return old.with_tensors(**tensors, **old.layout.pack(*plain)._asdict())


def _moved(plain: Plain, change: Tensor, layout: Layout, method: str) -> Plain:
    codes, step, groups = plain
    if groups is not None:
        step = step * groups.float().repeat_interleave(GROUP_SIZE, -1)[..., : codes.shape[-1]]
    nudge = (change / step).nan_to_num(0)
    if nudge.abs().mean(-1).max() > _LARGEST_NUDGE:
        return round_weight(plain.lifted() * plain.scale + change, layout, method)
    # Each code moves with a chance in proportion to its nudge, so that outputs get the whole sum.
    draws = torch.rand(codes.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    limit = 2 ** (layout.bits - 1)
    moved = (codes + (nudge + draws.to(nudge)).floor()).clamp(-limit, limit - 1).to(codes.dtype)
    fits = plain._replace(codes=moved).lifted().abs() <= 127  # a group scale may leave no room
    return plain._replace(codes=moved.where(fits, codes))
