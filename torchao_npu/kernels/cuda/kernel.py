"""What the CUDA kernel needs and accepts. Triton is imported only once a layer asks for it."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from shutil import which

import torch

from ...formats import Grid, InputRule, IntegerGrid
from ..groups import takes_groups
from ..kernel import BoundLinear, Kernel, integer_obstacle
from ..operands import PackedWeight
from .factors import fusion_obstacle

_OLDEST_TRITON = (3, 4)  # older ones cannot compile the Marlin matmul
_LAYOUTS = ("int4pack", "int8", "marlin_qqq", "marlin_qqq_g128")


class CUDAKernel(Kernel):
    name = "cuda"
    groups_on_device = True

    def unavailable_reason(self) -> str | None:
        if find_spec("triton") is None:
            return "Triton is not installed; install it with `pip install triton`."
        if triton_release() < _OLDEST_TRITON:
            return "the kernels need Triton 3.4 or newer, which comes with torch 2.8."
        return None if is_interpreted() else _missing_for_a_gpu()

    def rejects_device(self, device: torch.device) -> str | None:
        if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
            return (
                f"{device} has compute capability {found[0]}.{found[1]}, and the kernels need 8.0 "
                "(Ampere) or newer; move the model to a newer GPU."
            )
        return None

    def is_simulated(self) -> bool:
        return is_interpreted()

    def rejects(self, rule: InputRule, weight: PackedWeight | None) -> str | None:
        if takes_groups(rule, weight):
            return None
        return integer_obstacle("CUDA", rule, weight, _LAYOUTS)

    def writes_planar(self, rule: InputRule, weight: PackedWeight | None, has_norm: bool) -> bool:
        """After a norm and for experts. Other codes are shown to the user, in their own order."""
        if weight is None or not (has_norm or weight.qdata.dim() == 3):
            return False
        return takes_planar(rule, weight)

    def describe(self, rule: InputRule, weight: PackedWeight, dtype: torch.dtype) -> str:
        if obstacle := fusion_obstacle(rule.transform):
            return f"cuda-triton, after a float32 transform in PyTorch, since {obstacle}"
        return "cuda-triton"

    def bind(self, rule: InputRule, weight: PackedWeight | None) -> BoundLinear:
        from .linear import TritonLinear

        if reason := self.rejects(rule, weight):
            raise ValueError(reason)
        return TritonLinear(self, rule, weight)


def reads_planar(weight: PackedWeight) -> bool:
    """Whether its matmul is fastest with a token's even columns apart from its odd ones."""
    scheme = weight.scheme
    return scheme.layout.name == "int4pack" and scheme.has_exact_sums and weight.width % 2 == 0


def takes_planar(rule: InputRule, weight: PackedWeight) -> bool:
    """Whether the quantizer can also write them so. It separates each row of a token's matrix."""
    return reads_planar(weight) and rule.transform.columns % 2 == 0


def element_of(grid: Grid) -> str:
    """What the kernels call a grid's elements, whatever its group size."""
    return f"int{grid.bits}" if isinstance(grid, IntegerGrid) else grid.name


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _missing_for_a_gpu() -> str | None:
    if not torch.cuda.is_available() or torch.version.cuda is None:
        return "PyTorch finds no NVIDIA GPU."
    if max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))) < (8, 0):
        return "the kernels need compute capability 8.0 (Ampere) or newer."
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "Triton needs a C compiler for its launcher; install gcc, or set CC."
    return None


def triton_release() -> tuple[int, ...]:
    major, minor, *_ = import_module("triton").__version__.split(".")
    return int(major), int(minor)
