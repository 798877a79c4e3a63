"""A differentiable stand-in for a group whose input rule is learned."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...algorithms.linalg import on_host
from ...algorithms.products import rough_linear
from ...transforms import Transform
from ..options import CalibrationOptions
from .rule_changes import RuleChanges
from .solve_weights import SolvedLayer


class _RoundedInput(NamedTuple):
    """What the layers of a group share in one forward pass."""

    x: Tensor
    restored: Tensor  # `x` after it has been transformed, rounded and transformed back
    norms: Tensor  # (..., 1), of the transformed tokens
    inverse: Transform  # the one that the weights get


class TrainableInput:
    """A group's shift, channel scales, Kronecker factors and clip ratio.

    The weights are solved afterwards, so here their rounding is noise of the size it will have.
    """

    def __init__(
        self,
        layers: list[SolvedLayer],
        matrices: list[Tensor],
        channel_sizes: Tensor,
        seed: int,
        options: CalibrationOptions,
    ) -> None:
        start, recipe = layers[0].rule, layers[0].recipe
        self.matrices, transform = matrices, start.transform
        self.generator = torch.Generator().manual_seed(seed)
        device = matrices[0].device
        self.rule = RuleChanges(start, recipe, options.min_clip_ratio, device, channel_sizes)
        # The deviation of each row's rounding noise, for a transformed row of norm one.
        deviation = (options.gptq_noise_share / 12) ** 0.5
        self.noise = [
            _step_sizes(layer) * deviation / _row_norms(transform, matrix)
            for layer, matrix in zip(layers, matrices, strict=True)
        ]
        self.shared: _RoundedInput | None = None

    def forward(self, index: int, x: Tensor) -> Tensor:
        """The output (..., out) of the group's layer `index`, without its bias."""
        if self.shared is None or self.shared.x is not x or index == 0:
            self.shared = self._round(x)
        shared, matrix = self.shared, self.matrices[index]
        y = rough_linear(shared.restored, matrix)
        row_norms = torch.linalg.vector_norm(shared.inverse.apply(matrix), dim=-1)
        bits = torch.randint(2, y.shape, generator=self.generator, dtype=torch.int8, device="cpu")
        signs = (2 * bits - 1).to(y)
        return y + shared.norms * signs * (row_norms * self.noise[index])

    def _round(self, x: Tensor) -> _RoundedInput:
        rule = self.rule.current()
        transformed = rule.apply(x)
        rounded = rule.grid.fake_quantize_tokens(transformed, self.rule.clip_ratio())
        inverse = _inverse_transpose(rule.transform)
        restored = inverse.restore_weight(rounded)
        if rule.shift is not None:
            restored = restored + rule.shift
        norms = torch.linalg.vector_norm(transformed, dim=-1, keepdim=True)
        return _RoundedInput(x, restored, norms, inverse)


def _inverse_transpose(transform: Transform) -> Transform:
    """As `Transform.inverse_transpose`, but in float32 and on the factors' device."""
    left, right = (
        None if factor is None else torch.linalg.inv(on_host(factor)).mT.to(factor.device)
        for factor in (transform.left, transform.right)
    )
    scale = None if transform.pre_scale is None else 1 / transform.pre_scale
    return replace(transform, left=left, right=right, pre_scale=scale)


def _row_norms(transform: Transform, matrix: Tensor) -> Tensor:
    return torch.linalg.vector_norm(transform.apply_to_weight(matrix), dim=-1).clamp(min=1e-30)


def _step_sizes(layer: SolvedLayer) -> Tensor:
    """Of each row, as a mean over its groups."""
    scale, groups = layer.plain.scale[0, :, 0], layer.plain.group_scale
    if groups is None:
        return scale
    return scale * layer.scheme.weight_grid.decode_scales(groups[0]).mean(-1)
