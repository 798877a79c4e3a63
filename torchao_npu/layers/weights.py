"""Which modules hold a weight that we can quantize."""

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

_ROW_PARALLEL = re.compile(
    r"(^|\.)(o_proj|down_proj|out_proj|c_proj|fc2|fc_out|wo|w2|dense_4h_to_h"
    r"|(self_attn|(self_)?attention|output)\.dense)(\.base_layer)?$"
)
_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class Slot(NamedTuple):
    """Where a model keeps a weight that we can quantize."""

    path: str  # of the module
    module: nn.Module
    attribute: str

    @property
    def key(self) -> str:
        """As in the state dict."""
        return f"{self.path}.{self.attribute}".removeprefix(".")

    @property
    def name(self) -> str:
        """What reports call it: a layer goes by its module's name."""
        return self.path if self.attribute == "weight" else self.key

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def transposed(self) -> bool:
        """Whether the weight's last two axes read (in, out)."""
        return is_transposed(self.module) or getattr(self.module, "is_transposed", False) is True

    @property
    def matrix(self) -> Tensor:
        """The weight as (out, in) or (experts, out, in)."""
        return self.weight.detach().mT if self.transposed else self.weight.detach()


def is_layer(module: nn.Module) -> bool:
    # nn.MultiheadAttention marks its out_proj so, because it never calls that module.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    return isinstance(module, nn.Linear) or is_transposed(module)


def weight_names(module: nn.Module) -> list[str]:
    """The module's own weights that we can quantize: a layer's one, or its fused experts'."""
    if is_layer(module):
        return ["weight"]
    if not (hasattr(module, "has_gate") and hasattr(module, "is_transposed")):
        return []  # transformers sets these on the modules that its experts implementations run
    return [name for name in _EXPERT_WEIGHTS if isinstance(getattr(module, name, None), Tensor)]


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D: a linear layer that stores (in, out)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_row_parallel(name: str) -> bool:
    """Whether tensor parallelism cuts this layer's inputs, rather than its outputs."""
    return bool(_ROW_PARALLEL.search(name))


def slots(model: nn.Module) -> Iterator[Slot]:
    for path, module in model.named_modules():
        for attribute in weight_names(module):
            yield Slot(path, module, attribute)


def memory_of(tensor: Tensor) -> Hashable:
    """Equal for two living tensors exactly if they are one weight under two names."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_nested
    if not is_plain or tensor.layout is not torch.strided:
        return id(tensor)
    if not (address := tensor.data_ptr()):  # empty, or on the meta device
        return id(tensor)
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()
