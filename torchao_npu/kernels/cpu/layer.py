"""One layer's operands, bound once.

Decoding calls a layer hundreds of times a token, so they are checked again only after one of
them has moved.
"""

from typing import Any

import torch
from torch import Tensor

from ..operands import Norm, PackedWeight, TokenRule
from ..prepared import Prepared
from . import calls, library
from .binding import Binding, check_fit

_address = Tensor.data_ptr


class Layer(Prepared):
    checks_operands = True

    def __init__(self, rule: TokenRule, weight: PackedWeight) -> None:
        check_fit(rule, weight)
        super().__init__(library.require(), rule, weight)
        self._tensors = [operand for operand in (*rule, *weight) if isinstance(operand, Tensor)]
        # One tuple, replaced whole, so that other threads never see half of it.
        self._cached: tuple[Any, ...] = (None,)
        self._bound()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        _, rule, weight, _held = self._bound()
        return calls.linear(x, bias, self.rule.width, self.weight.out_features, rule, weight)

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        _, rule, _, _held = self._bound()
        return calls.quantize(x, norm, self.rule, rule)

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        _, _, weight, _held = self._bound()
        return calls.matmul(codes, scale, self.rule.bits, bias, dtype, self.weight, weight)

    def _bound(self) -> tuple[Any, ...]:
        """Addresses, the bound rule and weight, and whatever must stay alive during the call."""
        cached, addresses = self._cached, [*map(_address, self._tensors)]
        if cached[0] == addresses:
            return cached
        binding = Binding()
        bound = binding.rule(self.rule), binding.weight(self.weight)
        self._cached = (None if binding.copied else addresses, *bound, None)
        return addresses, *bound, binding
