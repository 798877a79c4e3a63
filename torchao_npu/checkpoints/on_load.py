"""Quantizing while transformers loads a model."""

import os
from collections import OrderedDict
from typing import Any

from torchao.quantization import FqnToConfig

from ..config import BaseConfig
from ..extras import require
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
    configs = OrderedDict((s.key, c) for s, c in chosen_configs(empty, config, filter_fn).items())
    # The same folder may be opened with or without its head, which changes the names' prefix.
    prefix = f"{empty.base_model_prefix}."
    for key, chosen in list(configs.items()):
        configs[key.removeprefix(prefix) if key.startswith(prefix) else prefix + key] = chosen
    return transformers.TorchAoConfig(FqnToConfig(configs))
