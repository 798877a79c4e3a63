"""Versions, and each back end against the reference."""

import platform
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import SCHEMES
from ..kernels import FLOAT_DTYPES, Norm, use_backend
from ..kernels.backends import is_simulated, load_backend
from ..kernels.cpu import library
from ..models import summary
from ..quantize import quantize_weight
from ..tensor.activation import add_and_quantize_input, quantize_input
from ..tensor.experts import multiply_groups
from .timing import seconds

_PACKAGES = (
    "torchao-npu",
    "torch",
    "torchao",
    "transformers",
    "triton",
    "torch-npu",
    "vllm-ascend",
)
# A 16-bit transform moves about one 4-bit code in a hundred by one step.
_TOLERANCE = 0.06


class Check(NamedTuple):
    scheme: str
    dtype: str
    error: float  # the largest over the plain, the fused-norm and the experts' calls
    seconds: float
    route: str

    @property
    def passed(self) -> bool:
        return self.error <= _TOLERANCE


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for name in _PACKAGES:
        found[name] = next((d.version for d in metadata.distributions(name=name)), "not installed")
    return found


def machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        kernel = library.paths[library.rank] if library.paths else "reference"
        name = f"{platform.machine()} CPU ({kernel}), {torch.get_num_threads()} threads"
    else:
        name = getattr(torch, device.type).get_device_name(device)
    return {"device": name, "torch": torch.__version__}


def backend_device(name: str) -> torch.device:
    return torch.device("cpu" if name == "cpu" or is_simulated(load_backend(name)) else name)


def check_backend(name: str) -> Iterator[Check]:
    """A failure of any kind is a result too, so that one run reports everything."""
    device = backend_device(name)
    size = 128 if device.type != name else 1024  # simulators are slow
    for scheme in SCHEMES:
        for dtype in FLOAT_DTYPES:
            label = scheme, str(dtype).removeprefix("torch.")
            try:
                gap, time, route = _compare(name, device, scheme, dtype, size)
                yield Check(*label, gap, time, route)
            except Exception as error:
                yield Check(*label, torch.nan, torch.nan, one_line(error))


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@torch.no_grad()
def _compare(
    backend: str, device: torch.device, scheme: str, dtype: torch.dtype, size: int
) -> tuple[float, float, str]:
    noise = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    experts: Any = quantize_weight(noise(2, size, 2 * size).to(dtype) / size, SCHEMES[scheme]())
    if scheme.endswith("static"):
        experts = experts.with_tensors(
            static_scale=torch.tensor([2**-4]), static_offset=torch.tensor([3.0])
        )
    operands = (
        experts,
        noise(2, 16, 2 * size).to(dtype),
        noise(size).to(dtype) / 64,
        noise(2 * size),
    )
    with use_backend("reference"):
        wanted = _outputs(*operands)
    experts, x, bias, gain = (operand.to(device) for operand in operands)
    layer = torch.nn.Linear(1, 1, device="meta")
    layer.weight = torch.nn.Parameter(experts[0], requires_grad=False)
    with use_backend(backend):
        found = _outputs(experts, x, bias, gain)
        time = min(seconds(lambda: F.linear(x[0], layer.weight), device) for _ in range(3))
        route = summary(layer)[0].kernel
    return float(((found - wanted).norm(dim=1) / wanted.norm(dim=1)).max()), time, route


def _outputs(experts: Any, x: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
    weight, norm = experts[0], Norm(gain, None, 1e-6)
    ends = torch.tensor([5, 16], device=x.device)
    outputs = (
        F.linear(x[0], weight, bias),
        F.linear(quantize_input(x[0], weight, norm), weight),
        F.linear(add_and_quantize_input(x[0], x[1], weight, norm)[0], weight),
        multiply_groups(x[0], experts.mT, ends),
    )
    return torch.stack(outputs).flatten(1).float().cpu()
