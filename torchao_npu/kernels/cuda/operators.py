"""Checks operands, picks a kernel variant from the shapes alone, and launches it."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ...layouts import GROUP_SIZE, LAYOUTS, ceil_div
from .. import reference
from ..operands import FLOAT_DTYPES, MAX_WIDTH, Norm, PackedWeight, TokenRule
from . import products, simulated, tokens

_LAYOUTS = ("int4pack", "int8", "marlin_qqq", "marlin_qqq_g128")
_MAX_FACTOR = 128  # a larger token matrix does not fit a program's registers
_MAX_SPLITS, _LEAST_SPLIT_WIDTH = 8, 1024
_SIMULATED_PROCESSORS = 132  # an H100's


class _Tiling(NamedTuple):
    rows: int
    tokens: int
    depth: int
    warps: int
    stages: int


def route(rule: TokenRule, weight: PackedWeight, dtype: torch.dtype) -> str:
    fused = _fits_registers(rule) or not rule.mixes
    return "cuda-triton" if fused else "cuda-triton, after a float32 transform in PyTorch"


def quantize(x: Tensor, rule: TokenRule, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
    x = _operand("x", x, x, (len(x), rule.width), *FLOAT_DTYPES)
    padded = rule.rows * rule.columns
    if rule.mixes and not _fits_registers(rule):
        rest = rule._replace(width=padded, rows=1, columns=padded)
        rest = rest._replace(shift=None, pre_scale=None, left=None, right=None)
        return quantize(reference.transform_tokens(x, rule, norm), rest)

    def floats(name: str, tensor: Tensor | None, *shape: int) -> Tensor | None:
        return None if tensor is None else _operand(name, tensor, x, shape, torch.float32)

    gain, beta, eps = norm or (None, None, 0.0)
    codes = x.new_empty((len(x), padded), dtype=torch.int8)
    scales = x.new_empty(len(x), dtype=torch.float32)
    vectors = {"gain": gain, "beta": beta, "shift": rule.shift, "pre_scale": rule.pre_scale}
    common: tuple[Any, ...] = (
        *(x, codes, scales),
        *(floats(name, tensor, rule.width) for name, tensor in vectors.items()),
        floats("static_scale", rule.static_scale, 1),
        floats("static_offset", rule.static_offset, 1),
        *(rule.width, float(eps), float(rule.clip_ratio)),
    )
    if rule.mixes:
        rows, columns = (max(next_power_of_2(side), 16) for side in (rule.rows, rule.columns))
        _launch(
            tokens.mix_and_quantize,
            (len(x),),
            *common,
            floats("left", rule.left, rule.rows, rule.rows),
            floats("right", rule.right, rule.columns, rule.columns),
            *(rule.rows, rule.columns, rule.bits, rows, columns),
            x.dtype == torch.float32 or rule.bits == 8,
            num_warps=8 if rows * columns > 4096 else 4,
        )
    else:
        block = min(next_power_of_2(rule.width), 4096)
        sizes = rule.bits, block, ceil_div(rule.width, block)
        _launch(tokens.quantize_unmixed, (len(x),), *common, *sizes, num_warps=8)
    return codes, scales


def accumulate(codes: Tensor, bits: int, weight: PackedWeight) -> Tensor:
    return matmul(codes, None, bits, weight, None, torch.int32)


def matmul(
    codes: Tensor,
    token_scale: Tensor | None,
    bits: int,
    weight: PackedWeight,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    count, (layout, n, k) = len(codes), weight[:3]
    if layout not in _LAYOUTS:
        raise ValueError(f"unknown layout {layout!r}; the CUDA kernels read {_LAYOUTS}")
    if not 0 < k <= MAX_WIDTH:
        raise ValueError(f"int32 sums allow widths from 1 to {MAX_WIDTH}, not {k}")
    codes = _operand("codes", codes, codes, (count, k), torch.int8)
    stored = {
        name: _operand(name, getattr(weight, name), codes, shape, kind)
        for name, (shape, kind) in LAYOUTS[layout].signatures(n, k).items()
    }
    qdata = stored["qdata"].view(torch.int8)

    def optional(name: str, tensor: Tensor | None, size: int, *dtypes: torch.dtype) -> Any:
        return None if tensor is None else _operand(name, tensor, codes, (size,), *dtypes)

    y = codes.new_empty((count, n), dtype=dtype)
    epilogue = (
        *(count, y, optional("token_scale", token_scale, count, torch.float32), stored["scale"]),
        optional("quant_bias", weight.quant_bias, n, torch.int32),
        optional("bias_correction", weight.bias_correction, n, torch.float32),
        optional("bias", bias, n, *FLOAT_DTYPES),
    )
    tiling, splits = _plan(count, weight, _processors(codes.device))
    planar = layout == "int4pack" and tiling.tokens > 16 and k % 2 == 0
    if planar:  # many tokens are read many times, so it pays to sort their columns once
        mixed, codes = codes, torch.empty_like(codes)
        _launch(products.separate_columns, (count, ceil_div(k, 4096)), mixed, codes, k, 4096)
    partial_sums = codes.new_empty((splits, count, n), dtype=torch.int32) if splits > 1 else None
    _launch(
        *(products.multiply, (ceil_div(n, tiling.rows) * ceil_div(count, tiling.tokens), splits)),
        *(codes, qdata, stored.get("group_scale"), partial_sums, qdata.shape[1], *epilogue),
        *(n, k, layout, not simulated(), planar, *tiling[:3], ceil_div(k, tiling.depth * splits)),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if partial_sums is not None:
        grid = (ceil_div(n, 256), count)
        _launch(products.add_splits, grid, partial_sums, *epilogue, n, layout, 256, splits)
    return y


def _plan(count: int, weight: PackedWeight, processors: int) -> tuple[_Tiling, int]:
    """Three variants a layer, by rule: nothing is timed, and a new count compiles nothing."""
    # Large tiles are the most efficient, once there are enough to occupy most processors.
    large_tiles = ceil_div(count, 128) * ceil_div(weight.out_features, 128)
    if count > 128 and large_tiles > 0.75 * processors:
        return _Tiling(128, 128, GROUP_SIZE, 8, 3), 1
    if count > 16:
        return _Tiling(64, 64, GROUP_SIZE, 4, 4), 1
    depth = GROUP_SIZE if weight.layout.startswith("marlin") else 256
    # Few tokens are bound by memory, which takes every processor to saturate.
    wanted = next_power_of_2(ceil_div(processors, ceil_div(weight.out_features, 64)))
    return _Tiling(64, 16, depth, 4, 4), max(
        1, min(wanted, _MAX_SPLITS, weight.width // _LEAST_SPLIT_WIDTH)
    )


def _fits_registers(rule: TokenRule) -> bool:
    return max(rule.rows, rule.columns) <= _MAX_FACTOR


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _SIMULATED_PROCESSORS
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise RuntimeError(f"{device} is older than Ampere; move the model to a newer GPU.")
    return gpu.multi_processor_count


def _operand(
    name: str, tensor: Any, beside: Tensor, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor:
    found = (tensor.dtype, tuple(tensor.shape), tensor.device) if tensor is not None else None
    if found is None or found[0] not in dtypes or found[1:] != (shape, beside.device):
        raise ValueError(f"{name} must be {dtypes} {shape} on {beside.device}, not {found}")
    return tensor.detach().contiguous()


def _launch(kernel: Any, grid: tuple[int, ...], first: Any, *rest: Any, **options: int) -> None:
    if all(grid):
        on_device: AbstractContextManager = (
            torch.cuda.device(first.device) if first.is_cuda else nullcontext()
        )
        with on_device:
            # Without fused multiply-adds, the epilogue rounds as the reference does.
            kernel[grid](first, *rest, enable_fp_fusion=False, **options)
