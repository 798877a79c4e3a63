"""Which modules hold a weight that we can quantize."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

_HEADS = {
    "cls",
    "classification_head",
    "classifier",
    "embed_out",
    "generator_lm_head",
    "lm_head",
    "output_projection",
    "predictions",
    "proj_out",
    "qa_outputs",
    "score",
    "vocab_projector",
}
# Inside a block, modules of these names are ordinary layers.
_TOP_LEVEL_HEADS = {"decoder", "head", "output"}
_ROW_PARALLEL = re.compile(
    r"(^|\.)(o_proj|down_proj|out_proj|c_proj|fc2|fc_out|wo|w2|dense_4h_to_h"
    r"|(self_attn|(self_)?attention|output)\.dense)(\.base_layer)?$"
)
_ADAPTERS = {"lora_A", "lora_B"}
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


def skip_head(module: nn.Module, name: str) -> bool:
    """A `filter_fn` for `quantize_`: every layer we can quantize, but heads, routers and LoRA."""
    if not weight_names(module) or not _ADAPTERS.isdisjoint(name.split(".")):
        return False
    return not is_head(name) and not is_router(module, name)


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


def is_head(name: str) -> bool:
    return name in _TOP_LEVEL_HEADS or not _HEADS.isdisjoint(name.split("."))


def is_row_parallel(name: str) -> bool:
    """Whether tensor parallelism cuts this layer's inputs, rather than its outputs."""
    return bool(_ROW_PARALLEL.search(name))


def is_router(module: nn.Module, name: str) -> bool:
    parts = name.split(".")
    # A gate that widens its input belongs to a gated MLP; a router narrows it to one score each.
    narrows = isinstance(module, nn.Linear) and module.out_features < module.in_features
    return "router" in parts or (narrows and parts[-1] in ("gate", "shared_expert_gate"))


def slots(model: nn.Module) -> Iterator[Slot]:
    for path, module in model.named_modules():
        for attribute in weight_names(module):
            yield Slot(path, module, attribute)
