"""Which modules hold a weight that we can quantize."""

from collections.abc import Iterator

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

_HEADS = {
    "cls",
    "classification_head",
    "classifier",
    "embed_out",
    "lm_head",
    "output_projection",
    "proj_out",
    "qa_outputs",
    "score",
    "vocab_projector",
}
# Inside a block, modules of these names are ordinary layers.
_TOP_LEVEL_HEADS = {"head", "output"}


def skip_head(module: nn.Module, name: str) -> bool:
    """A `filter_fn` for `quantize_`: every layer we can quantize, but output heads and routers."""
    return is_layer(module) and not is_head(name) and not is_router(module, name)


def is_layer(module: nn.Module) -> bool:
    # nn.MultiheadAttention marks its out_proj so, because it never calls that module.
    if isinstance(module, NonDynamicallyQuantizableLinear):
        return False
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether this is transformers' Conv1D: a linear layer that stores (in, out)."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_head(name: str) -> bool:
    return name in _TOP_LEVEL_HEADS or not _HEADS.isdisjoint(name.split("."))


def is_router(module: nn.Module, name: str) -> bool:
    parts = name.split(".")
    # A gate that widens its input belongs to a gated MLP; a router narrows it to one score each.
    narrows = isinstance(module, nn.Linear) and module.out_features < module.in_features
    return "router" in parts or (narrows and parts[-1] in ("gate", "shared_expert_gate"))


def named_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_layer(module))
