"""The CUDA back end, in Triton. It has run in Triton's interpreter, and never on a GPU."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

__all__ = ["simulated", "unavailable_reason"]


def simulated() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def unavailable_reason() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; install it with `pip install triton`."
    if simulated():
        return None
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return "PyTorch finds no NVIDIA GPU."
    if max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < (8, 0):
        return "the kernels need compute capability 8.0 (Ampere) or newer."
    return None


def __getattr__(name: str) -> Any:
    """The operators import Triton, so they are loaded only once they are wanted."""
    if name not in ("accumulate", "matmul", "quantize", "route"):
        raise AttributeError(name)
    globals()[name] = getattr(import_module(".operators", __name__), name)
    return globals()[name]
