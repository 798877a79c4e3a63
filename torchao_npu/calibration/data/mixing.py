"""How much text a model writes for itself, so that no step fits one kind of text alone."""

import warnings
from dataclasses import replace

import torch

from ...graph.inputs import Inputs, check_batches, padding_masks
from ..capture.weight_source import Source
from ..options import CalibrationOptions
from . import sampling
from .batches import Batch, cut_into_pieces


def with_own_samples(
    source: Source,
    batches: list[Inputs] | None,
    effort: str,
    device: torch.device,
    seed: int,
    options: CalibrationOptions,
) -> list[Inputs]:
    """The user's checked `batches`, followed by samples in proportion, if the model can write."""
    if batches is None:
        tokens = sampling.TOKENS * (2 if effort == "best" else 1)
        return check_batches(source.model, sampling.sample_text(source, device, seed, tokens))
    given = sum(map(_token_count, batches))
    if effort == "best":  # descent fits its data closely, so it needs more
        tokens = max(given, sampling.TOKENS)
    elif given >= options.fewest_tokens_to_mix:
        tokens = int(options.own_sample_share * given)
    else:
        tokens = 0
    return batches + _samples_if_possible(source, device, seed, tokens)


def batches_to_distil_on(
    source: Source,
    pieces: list[Batch],
    device: torch.device,
    seed: int,
    options: CalibrationOptions,
) -> list[Batch]:
    """New samples in proportion to `pieces`, to which the codes are fitted. Failing that, these."""
    given = sum(_token_count(piece.inputs) for piece in pieces)
    tokens = int(options.distillation_token_share * given)
    samples = _samples_if_possible(source, device, seed ^ 1, tokens)
    if not samples:
        return pieces
    # Judging the result needs no more tokens than judging a block does.
    every = round(options.held_out_every * options.distillation_token_share)
    return cut_into_pieces(source.model, samples, replace(options, held_out_every=every))


def _samples_if_possible(
    source: Source, device: torch.device, seed: int, tokens: int
) -> list[Inputs]:
    if not tokens or not sampling.can_sample(source.model):
        return []
    try:
        return check_batches(source.model, sampling.sample_text(source, device, seed, tokens))
    except Exception as error:  # such as a device that holds a block, but not the whole model
        warnings.warn(
            f"The model could not write samples of its own ({error}), so it is calibrated on your "
            "data alone. That costs accuracy on text of other kinds.",
            stacklevel=1,
        )
        return []


def _token_count(inputs: Inputs) -> int:
    if masks := padding_masks(inputs):
        return int(masks[0].sum())
    ids = inputs.get("input_ids") if isinstance(inputs, dict) else None
    return 0 if ids is None else ids.numel()
