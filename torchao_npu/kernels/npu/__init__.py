"""The Ascend back end, on torch_npu's operators. It has never run on an Ascend device."""

import torch

from ..operands import PackedWeight, TokenRule
from .products import grouped_matmul, matmul, matmul_route, takes_groups
from .tokens import add_quantize, quantize, quantize_route
from .vendor import simulated, unavailable_reason

PACKS_CODES = True

__all__ = [
    "add_quantize",
    "grouped_matmul",
    "matmul",
    "quantize",
    "rejects",
    "route",
    "simulated",
    "takes_groups",
    "unavailable_reason",
]


def rejects(weight: PackedWeight) -> str | None:
    return None  # a layout that the vendor's operator does not read is unpacked for it


def route(rule: TokenRule, weight: PackedWeight, dtype: torch.dtype) -> str:
    return f"npu: {quantize_route(rule, dtype)}, {matmul_route(rule.bits, weight, dtype)}"
