"""Quantizing while transformers loads a model."""

import os
from collections import OrderedDict
from typing import Any

from torch import nn
from torchao.quantization import FqnToConfig

from ..config import BaseConfig
from ..extras import require
from ..layers import slots
from ..selection import Filter, chosen_configs
from .loading import empty_model


def quantization_config(
    model: str | os.PathLike[str], config: BaseConfig | FqnToConfig, filter_fn: Filter | None = None
) -> Any:
    """A `TorchAoConfig` for `from_pretrained(model, quantization_config=...)`.

    transformers itself selects only `nn.Linear` modules. This one names every weight that
    `filter_fn` selects, by default `skip_head`, so `Conv1D` layers and fused experts too.
    """
    transformers = require("transformers", "transformers")
    empty = empty_model(transformers.AutoConfig.from_pretrained(model, trust_remote_code=False))
    chosen = chosen_configs(empty, config, filter_fn)
    # The same folder may be opened with or without its head, which changes the names' prefix.
    prefix = f"{empty.base_model_prefix}."

    def both(name: str) -> tuple[str, str]:
        return name, name.removeprefix(prefix) if name.startswith(prefix) else prefix + name

    if isinstance(config, BaseConfig) and all(isinstance(s.module, nn.Linear) for s in chosen):
        # PEFT can merge an adapter only under a single config.
        others = [name for slot in slots(empty) if slot not in chosen for name in both(slot.path)]
        return transformers.TorchAoConfig(config, modules_to_not_convert=others or None)
    configs = OrderedDict((key, each) for slot, each in chosen.items() for key in both(slot.key))
    return transformers.TorchAoConfig(FqnToConfig(configs))
