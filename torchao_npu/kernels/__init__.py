"""Token quantizers and integer matmuls: a few operators, and one back end per kind of device."""

from .backends import choose_backend, forced_backend, prepare, use_backend
from .operands import FLOAT_DTYPES, MAX_WIDTH, Norm, PackedWeight, TokenRule
from .ops import (
    add_quantize_tokens,
    grouped_matmul,
    quantize_tokens,
    quantized_linear,
    scaled_matmul,
)
from .prepared import Prepared

__all__ = [
    "FLOAT_DTYPES",
    "MAX_WIDTH",
    "Norm",
    "PackedWeight",
    "Prepared",
    "TokenRule",
    "add_quantize_tokens",
    "choose_backend",
    "forced_backend",
    "grouped_matmul",
    "prepare",
    "quantize_tokens",
    "quantized_linear",
    "scaled_matmul",
    "use_backend",
]
