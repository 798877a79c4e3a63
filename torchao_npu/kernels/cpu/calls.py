"""The native calls on a bound rule and weight. They check what changes from call to call."""

import math
from typing import Any

import torch
from torch import Tensor

from ..operands import FLOAT_DTYPES, Norm, PackedWeight, TokenRule
from . import library
from .binding import DTYPE_CODES, check

_thread_count = torch.get_num_threads


def linear(
    x: Tensor, bias: Tensor | None, width: int, n: int, bound_rule: bytes, bound_weight: bytes
) -> Tensor:
    leading = x.shape[:-1]
    x = _checked("x", x, (*leading, width), FLOAT_DTYPES)
    if bias is not None:
        bias = _checked("bias", bias, (n,), FLOAT_DTYPES)
    y = x.new_empty(*leading, n)
    library.native.linear(
        library.rank,
        _thread_count(),
        x.data_ptr(),
        DTYPE_CODES[x.dtype],
        math.prod(leading),
        bound_rule,
        bound_weight,
        y.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if bias is None else DTYPE_CODES[bias.dtype],
    )
    return y


def quantize(x: Tensor, norm: Norm | None, rule: TokenRule, bound: bytes) -> tuple[Tensor, Tensor]:
    leading, width = x.shape[:-1], rule.width
    x = _checked("x", x, (*leading, width), FLOAT_DTYPES)
    gain, bias, eps = norm or (None, None, 0.0)
    if gain is not None:
        gain = _checked("the norm's weight", gain, (width,), (torch.float32,))
    if bias is not None:
        bias = _checked("the norm's bias", bias, (width,), (torch.float32,))
    codes = x.new_empty(*leading, rule.rows * rule.columns, dtype=torch.int8)
    scale = x.new_empty(leading, dtype=torch.float32)
    library.native.quantize(
        library.rank,
        _thread_count(),
        x.data_ptr(),
        DTYPE_CODES[x.dtype],
        math.prod(leading),
        bound,
        0 if gain is None else gain.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        eps,
        codes.data_ptr(),
        scale.data_ptr(),
    )
    return codes, scale


def matmul(
    codes: Tensor,
    scale: Tensor | None,
    bits: int,
    bias: Tensor | None,
    dtype: torch.dtype,
    weight: PackedWeight,
    bound: bytes,
) -> Tensor:
    """An int32 output takes the sums, and needs no scale."""
    leading, n = codes.shape[:-1], weight.out_features
    codes = _checked("codes", codes, (*leading, weight.width), (torch.int8,))
    if dtype is not torch.int32:
        scale = _checked("token_scale", scale, leading, (torch.float32,))
    if bias is not None:
        bias = _checked("bias", bias, (n,), FLOAT_DTYPES)
    y = codes.new_empty(*leading, n, dtype=dtype)
    library.native.matmul(
        library.rank,
        _thread_count(),
        codes.data_ptr(),
        0 if scale is None else scale.data_ptr(),
        math.prod(leading),
        bits,
        bound,
        y.data_ptr(),
        DTYPE_CODES[dtype],
        0 if bias is None else bias.data_ptr(),
        0 if bias is None else DTYPE_CODES[bias.dtype],
    )
    return y


def _checked(name: str, x: Any, shape: Any, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    usual = x is not None and x.shape == shape and x.dtype in dtypes and x.is_cpu
    if usual and x.is_contiguous() and not x.is_neg() and x.data_ptr():
        # A storage may have been shrunk under its tensor.
        end = x.nbytes + x.storage_offset() * x.itemsize
        if end <= x.untyped_storage().nbytes():
            return x
    check(name, x, tuple(shape), *dtypes)
    return x.resolve_neg().contiguous()
