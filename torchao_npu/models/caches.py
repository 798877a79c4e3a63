"""The key-value cache of a transformers model."""

import inspect

from torch import nn


def cache_keyword(model: nn.Module) -> str:
    """Its name among the arguments and outputs, which depends on the release of transformers."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
