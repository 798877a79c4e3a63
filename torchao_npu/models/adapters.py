"""Merging a PEFT adapter into quantized weights."""

from typing import Any

import torch
from torch import nn

from ..layers import Slot
from ..quantize import install_weight
from ..tensor import AffineQuantizedTensor
from ..tensor.update import updated


@torch.no_grad()
def merge_adapter_(model: Any) -> nn.Module:
    """Merge a PeftModel's active LoRA adapters, and return its base model without them.

    Unlike PEFT's `merge_and_unload`, this works however the base was quantized.
    """
    if not hasattr(model, "merge_and_unload"):
        raise TypeError(f"merge_adapter_ takes a PeftModel with LoRA, not {type(model).__name__}.")
    quantized, plain = [], []
    for path, layer in model.named_modules():
        if "base_layer" not in layer._modules or getattr(layer, "merged", True):
            continue
        if any(isinstance(p, AffineQuantizedTensor) for p in layer.get_base_layer().parameters()):
            quantized.append((layer, _checked_adapters(path, layer)))
        else:
            plain.append(layer)
    for layer, names in quantized:
        if names:
            base = layer.get_base_layer()
            change: Any = sum(layer.get_delta_weight(name).float() for name in names)
            weight = updated(base.weight, change.mT if layer.fan_in_fan_out else change)
            install_weight(Slot("", base, "weight"), weight)
    for layer in plain:
        layer.merge()
    return model.unload()


def _checked_adapters(path: str, layer: Any) -> list[str]:
    is_lora = hasattr(layer, "lora_A") and hasattr(layer.get_base_layer(), "weight")
    if not is_lora or getattr(layer, "lora_variant", None):
        raise ValueError(
            f"Only plain LoRA on a linear layer merges into a quantized weight, and {path} has "
            "another adapter; merge it into the float model, and quantize that."
        )
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    parts = (part[name].weight for name in names for part in (layer.lora_A, layer.lora_B))
    if not all(weight.isfinite().all() for weight in parts):
        raise ValueError(f"The adapter of {path} holds NaN or infinite values; train it again.")
    return names
