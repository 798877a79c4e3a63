"""The back end's functions, and a layer that checks its weight only once."""

import torch
from torch import Tensor

from ..memory import placement
from ..operands import Norm, PackedWeight, TokenRule
from ..prepared import Prepared
from .multiplier import Multiplier, rejects
from .plans import MAX_BANDED_COLUMNS
from .quantizer import Quantizer

__all__ = ["accumulate", "linear", "matmul", "prepare", "quantize", "rejects", "route"]


def route(rule: TokenRule, weight: PackedWeight, dtype: torch.dtype) -> str:
    if rule.mixes and rule.columns > MAX_BANDED_COLUMNS:
        return "cuda-triton, after a float32 transform in PyTorch"
    return "cuda-triton"


def quantize(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    return Quantizer(rule, x.device)(x, norm)


def accumulate(codes: Tensor, bits: int, weight: PackedWeight) -> Tensor:
    return Multiplier(weight, codes.device)(codes, None, None, torch.int32)


def matmul(
    codes: Tensor,
    token_scale: Tensor,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return Multiplier(weight, codes.device)(codes, token_scale, bias, dtype)


def linear(x: Tensor, rule: TokenRule, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    return _linear(x, bias, *_bind(rule, weight))


def _bind(rule: TokenRule, weight: PackedWeight) -> tuple[Quantizer, Multiplier]:
    if rule.rows * rule.columns != weight.width:
        raise ValueError(
            f"the rule gives {rule.rows * rule.columns} codes, but the weight reads {weight.width}"
        )
    return Quantizer(rule, weight.qdata.device), Multiplier(weight, weight.qdata.device)


def _linear(x: Tensor, bias: Tensor | None, quantizer: Quantizer, multiplier: Multiplier) -> Tensor:
    if quantizer.writes_planar and multiplier.reads_planar:
        return multiplier.run(*quantizer(x, None, planar=True), bias, x.dtype, planar=True)
    return multiplier(*quantizer(x, None), bias, x.dtype)


class Layer(Prepared):
    """Its operands are checked again only after one of them has moved or changed its shape."""

    def __init__(self, rule: TokenRule, weight: PackedWeight) -> None:
        super().__init__(None, rule, weight)
        self._tensors = [each for each in (*rule, *weight) if isinstance(each, Tensor)]
        # One tuple, replaced whole, so that other threads never see half of it.
        self._cached: tuple = (None,)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = _linear(x.reshape(-1, self.rule.width), bias, *self._bound())
        return y.view(*x.shape[:-1], self.weight.out_features)

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        quantizer, _ = self._bound()
        codes, scale = quantizer(x.reshape(-1, self.rule.width), norm)
        return codes.view(*x.shape[:-1], codes.shape[-1]), scale.view(x.shape[:-1])

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        _, multiplier = self._bound()
        y = multiplier(codes.reshape(-1, codes.shape[-1]), scale.reshape(-1), bias, dtype)
        return y.view(*scale.shape, self.weight.out_features)

    def _bound(self) -> tuple[Quantizer, Multiplier]:
        cached = self._cached
        state = [*map(placement, self._tensors)]
        if cached[0] == state:
            return cached[1]
        bound = _bind(self.rule, self.weight)
        # A contiguous copy would miss later changes, and hold the weight twice.
        if all(each.is_contiguous() for each in self._tensors):
            self._cached = state, bound
        return bound


prepare = Layer
