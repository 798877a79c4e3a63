"""The cache with which the commands call `generate`."""

from typing import Any

import torch

from .._compat.transformers import compiles_as_one_graph
from ..graph.caches import cache_keyword
from ..kernels.registry import KERNELS


def replays_graphs(model: Any) -> bool:
    """Whether a decoding step can be a CUDA graph. Inductor needs of a card what our kernels do."""
    return _runs_triton(model.device) and compiles_as_one_graph(model)


def _runs_triton(device: torch.device) -> bool:
    kernel = KERNELS["cuda"]
    return device.type == "cuda" and not (
        kernel.unavailable_reason() or kernel.rejects_device(device)
    )


def static_cache(model: Any, length: int) -> dict[str, Any]:
    """Arguments with which `generate` compiles its step on a GPU, in "reduce-overhead" mode."""
    from transformers import StaticCache

    return cache_arguments(model, StaticCache(model.config, length))


def growing_cache(model: Any, bits: int | None) -> dict[str, Any]:
    """Arguments for a new `KVCache`, or without `bits` for the model's own kind of cache."""
    from ..kv_cache import KVCache

    return cache_arguments(model, KVCache(model.config, bits) if bits else None)


def cache_arguments(model: Any, cache: Any) -> dict[str, Any]:
    """They override the settings that a model was saved with.

    With `use_cache` off, as training leaves it, `generate` would add all tokens to `cache` again
    at each step. A saved `cache_implementation` is refused beside a cache, and may not be fusable.
    """
    given = {} if cache is None else {cache_keyword(model): cache}
    return given | {"use_cache": True, "cache_implementation": None}
