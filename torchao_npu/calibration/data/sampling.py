"""Calibration text that a language model writes itself."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._compat.modules import parameter_table
from ..._utils.copies import restoring_parameters
from ..._utils.progress import progress
from ...config import MarlinQQQConfig, NPUW8A8Config
from ...decoder.fuse import fused_meanwhile
from ...graph.caches import cache_keyword, context_length
from ...layers import Survey, slots
from ...quantize import quantize_weight
from ...tensor import AffineQuantizedTensor
from ..capture.weight_source import Source

TOKENS = 16384
_LENGTH, _ROWS = 256, 32
_OPENING = 8  # tokens, after which a text is well under way
# Larger models write well at 4 bits, and a copy at 8 would outgrow the finished model.
_SMALL_MODEL_WEIGHTS = 5e8


def can_sample(model: Any) -> bool:
    return (
        hasattr(model, "can_generate")
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.main_input_name == "input_ids"
    )


def sample_text(source: Source, device: torch.device, seed: int, tokens: int) -> list[Tensor]:
    """About `tokens` token ids, in rows that are drawn at temperature 1 from the start token."""
    model: Any = source.model
    if not can_sample(model):
        raise ValueError(
            f"batches=None needs a causal language model, which {type(model).__name__} is not; "
            "pass some batches."
        )
    config = model.config.get_text_config()
    ids = (getattr(config, name, None) for name in ("bos_token_id", "eos_token_id"))
    vocabulary = model.get_input_embeddings().num_embeddings
    start = next((i for i in ids if isinstance(i, int) and 0 <= i < vocabulary), 0)
    length = min(_LENGTH, context_length(model.config))
    rows = max(tokens // length, 1)
    steps = math.ceil(rows / _ROWS) * length
    generator = torch.Generator().manual_seed(seed)
    keyword = cache_keyword(model)
    rounds: list[list[Tensor]] = []
    with _draft(source, device):
        cache = None
        for step in progress(range(steps), "Sampling", "step"):
            if step % length == 0:
                rows_now = min(_ROWS, rows - _ROWS * len(rounds))
                rounds.append([torch.full((rows_now, 1), start, device="cpu")])
                cache = None
                continue
            recent = rounds[-1] if cache is None else rounds[-1][-1:]
            output = model(torch.cat(recent, 1).to(device), use_cache=True, **{keyword: cache})
            cache = getattr(output, keyword, None)
            rounds[-1].append(_draw(output.logits[:, -1, :vocabulary], generator))
    samples = [torch.cat(columns, 1) for columns in rounds]
    # A start token that also ends a text only stands between documents. Prompts begin without it.
    ends = getattr(config, "eos_token_id", None)
    is_separator = start in (ends if isinstance(ends, list | tuple) else [ends])
    return _with_other_first_tokens(samples) if is_separator and length > 8 * _OPENING else samples


def _with_other_first_tokens(samples: list[Tensor]) -> list[Tensor]:
    """Half of the rows lose their opening.

    Every later token attends to the first one, whose activations are massive. Calibrated on one
    first token alone, a model gets those wrong for all others.
    """
    halves = (half for rows in samples for half in rows.tensor_split(2))
    return [rows[:, _OPENING * (index % 2) :] for index, rows in enumerate(halves) if len(rows)]


def _draw(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A token (rows, 1) for each row of `logits`, from random numbers that no device changes."""
    cumulative = logits.float().softmax(-1).cumsum(-1)
    draws = torch.rand(len(logits), 1, generator=generator, device="cpu").to(logits.device)
    tokens = (cumulative < draws).sum(-1, keepdim=True)
    return tokens.clamp(max=logits.shape[-1] - 1).cpu()  # rounding can leave the total below one


@contextmanager
def _draft(source: Source, device: torch.device) -> Iterator[None]:
    """For a while, the model is a quantized copy on `device`: faster, and small enough to fit."""
    survey = Survey(source.model)
    layers = [
        slot
        for slot in slots(source.model)
        if survey.reason_for_float(slot.module, slot.path) != "router"
        and slot.module not in survey.needing_floats
        and slot.module not in survey.cut_layers
    ]
    small = sum(slot.weight.numel() for slot in layers) < _SMALL_MODEL_WEIGHTS
    config = NPUW8A8Config(rotation="kronecker") if small else MarlinQQQConfig(128)
    dtype = torch.float32 if device.type == "cpu" else None  # CPUs are slow at 16 bits
    with restoring_parameters(source.model.modules()) as tables:
        for slot in layers:
            if not isinstance(slot.weight, AffineQuantizedTensor):
                source.load(slot.module)
                weight: Any = quantize_weight(slot.weight.to(device), config, slot.transposed)
                parameter_table(slot.module)[slot.attribute] = weight
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None:
                    table[name] = tensor.to(device, dtype if tensor.is_floating_point() else None)
        with fused_meanwhile(source.model):
            yield
