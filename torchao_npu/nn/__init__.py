"""Modules: the norms, a linear layer in two steps, and torch_npu's LinearQuant."""

from .linear_quant import LinearQuant
from .norm import RMSNorm
from .split import SplitLinear

__all__ = ["LinearQuant", "RMSNorm", "SplitLinear"]
