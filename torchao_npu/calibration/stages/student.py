"""A group of quantized layers whose codes are fixed, and whose other numbers can be trained."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._utils import ranks
from ...algorithms.products import rough_linear
from ...layers import Slot
from ...tensor import AffineQuantizedTensor
from ..capture.block_pair import BlockPair
from ..options import CalibrationOptions
from ..recipe import Recipe
from .descent import standing_in
from .rule_changes import RuleChanges


class _Outputs:
    """One layer's row scales and bias."""

    def __init__(self, weight: Any, device: torch.device) -> None:
        self.weight = weight
        rows = weight.spec.out_features
        self.log_gains = torch.zeros(rows, dtype=torch.float32, device=device, requires_grad=True)
        self.bias_steps = torch.zeros_like(self.log_gains, requires_grad=True)
        self._scale_rows = _row_of_each_scale(weight)
        # Each output's typical size, or zeros until one has been seen.
        self.bias_unit = torch.zeros_like(self.log_gains)

    def stored_scale(self) -> Tensor:
        """The weight's `scale`, as its layout stores it."""
        return self.weight.scale * self.log_gains.exp().to(self.weight.device)[self._scale_rows]

    def bias(self) -> Tensor | None:
        if self.weight.bias_correction is None:
            return None
        start = self.weight.bias_correction.to(self.bias_steps)
        return start + self.bias_steps * self.bias_unit

    def product(self, tokens: Tensor) -> Tensor:
        """The output for tokens that are transformed and rounded."""
        weight = self.weight.to(tokens.device)
        plain = weight.get_plain()
        sums = rough_linear(tokens, weight.spec.scheme.weight_grid.levels(plain))
        y = sums * (plain.scale[:, 0] * self.log_gains.exp())
        if not self.bias_unit.any():
            self.bias_unit = y.detach().flatten(0, -2).abs().median(0).values
        return y if (bias := self.bias()) is None else y + bias


class StudentGroup:
    """Layers that share an input rule. Their weights stay where they are, and are not changed."""

    def __init__(
        self,
        slots: tuple[Slot, ...],
        recipe: Recipe,
        device: torch.device,
        options: CalibrationOptions,
    ) -> None:
        self.slots, self._rates = slots, options.distillation_rates
        self._outputs = [_Outputs(slot.weight, device) for slot in slots]
        rule = self._outputs[0].weight.input_rule()
        rule = rule.with_tensors(
            **{name: t.to(device).clone() for name, t in rule.tensors().items()}
        )
        if recipe.served_grid is not None and recipe.has_served_grid:
            rule = replace(rule, grid=recipe.served_grid)
        # No `shift_unit`: with fixed codes, a change of the shift does what one of the bias does.
        self._rule = RuleChanges(rule, recipe, options.min_clip_ratio, device)

    def parameters(self) -> list[dict]:
        """Parameter groups for an optimizer."""
        groups = self._rule.parameters(self._rates)
        for outputs in self._outputs:
            if outputs.weight.spec.scheme.weight_grid.has_row_scale:
                groups.append({"params": [outputs.log_gains], "lr": self._rates.row_scale})
            if outputs.weight.bias_correction is not None:
                groups.append({"params": [outputs.bias_steps], "lr": self._rates.shift})
        return groups

    def share_bias_units(self) -> None:
        """Each rank measures them on its own samples, but all must end with the same biases."""
        ranks.max_(*(outputs.bias_unit for outputs in self._outputs))

    @torch.no_grad()
    def weights(self, as_served: bool = False) -> dict[Slot, AffineQuantizedTensor]:
        """New weights with the numbers as they are now. They share the old ones' codes.

        With `as_served`, they round tokens as a target's server will, and not as their config says.
        """
        rule, weights = self._rule.result(), {}
        for slot, outputs in zip(self.slots, self._outputs, strict=True):
            old = outputs.weight
            changes = {name: tensor.clone() for name, tensor in rule.tensors().items()}
            changes["scale"] = outputs.stored_scale()
            if (bias := outputs.bias()) is not None:
                changes["bias_correction"] = bias
            weight = old.with_tensors(**{name: t.to(old.device) for name, t in changes.items()})
            grid = rule.grid.name if as_served else old.spec.token_grid
            weight.spec = replace(weight.spec, clip_ratio=rule.clip_ratio, token_grid=grid)
            weights[slot] = weight
        return weights

    @contextmanager
    def differentiable_in(self, pair: BlockPair) -> Iterator[None]:
        """For a while, these layers of `pair.quantized_block` pass gradients to the parameters."""
        latest: list[Tensor] = []  # an input and its rounded form, which the layers share

        def product(outputs: _Outputs, x: Tensor) -> Tensor:
            if not latest or latest[0] is not x or outputs is self._outputs[0]:
                rule, clip_ratio = self._rule.current(), self._rule.clip_ratio()
                latest[:] = x, rule.grid.fake_quantize_tokens(rule.apply(x), clip_ratio)
            return outputs.product(latest[1])

        with ExitStack() as stack:
            for slot, outputs in zip(self.slots, self._outputs, strict=True):
                layer = pair.inside(pair.quantized_block, slot).module
                stack.enter_context(standing_in(layer, partial(product, outputs)))
            yield


def _row_of_each_scale(weight: Any) -> Tensor:
    """A layout may permute and pad its scales, or multiply them all by a power of two."""
    plain = weight.get_plain()
    rows = torch.arange(len(plain.scale), device=weight.device).to(plain.scale)[:, None]
    numbered = weight.spec.scheme.pack(plain._replace(scale=rows)).scale
    units = weight.spec.scheme.pack(plain._replace(scale=torch.ones_like(rows))).scale
    return (numbered / units).nan_to_num(0).long()
