"""A float model whose layers are read from its shards only while they are worked on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import heap
from ..layers import skip_head, slots
from ..tensor import AffineQuantizedTensor
from .kinds import is_quantized, load_model
from .loading import empty_model, fill, load_config, read_generation_config
from .shards import Shards


class StreamedModel:
    """`model`, with the weights that `skip_head` selects on the meta device until `load`."""

    def __init__(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._keys: dict[tuple[nn.Module, str], str] = {}
        self._embeddings: dict[nn.Parameter, str] = {}
        self._shards = Shards(folder)
        heap.bypass_for_large_tensors()
        model = None if is_quantized(folder) else self._open(folder, dtype)
        self.model: Any = load_model(folder, dtype) if model is None else model

    def load(self, module: nn.Module) -> None:
        """Read the weights under `module` that are still on the meta device."""
        for slot in slots(module):
            if slot[1:] in self._keys and slot.weight.is_meta:
                fill(*slot[1:], self._shards.read(self._keys[slot[1:]]))

    def load_for_good(self) -> None:
        """Read every weight, and free none again: they may be changed."""
        self.load(self.model)
        self._keys.clear()
        self._embeddings.clear()

    def release(self, module: nn.Module) -> None:
        """Free the weights under `module` that `load` read and that are still in float."""
        for slot in slots(module):
            if slot[1:] in self._keys and not isinstance(slot.weight, AffineQuantizedTensor):
                fill(*slot[1:], slot.weight.to("meta"))
        heap.trim()

    @contextmanager
    def keeping_only(self, needed: set[Tensor]) -> Iterator[None]:
        """Free the embeddings and the head, unless they are `needed`, and reread them after."""
        idle = self._embeddings.keys() - needed
        try:
            for parameter in idle:  # emptied in place, so that ties hold
                parameter.data = parameter.new_empty(0)
            yield
        finally:
            for parameter in idle:
                parameter.data = self._shards.read(self._embeddings[parameter]).to(parameter.dtype)

    def _open(self, folder: Path, dtype: torch.dtype | None) -> Any:
        """None if the files do not hold the model's tensors as they are."""
        config, shards = load_config(folder), self._shards
        if not shards.files:
            return _cannot_stream(folder)
        model = empty_model(config, dtype or self._dtype(config))
        keys = {}
        for name, tensor in model.state_dict().items():
            # Some checkpoints, such as GPT-2's, were saved from the model without its head.
            for key in (name, name.removeprefix(f"{model.base_model_prefix}.")):
                if shards.shapes.get(key) == tensor.shape:
                    keys[name] = key
        if any(name not in keys for name, _ in model.named_parameters()):
            return _cannot_stream(folder)
        lazy = {slot.key: slot[1:] for slot in slots(model) if skip_head(slot.module, slot.path)}
        if not lazy.keys() <= keys.keys():
            return _cannot_stream(folder)
        self._keys = {place: keys[name] for name, place in lazy.items()}
        for name in keys.keys() - lazy.keys():
            owner, _, attribute = name.rpartition(".")
            fill(model.get_submodule(owner), attribute, shards.read(keys[name]))
        model.tie_weights(missing_keys=set(model.state_dict()) - keys.keys())
        ends = [m for m in model.modules() if isinstance(m, nn.Embedding)]
        tables = {getattr(m, "weight", None) for m in (*ends, model.get_output_embeddings())}
        named = model.named_parameters(remove_duplicate=False)
        self._embeddings = {
            p: keys[name] for name, p in named if p in tables and name in keys and not p.is_meta
        }
        read_generation_config(model, folder)
        return model

    def _dtype(self, config: Any) -> torch.dtype:
        if config.dtype is not None:
            return config.dtype
        tensors = (self._shards.read(name) for name in self._shards.files)
        return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())


def _cannot_stream(folder: Path) -> None:
    warnings.warn(
        f"The tensors in {folder} need converting or are not all in safetensors files, "
        "so the whole float model is loaded at once.",
        stacklevel=2,
    )
