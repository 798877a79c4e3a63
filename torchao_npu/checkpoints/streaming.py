"""A float model whose layers are read from its shards only while they are worked on."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..extras import require
from ..layers import named_layers, skip_head
from ..tensor import AffineQuantizedTensor
from .loading import is_quantized, load_config, load_model, model_class
from .shards import Shards


class StreamedModel:
    """`model`, with the weights that `skip_head` selects on the meta device until `load`."""

    def __init__(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._keys: dict[nn.Module, str] = {}
        self._shards = Shards(folder)
        model = None if is_quantized(folder) else self._open(folder, dtype)
        self.model: Any = load_model(folder, dtype) if model is None else model

    def load(self, module: nn.Module) -> None:
        """Read the weights under `module` that are still on the meta device."""
        for layer in module.modules():
            if layer in self._keys and layer.get_parameter("weight").is_meta:
                _fill(layer, "weight", self._shards.read(self._keys[layer]))

    def release(self, module: nn.Module) -> None:
        """Free the weights under `module` that `load` read and that are still in float."""
        for layer in module.modules():
            if layer in self._keys and not isinstance(layer.weight, AffineQuantizedTensor):
                _fill(layer, "weight", layer.get_parameter("weight").to("meta"))

    def _open(self, folder: Path, dtype: torch.dtype | None) -> Any:
        """None if the files do not hold the model's tensors as they are."""
        config, shards = load_config(folder), self._shards
        if not shards.files:
            return _cannot_stream(folder)
        with require("accelerate", "transformers").init_empty_weights(include_buffers=False):
            model = model_class(config)._from_config(config, dtype=dtype or self._dtype(config))
        model.tie_weights()
        keys = {}
        for name, tensor in model.state_dict().items():
            # Some checkpoints, such as GPT-2's, were saved from the model without its head.
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if shards.shapes.get(key) == tensor.shape:
                    keys[name] = key
        if any(name not in keys for name, _ in model.named_parameters()):
            return _cannot_stream(folder)
        lazy = {
            f"{name}.weight": layer for name, layer in named_layers(model) if skip_head(layer, name)
        }
        if not lazy.keys() <= keys.keys():
            return _cannot_stream(folder)
        self._keys = {layer: keys[name] for name, layer in lazy.items()}
        for name in keys.keys() - lazy.keys():
            owner, _, attribute = name.rpartition(".")
            _fill(model.get_submodule(owner), attribute, shards.read(keys[name]))
        model.tie_weights(missing_keys=set(model.state_dict()) - keys.keys())
        if (folder / "generation_config.json").exists():
            transformers = require("transformers", "transformers")
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return model.eval()

    def _dtype(self, config: Any) -> torch.dtype:
        if config.dtype is not None:
            return config.dtype
        tensors = (self._shards.read(name) for name in self._shards.files)
        return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())


def _fill(module: nn.Module, name: str, value: torch.Tensor) -> None:
    old = getattr(module, name)
    value = value.to(old.dtype)
    setattr(module, name, nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value)


def _cannot_stream(folder: Path) -> None:
    warnings.warn(
        f"The tensors in {folder} need converting or are not all in safetensors files, "
        "so the whole float model is loaded at once.",
        stacklevel=2,
    )
