"""A token rule whose tensors have been checked, and the launches that apply it."""

import torch
from torch import Tensor

from ...layouts import ceil_div
from .. import reference
from ..operands import FLOAT_DTYPES, Norm, TokenRule
from . import tokens
from .checks import operand, optional
from .launching import Options, card_of, launch
from .plans import MAX_BANDED_COLUMNS, padded_side, plan_band, plan_mixing, plan_unmixed


class Quantizer:
    def __init__(self, rule: TokenRule, device: torch.device) -> None:
        shapes = {
            "shift": (rule.width,),
            "pre_scale": (rule.width,),
            "left": (rule.rows, rule.rows),
            "right": (rule.columns, rule.columns),
            "static_scale": (1,),
            "static_offset": (1,),
        }
        checked = {
            name: optional(name, getattr(rule, name), device, shape, torch.float32)
            for name, shape in shapes.items()
        }
        self.rule, self.device = rule._replace(**checked), device  # type: ignore[arg-type]
        self.padded_width = rule.rows * rule.columns
        # The fused kernel separates the columns of each row of the token's matrix.
        self.writes_planar = rule.columns % 2 == 0
        self._card = card_of(device)
        self._rounding = float(rule.clip_ratio), self.rule.static_scale, self.rule.static_offset

    def __call__(self, x: Tensor, norm: Norm | None, planar: bool = False) -> tuple[Tensor, Tensor]:
        """Tokens (M, width) to codes and scales. `tokens.py` describes the planar order."""
        rule, count = self.rule, x.shape[0]
        x = operand("x", x, self.device, (count, rule.width), *FLOAT_DTYPES)
        gain, beta, eps = norm or (None, None, 0.0)
        preparing = (
            optional("gain", gain, self.device, (rule.width,), torch.float32),
            optional("beta", beta, self.device, (rule.width,), torch.float32),
            float(eps),
            rule.shift,
            rule.pre_scale,
        )
        codes = x.new_empty((count, self.padded_width), dtype=torch.int8)
        scales = x.new_empty(count, dtype=torch.float32)
        precise = x.dtype == torch.float32
        if not rule.mixes:
            self._round(x, codes, scales, preparing, planar)
        elif plan := plan_mixing(rule.rows, rule.columns, precise, self._card):
            factors, tile = (rule.left, rule.right), (plan.rows, plan.columns)
            launch(
                tokens.mix_and_quantize,
                (min(count, plan.programs), 1),
                (x, codes, scales, count, *preparing, *factors, *self._rounding),
                (rule.width, rule.rows, rule.columns, rule.bits, *tile, precise, planar),
                plan.options,
            )
        else:
            if rule.columns <= MAX_BANDED_COLUMNS:
                mixed = self._mix_in_bands(x, preparing, precise)
            else:
                mixed = reference.transform_tokens(x.detach(), rule, norm).contiguous()
            self._round(mixed, codes, scales, (None, None, 0.0, None, None), planar)
        return codes, scales

    def _mix_in_bands(self, x: Tensor, preparing: tuple, precise: bool) -> Tensor:
        rule, count = self.rule, x.shape[0]
        mixed = x.new_empty((count, self.padded_width), dtype=torch.float32)
        band, step, options = plan_band(precise)
        launch(
            tokens.mix_band,
            (count, ceil_div(rule.rows, band)),
            (x, mixed, *preparing, rule.left, rule.right),
            (rule.width, rule.rows, rule.columns, band, padded_side(rule.columns), step, precise),
            options,
        )
        return mixed

    def _round(
        self, x: Tensor, codes: Tensor, scales: Tensor, preparing: tuple, planar: bool
    ) -> None:
        count, width = x.shape
        block, options = plan_unmixed(width)
        launch(
            tokens.quantize_unmixed,
            (count, 1),
            (x, codes, scales, *preparing, *self._rounding),
            (width, self.rule.bits, block, planar),
            options,
        )


def to_planar(codes: Tensor) -> Tensor:
    count, width = codes.shape
    planar, block = torch.empty_like(codes), 4096
    grid = count, ceil_div(width, block)
    launch(tokens.separate_columns, grid, (codes, planar), (width, block), Options())
    return planar
