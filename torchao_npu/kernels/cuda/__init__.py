"""The CUDA back end, in Triton."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch

__all__ = ["simulated", "unavailable_reason"]

_OLDEST_TRITON = (3, 4)  # older ones cannot compile the Marlin matmul


def simulated() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def unavailable_reason() -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed; install it with `pip install triton`."
    if _triton_release() < _OLDEST_TRITON:
        return "the kernels need Triton 3.4 or newer, which comes with torch 2.8."
    return None if simulated() else _missing_for_a_gpu()


@cache  # every operator call asks
def _missing_for_a_gpu() -> str | None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return "PyTorch finds no NVIDIA GPU."
    if max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < (8, 0):
        return "the kernels need compute capability 8.0 (Ampere) or newer."
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "Triton needs a C compiler for its launcher; install gcc, or set CC."
    return None


def _triton_release() -> tuple[int, ...]:
    major, minor, *_ = import_module("triton").__version__.split(".")
    return int(major), int(minor)


def __getattr__(name: str) -> Any:
    """The operators import Triton, so they are loaded only once they are wanted."""
    if name not in ("accumulate", "linear", "matmul", "prepare", "quantize", "rejects", "route"):
        raise AttributeError(name)
    globals()[name] = getattr(import_module(".operators", __name__), name)
    return globals()[name]
