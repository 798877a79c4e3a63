"""An input rule whose tensors have been checked, and the launch that applies it."""

from typing import Any

import torch
from torch import Tensor

from ...formats import FLOAT_DTYPES, InputRule
from ...layouts import ceil_div
from .. import reference
from ..operands import Norm
from . import factors, mixing, tokens
from .checks import operand, optional
from .kernel import element_of
from .launching import Options, card_of, launch
from .plans import plan_bands, plan_mixing, plan_unmixed

_NO_PREPARING = (None, None, 0.0, None, None)


class Quantizer:
    def __init__(self, rule: InputRule, device: torch.device) -> None:
        rows, columns = rule.transform.rows, rule.transform.columns
        shapes = {
            "shift": (rule.width,),
            "pre_scale": (rule.width,),
            "left": (rows, rows),
            "right": (columns, columns),
            "static_scale": (1,),
            "static_offset": (1,),
        }
        checked = {
            name: operand(name, tensor, device, shapes[name], torch.float32)
            for name, tensor in rule.tensors().items()
        }
        self.rule, self.device = rule.with_tensors(**checked), device
        self.width, self.padded_width = rule.width, rule.padded_width
        self.factors = factors.Watch(rule.transform)
        self._card = card_of(device)
        self._group = rule.grid.group_size or 0
        self._grid = rule.bits, self._group, element_of(rule.grid)
        self._sizes = rule.width, rows, columns, *self._grid
        self._groups = (rule.grid.group_count(rule.padded_width),) if self._group else ()
        self._rounding = float(rule.clip_ratio), self.rule.static_scale, self.rule.static_offset

    def __call__(self, x: Tensor, norm: Norm | None, planar: bool = False) -> tuple[Tensor, Tensor]:
        """Tokens (M, width) to codes and scales. `rounding.py` describes the planar order."""
        return self._quantize(self._checked(x), None, None, norm, planar)

    def add(
        self, x: Tensor, residual: Tensor, norm: Norm, planar: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The codes and scales of `x + residual`, and that sum."""
        x = self._checked(x)
        residual = operand("residual", residual, self.device, tuple(x.shape), x.dtype)
        total = torch.empty_like(x)
        return *self._quantize(x, residual, total, norm, planar), total

    def _checked(self, x: Tensor) -> Tensor:
        return operand("x", x, self.device, (x.shape[0], self.width), *FLOAT_DTYPES)

    def _preparing(self, norm: Norm | None) -> tuple[Any, ...]:
        gain, beta, eps = norm or (None, None, 0.0)
        return (
            optional("gain", gain, self.device, (self.width,), torch.float32),
            optional("beta", beta, self.device, (self.width,), torch.float32),
            float(eps),
            self.rule.shift,
            self.rule.transform.pre_scale,
        )

    def _quantize(
        self, x: Tensor, residual: Any, total: Tensor | None, norm: Norm | None, planar: bool
    ) -> tuple[Tensor, Tensor]:
        count, preparing = x.shape[0], self._preparing(norm)
        codes = x.new_empty((count, self.padded_width), dtype=torch.int8)
        scales = x.new_empty((count, *self._groups), dtype=torch.float32)
        if self.factors.obstacle():
            x = x.detach() if total is None else total.copy_((x + residual).detach())
            mixed = reference.transform_tokens(x, self.rule, norm).contiguous()
            self._round((mixed, None, None, codes, scales, *_NO_PREPARING, *self._rounding), planar)
        else:
            run = self._mix if self.rule.transform.mixes else self._round
            run((x, residual, total, codes, scales, *preparing, *self._rounding), planar)
        return codes, scales

    def _mix(self, arguments: tuple[Any, ...], planar: bool) -> None:
        x, transform = arguments[0], self.rule.transform
        count, precise = x.shape[0], x.dtype == torch.float32
        arguments += transform.left, transform.right
        plan = plan_mixing(transform.rows, transform.columns, precise, self._card)
        # Groups are rounded along the flattened tile, so padded columns would get between them.
        if plan and (not self._group or plan.columns == transform.columns):
            launch(
                mixing.mix_and_quantize,
                (min(count, plan.programs), 1),
                (*arguments, count),
                (*self._sizes, plan.rows, plan.columns, plan.reads_ahead, precise, planar),
                plan.options,
            )
        else:
            bands, mixed = plan_bands(transform.rows, transform.columns, precise), None
            if self._group or transform.rows > bands.rows or transform.columns > bands.columns:
                mixed = x.new_empty((count, self.padded_width), dtype=torch.float32)
            launch(
                mixing.mix_in_bands,
                (count, 1),
                (*arguments, mixed),
                (*self._sizes, *bands[:-1], precise, planar),
                bands.options,
            )

    def _round(self, arguments: tuple[Any, ...], planar: bool) -> None:
        count, width = arguments[0].shape
        block, options = plan_unmixed(width, self._group)
        constants = width, *self._grid, block, planar
        launch(tokens.quantize_unmixed, (count, 1), arguments, constants, options)


def to_planar(codes: Tensor) -> Tensor:
    count, width = codes.shape
    planar, block = torch.empty_like(codes), 4096
    grid = count, ceil_div(width, block)
    launch(tokens.separate_columns, grid, (codes, planar), (width, block), Options())
    return planar
