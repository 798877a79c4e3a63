"""A packed weight, or a stack of experts, with checked tensors, and the launches that use it."""

import torch
from torch import Tensor

from ...formats import FLOAT_DTYPES
from ...layouts import ceil_div
from ..kernel import PLANAR
from ..operands import PackedWeight
from . import experts, products
from .checks import operand, optional
from .kernel import is_interpreted, reads_planar
from .launching import Options, card_of, launch
from .plans import groups_of, plan_experts, plan_matmul
from .quantizer import to_planar

_SUMMED_ROWS = 512  # by one program of `add_splits`


class Multiplier:
    def __init__(self, weight: PackedWeight, device: torch.device) -> None:
        layout, n, k = weight.scheme.layout.name, weight.out_features, weight.width
        self._layout, stack = layout, weight.qdata.shape[:-2]
        checked: dict[str, Tensor | None] = {"group_scale": None}
        for name, (shape, dtype) in weight.scheme.signatures(n, k).items():
            checked[name] = operand(name, getattr(weight, name), device, (*stack, *shape), dtype)
        for name, dtype in (("quant_bias", torch.int32), ("bias_correction", torch.float32)):
            checked[name] = optional(name, getattr(weight, name), device, (*stack, n), dtype)
        self.weight, self.device = weight._replace(**checked), device  # type: ignore[arg-type]
        self.groups, token_grid = groups_of(weight.scheme), weight.scheme.token_grid
        self._token_groups = (token_grid.group_count(k),) if token_grid.group_size else ()
        self.reads_planar = reads_planar(weight)
        self._card = card_of(device)
        self._stride = weight.qdata.shape[-1] * weight.qdata.itemsize

    def __call__(
        self, codes: Tensor, token_scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """With no `token_scale`, it gives the integer sums."""
        codes, token_scale, planar = self._tokens(codes, token_scale, readers=1)
        return self.run(codes, token_scale, bias, dtype, planar)

    def _tokens(
        self, codes: Tensor, token_scale: Tensor | None, readers: int
    ) -> tuple[Tensor, Tensor | None, bool]:
        """Checked codes and scales, and whether the codes are now planar."""
        count, is_planar = codes.shape[0], self.reads_planar and codes.dtype is PLANAR
        if is_planar:
            codes = codes.view(torch.int8)
        codes = operand("codes", codes, self.device, (count, self.weight.width), torch.int8)
        shape = count, *self._token_groups
        token_scale = optional("token_scale", token_scale, self.device, shape, torch.float32)
        # Many tokens are read many times, so it pays to sort their columns once.
        if self.reads_planar and not is_planar and count > 16 * readers:
            return to_planar(codes), token_scale, True
        return codes, token_scale, is_planar

    def _scales(self, token_scale: Tensor | None) -> tuple[Tensor | None, ...]:
        """Those of the tokens' groups, of whole tokens, and of the weight's rows."""
        if self._token_groups:
            return token_scale, None, self.weight.scale
        return None, token_scale, None if token_scale is None else self.weight.scale

    def grouped(
        self, codes: Tensor, token_scale: Tensor | None, ends: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`BoundLinear.grouped_matmul` in one launch, for which the host never reads `ends`."""
        weight, count, stack = self.weight, codes.shape[0], len(self.weight.qdata)
        layout, n, k = self._layout, weight.out_features, weight.width
        ends = operand("ends", ends, self.device, (stack,), torch.int32, torch.int64)
        codes, token_scale, planar = self._tokens(codes, token_scale, readers=stack)
        plan = plan_experts(count, stack, layout, self.groups, n, self._card)
        y = codes.new_empty((count, n), dtype=dtype)
        # Each range may end in a tile of one token, and so may the tokens after the last range.
        most_tiles = min(count, (count + (stack + 1) * (plan.tokens - 1)) // plan.tokens)
        parts = weight.qdata, weight.group_scale, weight.scale
        sizes = (0 if part is None else part.shape[1:].numel() for part in parts)
        token_groups, *scales = self._scales(token_scale)
        epilogue = count, y, *scales, weight.quant_bias, weight.bias_correction
        tiling = plan.rows, plan.tokens, plan.depth, plan.one_dot, plan.mx_cores
        launch(
            experts.multiply_groups,
            (ceil_div(n, plan.rows) * most_tiles, 1),
            (codes, token_groups, weight.qdata, weight.group_scale, ends, stack, *epilogue),
            (
                n,
                k,
                self._stride,
                layout,
                *self.groups,
                *sizes,
                *tiling,
                planar,
                not is_interpreted(),
            ),
            plan.options,
        )
        return y

    def run(
        self,
        codes: Tensor,
        token_scale: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
        planar: bool,
    ) -> Tensor:
        """For codes and scales that are known to fit."""
        weight, count = self.weight, codes.shape[0]
        layout, n, k = self._layout, weight.out_features, weight.width
        bias = optional("bias", bias, self.device, (n,), *FLOAT_DTYPES)
        plan = plan_matmul(count, layout, self.groups, n, k, self._card)
        y = codes.new_empty((count, n), dtype=dtype)
        terms = weight.quant_bias, weight.bias_correction, bias
        token_groups, *scales = self._scales(token_scale)
        epilogue = count, y, *scales, *terms
        use_assembly = not is_interpreted()
        partial_sums = None
        if plan.splits > 1:
            kind = torch.float32 if self.groups.size else torch.int32
            partial_sums = codes.new_empty((plan.splits, count, n), dtype=kind)
        tiling = plan.rows, plan.tokens, plan.depth, plan.splits, plan.prefetch, plan.one_dot
        launch(
            products.multiply,
            (ceil_div(n, plan.rows) * ceil_div(count, plan.tokens), plan.splits),
            (codes, token_groups, weight.qdata, weight.group_scale, partial_sums, *epilogue),
            (
                n,
                k,
                self._stride,
                layout,
                *self.groups,
                *tiling,
                plan.mx_cores,
                planar,
                use_assembly,
            ),
            plan.options,
        )
        if partial_sums is not None:
            launch(
                products.add_splits,
                (ceil_div(n, _SUMMED_ROWS), count),
                (partial_sums, *epilogue),
                (n, layout, _SUMMED_ROWS, plan.splits),
                Options(),
            )
        return y
