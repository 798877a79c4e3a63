"""One layer's operands, bound once.

Decoding calls a layer hundreds of times a token, so they are checked again only after one of
them has moved.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..operands import FLOAT_DTYPES, Norm, PackedWeight, TokenRule
from ..prepared import Prepared
from . import library
from .binding import DTYPE_CODES, Binding, check

_FLOAT_CODES = {dtype: DTYPE_CODES[dtype] for dtype in FLOAT_DTYPES}
_thread_count, _address = torch.get_num_threads, Tensor.data_ptr


class Layer(Prepared):
    checks_operands = True

    def __init__(self, rule: TokenRule, weight: PackedWeight) -> None:
        if rule.rows * rule.columns != weight.width:
            raise ValueError(
                f"tokens of {rule.rows} x {rule.columns} codes do not fit a weight of width "
                f"{weight.width}"
            )
        super().__init__(library.require(), rule, weight)
        self._tensors = [operand for operand in (*rule, *weight) if isinstance(operand, Tensor)]
        # One tuple, replaced whole, so that other threads never see half of it.
        self._cached: tuple[Any, ...] = (None,)
        self._bound()

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        _, rule, weight, _held = self._bound()
        leading, n = x.shape[:-1], self.weight.out_features
        x = _checked("x", x, (*leading, self.rule.width), FLOAT_DTYPES)
        if bias is not None:
            bias = _checked("bias", bias, (n,), FLOAT_DTYPES)
        y = x.new_empty((*leading, n))
        self.backend.linear(
            library.rank,
            _thread_count(),
            x.data_ptr(),
            _FLOAT_CODES[x.dtype],
            math.prod(leading),
            rule,
            weight,
            y.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else _FLOAT_CODES[bias.dtype],
        )
        return y

    def quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        _, rule, _, _held = self._bound()
        leading, width = x.shape[:-1], self.rule.width
        x = _checked("x", x, (*leading, width), FLOAT_DTYPES)
        gain, bias, eps = norm or (None, None, 0.0)
        if gain is not None:
            gain = _checked("the norm's weight", gain, (width,), (torch.float32,))
        if bias is not None:
            bias = _checked("the norm's bias", bias, (width,), (torch.float32,))
        codes = x.new_empty((*leading, self.weight.width), dtype=torch.int8)
        scale = x.new_empty(leading, dtype=torch.float32)
        self.backend.quantize(
            library.rank,
            _thread_count(),
            x.data_ptr(),
            _FLOAT_CODES[x.dtype],
            math.prod(leading),
            rule,
            0 if gain is None else gain.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            eps,
            codes.data_ptr(),
            scale.data_ptr(),
        )
        return codes, scale

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        _, _, weight, _held = self._bound()
        leading, n = scale.shape, self.weight.out_features
        codes = _checked("codes", codes, (*leading, self.weight.width), (torch.int8,))
        scale = _checked("token_scale", scale, leading, (torch.float32,))
        if bias is not None:
            bias = _checked("bias", bias, (n,), FLOAT_DTYPES)
        y = scale.new_empty((*leading, n), dtype=dtype)
        self.backend.matmul(
            library.rank,
            _thread_count(),
            codes.data_ptr(),
            scale.data_ptr(),
            math.prod(leading),
            self.rule.bits,
            weight,
            y.data_ptr(),
            _FLOAT_CODES[dtype],
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else _FLOAT_CODES[bias.dtype],
        )
        return y

    def _bound(self) -> tuple[Any, ...]:
        """Addresses, the bound rule and weight, and whatever must stay alive during the call."""
        cached, addresses = self._cached, [*map(_address, self._tensors)]
        if cached[0] == addresses:
            return cached
        binding = Binding()
        bound = binding.rule(self.rule), binding.weight(self.weight)
        self._cached = (None if binding.copied else addresses, *bound, None)
        return addresses, *bound, binding


def _checked(name: str, x: Tensor, shape: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if x.shape != shape or x.dtype not in dtypes or not x.is_cpu or not x.data_ptr():
        check(name, x, tuple(shape), *dtypes)  # of those, only an empty tensor passes
    return x.resolve_neg().contiguous()
