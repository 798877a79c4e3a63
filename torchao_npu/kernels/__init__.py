"""Token quantizers and integer matmuls: a few operators, and one back end per kind of device."""

from .backends import backend_for, choose_backend, forced_backend, use_backend
from .operands import FLOAT_DTYPES, MAX_WIDTH, Linear, Norm, PackedWeight, TokenRule
from .ops import add_quantize_tokens, quantize_tokens, scaled_matmul

__all__ = [
    "FLOAT_DTYPES",
    "MAX_WIDTH",
    "Linear",
    "Norm",
    "PackedWeight",
    "TokenRule",
    "add_quantize_tokens",
    "backend_for",
    "choose_backend",
    "forced_backend",
    "quantize_tokens",
    "scaled_matmul",
    "use_backend",
]
