"""The CPU kernel. A bound layer checks only what changes from call to call."""

import math

import torch
from torch import Tensor

from ...formats import FLOAT_DTYPES, InputRule
from ..groups import takes_groups
from ..kernel import BoundLinear, Kernel, integer_obstacle
from ..operands import Norm, PackedWeight
from . import library
from .addresses import DTYPE_CODES, LAYOUT_NAMES, Addresses, checked

_thread_count = torch.get_num_threads
_FLOAT32, _INT8 = (torch.float32,), (torch.int8,)


def _leading(x: Tensor) -> tuple[int, ...]:
    """All axes but the last. A `torch.Size` is several times as slow to slice and to pass on."""
    return tuple(x.shape)[:-1]


class CPUKernel(Kernel):
    name = "cpu"

    def unavailable_reason(self) -> str | None:
        return library.unavailable_reason()

    def rejects(self, rule: InputRule, weight: PackedWeight | None) -> str | None:
        if takes_groups(rule, weight):
            return None
        return integer_obstacle("CPU", rule, weight, LAYOUT_NAMES)

    def describe(self, rule: InputRule, weight: PackedWeight, dtype: torch.dtype) -> str:
        library.require()
        threads = "" if library.threaded else " (single-threaded)"
        return f"cpu-{library.paths[library.active_isa]}{threads}"

    def bind(self, rule: InputRule, weight: PackedWeight | None) -> BoundLinear:
        if reason := self.rejects(rule, weight):
            raise ValueError(reason)
        return _NativeLinear(self, rule, weight)


class _NativeLinear(BoundLinear):
    """The C++ takes tokens of any rank, so the public methods call it directly."""

    def __init__(self, kernel: Kernel, rule: InputRule, weight: PackedWeight | None) -> None:
        super().__init__(kernel, rule, weight)
        self._addresses = Addresses()
        self._rule = self._addresses.rule(rule)
        self._weight = self._addresses.weight(self.weight) if self.is_matrix else None
        self.is_reusable = not self._addresses.copied
        self._width, self._padded_width, self._bits = rule.width, rule.padded_width, rule.bits
        self._groups = (rule.grid.group_count(rule.padded_width),) if rule.grid.group_size else ()

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        leading, n = _leading(x), self.weight.out_features
        x = checked("x", x, (*leading, self._width), FLOAT_DTYPES)
        if bias is not None:
            bias = checked("bias", bias, (n,), FLOAT_DTYPES)
        y = x.new_empty(*leading, n)
        library.native.linear(
            library.active_isa,
            _thread_count(),
            x.data_ptr(),
            DTYPE_CODES[x.dtype],
            math.prod(leading),
            self._rule,
            self._weight,
            y.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else DTYPE_CODES[bias.dtype],
        )
        return y

    def quantize(self, x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        leading, width = _leading(x), self._width
        x = checked("x", x, (*leading, width), FLOAT_DTYPES)
        gain, bias, eps = norm or (None, None, 0.0)
        if gain is not None:
            gain = checked("the norm's weight", gain, (width,), _FLOAT32)
        if bias is not None:
            bias = checked("the norm's bias", bias, (width,), _FLOAT32)
        codes = x.new_empty(*leading, self._padded_width, dtype=torch.int8)
        scale = x.new_empty(size=leading + self._groups, dtype=torch.float32)
        library.native.quantize(
            library.active_isa,
            _thread_count(),
            x.data_ptr(),
            DTYPE_CODES[x.dtype],
            math.prod(leading),
            self._rule,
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
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"the output dtype must be one of {FLOAT_DTYPES}, not {dtype}")
        leading = _leading(codes)
        scale = checked("token_scale", scale, leading + self._groups, _FLOAT32)
        return self._multiply(leading, self._own_codes(codes), scale, bias, dtype)

    def accumulate(self, codes: Tensor) -> Tensor:
        if not self.weight.scheme.has_exact_sums:
            raise ValueError(f"{self.weight.scheme.name} has a sum for each group, not for a row.")
        return self._multiply(_leading(codes), codes, None, None, torch.int32)

    _quantize, _matmul = quantize, matmul

    def _multiply(
        self,
        leading: tuple[int, ...],
        codes: Tensor,
        scale: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """An int32 output takes the sums, and needs no scale."""
        n = self.weight.out_features
        codes = checked("codes", codes, (*leading, self._padded_width), _INT8)
        if bias is not None:
            bias = checked("bias", bias, (n,), FLOAT_DTYPES)
        y = codes.new_empty(*leading, n, dtype=dtype)
        library.native.matmul(
            library.active_isa,
            _thread_count(),
            codes.data_ptr(),
            0 if scale is None else scale.data_ptr(),
            math.prod(leading),
            self._bits,
            self._weight,
            y.data_ptr(),
            DTYPE_CODES[dtype],
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else DTYPE_CODES[bias.dtype],
        )
        return y
