"""Checks tensors and turns them into addresses. The C++ trusts whatever passes here."""

from typing import Any

import torch
from torch import Tensor

from ...formats import InputRule
from ...layouts import LAYOUTS
from ..groups import has_group_kernel
from ..memory import fits_its_storage
from ..operands import PackedWeight
from . import library
from .groups import native_groups

# In the order of the enums in csrc/api.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3}
LAYOUT_NAMES = ("int4pack", "int8", "marlin_qqq", "marlin_qqq_g128")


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


def checked(name: str, x: Any, shape: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """An argument that changes from call to call, or a contiguous copy of it."""
    usual = x is not None and x.shape == shape and x.dtype in dtypes and x.is_cpu
    if usual and x.is_contiguous() and not x.is_neg() and x.data_ptr():
        # A storage may have been shrunk under its tensor.
        offset = x.storage_offset()
        end = x.nbytes + offset * x.itemsize if offset else x.nbytes
        if end <= x.untyped_storage().nbytes():
            return x
    check(name, x, tuple(shape), *dtypes)
    return x.resolve_neg().contiguous()


class Addresses:
    """Builds the C++'s structs, and keeps alive the memory that they point to."""

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self.copied = False  # a strided operand was copied, so these addresses serve one call

    def rule(self, rule: InputRule) -> bytes:
        transform = rule.transform
        width, rows, columns = transform.width, transform.rows, transform.columns
        if min(rows, columns) < 1 or not 0 < width <= rows * columns < 2**31:
            raise ValueError(f"cannot view a token of width {width} as {rows} x {columns}")
        if (rule.static_scale is None) != (rule.static_offset is None):
            raise ValueError("static_scale and static_offset must be given together")
        return library.require().rule(
            width,
            rows,
            columns,
            rule.bits,
            rule.clip_ratio,
            self._optional("shift", rule.shift, (width,)),
            self._optional("pre_scale", transform.pre_scale, (width,)),
            self._optional("left", transform.left, (rows, rows)),
            self._optional("right", transform.right, (columns, columns)),
            self._optional("static_scale", rule.static_scale, (1,)),
            self._optional("static_offset", rule.static_offset, (1,)),
            *([native_groups(rule.grid)] if rule.grid.group_size else []),
        )

    def weight(self, weight: PackedWeight) -> bytes:
        n = weight.out_features
        # From the layout of that name, which is the one that the C++ reads.
        name = weight.scheme.layout.name
        scheme = weight.scheme._replace(layout=LAYOUTS[name])
        signatures = scheme.signatures(n, weight.width)
        for field, (shape, dtype) in signatures.items():
            check(field, getattr(weight, field), shape, dtype)
        codes, row_bytes = self._rows(weight.qdata)
        groups: tuple[Any, ...] = ()
        if has_group_kernel(scheme):
            group_scale, stride = self._rows(weight.group_scale)
            groups = native_groups(scheme.weight_grid), native_groups(scheme.token_grid), stride
        else:
            group_scale = self._hold(weight.group_scale) if "group_scale" in signatures else 0
        return library.require().weight(
            LAYOUT_NAMES.index(name),
            n,
            weight.width,
            row_bytes,
            codes,
            self._hold(weight.scale),
            group_scale,
            self._optional("quant_bias", weight.quant_bias, (n,), torch.int32),
            self._optional("bias_correction", weight.bias_correction, (n,)),
            *groups,
        )

    def _rows(self, matrix: Any) -> tuple[int, int]:
        """The address of a matrix whose rows may lie apart, and the bytes from one to the next."""
        sliced = matrix.stride(1) == 1
        stride = matrix.stride(0) if sliced else matrix.shape[1]
        return self._hold(matrix, as_it_is=sliced), stride * matrix.element_size()

    def _optional(
        self,
        name: str,
        tensor: Tensor | None,
        shape: tuple[int, ...],
        dtype: torch.dtype = torch.float32,
    ) -> int:
        if tensor is None:
            return 0
        check(name, tensor, shape, dtype)
        return self._hold(tensor)

    def _hold(self, tensor: Any, as_it_is: bool = False) -> int:
        if not (as_it_is or tensor.is_contiguous()):
            tensor, self.copied = tensor.contiguous(), True
        self.held.append(tensor)
        return tensor.data_ptr()
