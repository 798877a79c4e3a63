"""Opening a model, float or quantized, by hub name or folder."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

from ..extras import require
from ..layers import slots
from ..tensor import AffineQuantizedTensor
from .shards import Shards, read_json

_HUB_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


def find_folder(name: str) -> Path:
    """The local folder of a model, downloaded first if `name` is a hub name."""
    folder = Path(name)
    if not folder.exists():
        if name.count("/") > 1 or name.startswith((".", "/", "~")):
            raise FileNotFoundError(f"The folder {name} does not exist.")
        hub = require("huggingface_hub", "transformers")
        try:
            folder = Path(
                hub.snapshot_download(
                    name, allow_patterns=_HUB_FILES, ignore_patterns=["*/*", "consolidated*"]
                )
            )
        except (OSError, ValueError) as error:
            raise FileNotFoundError(
                f"{name} is neither a folder nor a hub model that can be fetched "
                f"({type(error).__name__}); check the name, your connection and your login."
            ) from error
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder, since it has no config.json.")
    return folder


def load_config(folder: Path) -> Any:
    read_json(folder / "config.json")  # for its plain message
    transformers = require("transformers", "transformers")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> Any:
    """The class that the model was saved from."""
    transformers = require("transformers", "transformers")
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no model class for {config.architectures}.")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def load_tokenizer(folder: Path) -> Any:
    """The folder's tokenizer, or None if it has none."""
    if not any(path for pattern in ("tokenizer*", "vocab.*") for path in folder.glob(pattern)):
        return None
    transformers = require("transformers", "transformers")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_pretrained(folder: Path, dtype: torch.dtype | None = None) -> Any:
    """The whole model on the CPU, in its saved dtype by default. No weight is left at random."""
    config, shards = load_config(folder), Shards(folder)
    try:
        model, report = model_class(config).from_pretrained(
            folder, dtype=dtype or "auto", output_loading_info=True, ignore_mismatched_sizes=True
        )
    except RuntimeError:
        _raise_for_damaged_weight(shards)  # transformers does not say which one, or why
        raise
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    for slot, declared in zip(slots(model), slots(empty_model(config)), strict=True):
        if isinstance(slot.weight, AffineQuantizedTensor):
            slot.module.to(model.config.dtype)  # transformers keeps the dtype it was saved with
            if slot.weight.shape != declared.weight.shape:
                mismatched.add(slot.key)
    if report["missing_keys"]:
        raise ValueError(f"{folder} lacks {min(report['missing_keys'])}; copy the folder again.")
    if mismatched:
        raise ValueError(f"The shape of {min(mismatched)} in {folder} disagrees with config.json.")
    return model


def empty_model(config: Any, dtype: torch.dtype | None = None) -> Any:
    """The float model with its parameters on the meta device."""
    with require("accelerate", "transformers").init_empty_weights(include_buffers=False):
        model = model_class(config)._from_config(config, dtype=dtype)
    model.tie_weights()
    return model.eval()


def fill(module: nn.Module, name: str, value: Tensor) -> None:
    """Replace a parameter or buffer of an empty model, keeping its dtype."""
    old = getattr(module, name)
    value = value.to(old.dtype)
    setattr(module, name, nn.Parameter(value, False) if isinstance(old, nn.Parameter) else value)


def read_generation_config(model: Any, folder: Path) -> None:
    if (folder / "generation_config.json").exists():
        transformers = require("transformers", "transformers")
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)


def _raise_for_damaged_weight(shards: Shards) -> None:
    for name in json.loads(shards.metadata.get("tensor_names", "[]")):
        entry = json.loads(shards.metadata.get(name, "{}"))
        prefix = "{}._{}_".format(*name.rsplit(".", 1))
        parts = {
            prefix + slot: shards.read(prefix + slot)
            for slot in entry.get("_tensor_data_names", ())
        }
        try:
            only = {"tensor_names": json.dumps([name]), name: json.dumps(entry)}
            unflatten_tensor_state_dict(parts, only)
        except ValueError as error:
            raise ValueError(f"Cannot load {name}: {error.__context__ or error}") from None
