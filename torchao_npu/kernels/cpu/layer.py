"""One layer's operands, bound once.

Decoding calls a layer hundreds of times a token, so they are checked again only after one of
them has moved or changed its shape.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..operands import Norm, PackedWeight, TokenRule
from ..prepared import Prepared
from . import calls, library
from .binding import Binding, check_fit

_address, _strides, _count = Tensor.data_ptr, Tensor.stride, Tensor.numel
_capacity = torch.UntypedStorage.nbytes


class Layer(Prepared):
    checks_operands = True

    def __init__(self, rule: TokenRule, weight: PackedWeight) -> None:
        check_fit(rule, weight)
        super().__init__(library.require(), rule, weight)
        self._rule, self._weight = _Bound(rule, Binding.rule), _Bound(weight, Binding.weight)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        (rule, _held), (weight, _also_held) = self._rule.get(), self._weight.get()
        return calls.linear(x, bias, self.rule.width, self.weight.out_features, rule, weight)

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        rule, _held = self._rule.get()
        return calls.quantize(x, norm, self.rule, rule)

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        weight, _held = self._weight.get()
        return calls.matmul(codes, scale, self.rule.bits, bias, dtype, self.weight, weight)


class _Bound:
    def __init__(self, operands: TokenRule | PackedWeight, bind: Callable[..., bytes]) -> None:
        self._operands, self._bind = operands, bind
        self._tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        # One tuple, replaced whole, so that other threads never see half of it.
        self._cached: tuple[Any, ...] = (None, (), None)
        self.get()

    def get(self) -> tuple[bytes, object]:
        """The operands as the C++ reads them, and whatever must stay alive during the call."""
        known, storages, result = self._cached
        if known == self._placement(storages):
            return result
        binding = Binding()
        bound = self._bind(binding, self._operands)
        storages = [tensor.untyped_storage() for tensor in self._tensors]
        self._cached = (
            None if binding.copied else self._placement(storages),
            storages,
            (bound, None),
        )
        return bound, binding

    def _placement(self, storages: list[torch.UntypedStorage]) -> list[Any]:
        """`binding.placement` of all, at half the cost: strides and a count fix a shape."""
        tensors = self._tensors
        return [
            *map(_address, tensors),
            *map(_strides, tensors),
            *map(_count, tensors),
            *map(_capacity, storages),
        ]
