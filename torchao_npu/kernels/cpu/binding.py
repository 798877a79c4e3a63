"""Checks tensors and turns them into addresses. The C++ trusts whatever passes here."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..memory import fits_its_storage, placement
from ..operands import PackedWeight, TokenRule
from . import library

# In the order of the enums in csrc/api.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}
_LAYOUTS = ("int4pack", "int8", "marlin_qqq", "marlin_qqq_g128")
_BOUND: dict[tuple[Any, ...], tuple[bytes, list[weakref.ref]]] = {}


def check(name: str, tensor: Any, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}; move it to the CPU for the CPU kernels")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")
    if tensor.numel() and not (tensor.data_ptr() and fits_its_storage(tensor)):
        raise ValueError(
            f"{name} has no memory: its storage was freed or shrunk, or it wraps other tensors"
        )


def rejects(weight: PackedWeight) -> str | None:
    return weight.unreadable("CPU", _LAYOUTS)


def check_bits(bits: int) -> None:
    if bits not in (4, 8):
        raise ValueError(f"tokens have 4 or 8 bits, not {bits}")


def check_fit(rule: TokenRule, weight: PackedWeight) -> None:
    if rule.rows * rule.columns != weight.width:
        raise ValueError(
            f"tokens of {rule.rows} x {rule.columns} codes do not fit a weight of width "
            f"{weight.width}"
        )


class Binding:
    """Hands out addresses, and keeps alive the memory behind them."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self.copied = False  # a strided operand was copied, so these addresses serve one call

    def address(
        self, name: str, tensor: Tensor | None, shape: tuple[int, ...], *dtypes: torch.dtype
    ) -> int:
        """Of the tensor's values in contiguous order."""
        check(name, tensor, shape, *dtypes)
        return self._hold(tensor)

    def floats(self, name: str, tensor: Tensor | None, *shape: int) -> int:
        """Of an optional float32 operand; 0 if it is absent."""
        return 0 if tensor is None else self.address(name, tensor, shape, torch.float32)

    def operands(self, operands: TokenRule | PackedWeight) -> bytes:
        return self.rule(operands) if isinstance(operands, TokenRule) else self.weight(operands)

    def rule(self, rule: TokenRule) -> bytes:
        width, rows, columns = rule.width, rule.rows, rule.columns
        check_bits(rule.bits)
        if min(rows, columns) < 1 or not 0 < width <= rows * columns < 2**31:
            raise ValueError(f"cannot view a token of width {width} as {rows} x {columns}")
        if (rule.static_scale is None) != (rule.static_offset is None):
            raise ValueError("static_scale and static_offset must be given together")
        return library.require().rule(
            *(width, rows, columns, rule.bits, rule.clip_ratio),
            self.floats("shift", rule.shift, width),
            self.floats("pre_scale", rule.pre_scale, width),
            self.floats("left", rule.left, rows, rows),
            self.floats("right", rule.right, columns, columns),
            self.floats("static_scale", rule.static_scale, 1),
            self.floats("static_offset", rule.static_offset, 1),
        )

    def weight(self, weight: PackedWeight) -> bytes:
        layout, n, width, qdata = weight[:4]
        if reason := rejects(weight):
            raise ValueError(reason)
        padded = -(-n // 64) * 64
        if layout == "int8":
            check("qdata", qdata, (n, width), torch.int8)
        elif layout == "int4pack":
            check("qdata", qdata, (n, -(-width // 8)), torch.int32)
        else:
            check("qdata", qdata, (-(-width // 16), 2 * padded), torch.int32)
        scale_shape = (1, padded) if layout.startswith("marlin") else (n, 1)
        group_scale = quant_bias = 0
        if layout == "marlin_qqq_g128":
            groups = (-(-width // 128), padded)
            group_scale = self.address("group_scale", weight.group_scale, groups, torch.float16)
        if weight.quant_bias is not None:
            quant_bias = self.address("quant_bias", weight.quant_bias, (n,), torch.int32)
        sliced = qdata.stride(1) == 1  # the kernels follow a stride between rows
        row_stride = qdata.stride(0) if sliced else qdata.shape[1]
        return library.require().weight(
            *(_LAYOUTS.index(layout), n, width, row_stride * qdata.element_size()),
            self._hold(qdata, as_it_is=sliced),
            self.address("scale", weight.scale, scale_shape, torch.float32),
            group_scale,
            quant_bias,
            self.floats("bias_correction", weight.bias_correction, n),
        )

    def _hold(self, tensor: Any, as_it_is: bool = False) -> int:
        if not (as_it_is or tensor.is_contiguous()):
            tensor, self.copied = tensor.contiguous(), True
        self.held.append(tensor)
        return tensor.data_ptr()


def bound(operands: TokenRule | PackedWeight) -> tuple[bytes, object]:
    """The operands as the C++ reads them, and whatever must stay alive during the call.

    Decoding brings the same ones for every token, and their checks outlast a small kernel. So the
    result is remembered while their tensors live and keep their placement.
    """
    key = tuple([(id(o), placement(o)) if type(o) is Tensor else o for o in operands])
    if known := _BOUND.get(key):
        return known
    binding, tensors = Binding(), [o for o in operands if isinstance(o, Tensor)]
    result = binding.operands(operands)
    if not binding.copied and tensors and all(type(t) is Tensor for t in tensors):
        _BOUND[key] = result, [weakref.ref(t, lambda _: _BOUND.pop(key, 0)) for t in tensors]
    return result, binding
