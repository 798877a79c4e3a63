"""A layer bound to one back end, so that eager calls need not pass the dispatcher."""

from typing import Any

import torch
from torch import Tensor

from .operands import Norm, PackedWeight, TokenRule


class Prepared:
    """Its methods take tokens of any rank. A back end may override them with shorter routes."""

    checks_operands = False  # whether a caller may pass input that it has not checked

    def __init__(self, backend: Any, rule: TokenRule, weight: PackedWeight) -> None:
        self.backend, self.rule, self.weight = backend, rule, weight

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.matmul(*self.quantize(x, None), bias, x.dtype)

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        codes, scale = self.backend.quantize(x.reshape(-1, self.rule.width), self.rule, norm)
        return codes.view(*x.shape[:-1], codes.shape[-1]), scale.view(x.shape[:-1])

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tokens = codes.reshape(-1, codes.shape[-1]), scale.reshape(-1)
        y = self.backend.matmul(*tokens, self.rule.bits, self.weight, bias, dtype)
        return y.view(*scale.shape, self.weight.out_features)
