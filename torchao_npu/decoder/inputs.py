"""The arguments of a decoder's `forward`: checking them, and which the native blocks can serve."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kv_cache.cache import can_grow

_CACHE_NAMES = ("cache", "past_key_values")
# `cache_position` repeats what the cache knows.
_SERVED = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids"),
    *("use_cache", "return_dict", "cache_position", *_CACHE_NAMES),
}


class Inputs(NamedTuple):
    ids: Tensor | None
    embeddings: Tensor | None
    mask: Tensor | None
    positions: Tensor | None
    cache: Any

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Inputs":
        get = arguments.get
        cache = get("past_key_values") if get("cache") is None else get("cache")
        tensors = get("input_ids"), get("inputs_embeds"), get("attention_mask"), get("position_ids")
        return cls(*tensors, cache)

    @property
    def sequences(self) -> Any:
        """The ids, or else the embeddings. Both begin with the axes (batch, tokens)."""
        return self.embeddings if self.ids is None else self.ids


def argument_obstacle(arguments: dict[str, Any], inputs: Inputs) -> str | None:
    """Why a call needs the model's own code, which also has the words for most wrong calls."""
    for name in arguments.keys() - _SERVED:
        value = arguments[name]
        if value is not None and not (value is False and name.startswith("output_")):
            return f"it was called with {name}"
    ids, embeddings, mask, positions, cache = inputs
    if cache is not None and not can_grow(cache):
        return f"its cache was a {type(cache).__name__} of another kind"
    rank = 3 if ids is None else 2
    if (ids is None) == (embeddings is None) or not _is_plain(inputs.sequences, rank):
        return "its input was not one batch of sequences on the CPU"
    if mask is not None and not isinstance(mask, dict) and not _is_plain(mask, 2):
        return "its attention mask was not (batch, tokens)"
    if positions is not None and not _is_plain(positions, 2):
        return "its position_ids were not (batch, tokens)"
    return None


def are_causal(masks: dict[str, Any], window: int | None, past: int, tokens: int) -> bool:
    """Whether the masks that a multimodal model has prepared hide only what the blocks would."""
    for kind, mask in masks.items():
        if mask is None:
            continue
        if not _is_plain(mask, 4) or mask.dtype is not torch.bool or mask.shape[2] != tokens:
            return False
        end = past + tokens
        span = window if window and kind == "sliding_attention" else end
        if mask.shape[3] < min(end, span - 1 + tokens):
            return False
        ages = torch.arange(past, end)[:, None] - torch.arange(end - mask.shape[3], end)
        if not (mask == ((ages >= 0) & (ages < span))).all():
            return False
    return True


def holds_packed_sequences(inputs: Inputs) -> bool:
    """Without a mask and a cache, transformers starts a new sequence where positions jump."""
    is_bare = inputs.mask is None and inputs.cache is None
    return is_bare and inputs.positions is not None and bool((inputs.positions.diff() != 1).any())


def padding_mask(mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.shape[0] not in (1, batch) or mask.shape[1] < length:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but must be {(batch, length)}: "
            "a flag for each token in the cache, and for each new one."
        )
    flags = mask.bool()
    return flags if len(flags) == batch else flags.expand(batch, -1)


def position_ids(positions: Tensor | None, batch: int, past: int, tokens: int) -> Tensor:
    if positions is None:
        return torch.arange(past, past + tokens, device="cpu")[None]
    if positions.shape[0] not in (1, batch) or positions.shape[1] != tokens:
        raise ValueError(
            f"position_ids has shape {tuple(positions.shape)}, but must be {(batch, tokens)}."
        )
    return positions


def _is_plain(tensor: Any, rank: int) -> bool:
    return type(tensor) is Tensor and tensor.dim() == rank and tensor.is_cpu and tensor.numel() > 0
