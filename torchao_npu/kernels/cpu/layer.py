"""One layer's operands, bound once.

Decoding calls a layer hundreds of times a token, so they are checked again only after one of
them has moved or changed its shape.
"""

from typing import Any

import torch
from torch import Tensor

from ..operands import Norm, PackedWeight, TokenRule
from ..prepared import Prepared
from . import calls, library
from .binding import Binding, check_fit


class Layer(Prepared):
    checks_operands = True

    def __init__(self, rule: TokenRule, weight: PackedWeight) -> None:
        check_fit(rule, weight)
        super().__init__(library.require(), rule, weight)
        self._rule, self._weight, self._both = _Bound(rule), _Bound(weight), _Bound(rule, weight)
        self._sizes = rule.width, weight.out_features

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        (rule, weight), _held = self._both.get()
        width, n = self._sizes
        return calls.linear(x, bias, width, n, rule, weight)

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        (rule,), _held = self._rule.get()
        return calls.quantize(x, norm, self.rule, rule)

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        (weight,), _held = self._weight.get()
        return calls.matmul(codes, scale, self.rule.bits, bias, dtype, self.weight, weight)


class _Bound:
    def __init__(self, *groups: TokenRule | PackedWeight) -> None:
        self._groups = groups
        self._tensors = [each for group in groups for each in group if isinstance(each, Tensor)]
        # One tuple, replaced whole, so that other threads never see half of it.
        self._cached: tuple[Any, ...] = (None, (), None)
        self.get()

    def get(self) -> tuple[list[bytes], object]:
        """Each group as the C++ reads it, and whatever must stay alive during the call."""
        known, readers, result = self._cached
        if known == [read() for read in readers]:
            return result
        binding = Binding()
        bound = [binding.operands(group) for group in self._groups]
        # `memory.placement` at half the cost: strides and a count fix a shape.
        readers = [
            read
            for each in self._tensors
            for read in (each.data_ptr, each.stride, each.numel, each.untyped_storage().nbytes)
        ]
        known = None if binding.copied else [read() for read in readers]
        self._cached = known, readers, (bound, None)
        return bound, binding
