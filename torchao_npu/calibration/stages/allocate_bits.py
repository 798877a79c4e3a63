"""Spending a bit budget on the layers whose 4-bit error moves the model's output most."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._utils import ranks
from ..._utils.copies import clone_sharing_weights
from ..._utils.progress import progress
from ..._utils.trees import first_tensor
from ...layers import Slot
from ..capture.block_io import Chain, Sample, capture, run_model_tail
from ..capture.block_pair import BlockPair
from ..capture.blocks import Group, Structure
from ..capture.weight_source import Source
from ..data.batches import Batch
from ..options import CalibrationOptions
from ..recipe import Recipe
from .backpropagation import output_values
from .group import calibrate_group


@dataclass
class _Disturbed:
    """A sample's hidden state, had only `group` been quantized."""

    group: Group
    sample: Sample
    hidden: Tensor  # past the horizon, its difference from the float state
    age: int = 0  # how many later blocks it has gone through


def budget_left(average_bits: object, recipes: dict[Slot, Recipe], done: list[Slot]) -> float:
    """The mean width that `recipes` may take, after what an earlier run spent on `done`."""
    weights: list[Any] = [slot.weight for slot in done]
    spent = sum(weight.layout.bits * weight.numel() for weight in weights)
    to_do = sum(slot.weight.numel() for slot in recipes)
    total = to_do + sum(weight.numel() for weight in weights)
    least = (_total_bits(recipes) + spent) / total
    if not isinstance(average_bits, Real) or not least <= float(average_bits) <= 8:
        raise ValueError(
            f"average_bits must be from {math.ceil(least * 100) / 100:g}, which these configs "
            f"take already, to 8, not {average_bits!r}."
        )
    return (float(average_bits) * total - spent) / to_do


def spend_budget(
    source: Source,
    structure: Structure,
    recipes: dict[Slot, Recipe],
    batches: list[Batch],
    average_bits: float,
    device: torch.device,
    options: CalibrationOptions,
) -> dict[Slot, Recipe]:
    """`recipes`, with 8 bits for the groups that do the most harm for each bit that they save."""
    few = _few_batches(batches, options.allocation_pieces)
    harm: dict[Group, float] = {}
    for chain in structure.chains:
        harm |= _measure_harm(source, structure, recipes, chain, few, device, options)
    costs = {
        group: sum(_extra_bits(slot, recipes) * slot.weight.numel() for slot in group.slots)
        for group in harm
    }
    spare = average_bits * sum(slot.weight.numel() for slot in recipes) - _total_bits(recipes)
    recipes = dict(recipes)
    for group in sorted(harm, key=lambda group: -harm[group] / costs[group]):
        if costs[group] <= spare:
            spare -= costs[group]
            for slot in (slot for slot in group.slots if _extra_bits(slot, recipes)):
                recipe = recipes[slot]
                recipes[slot] = replace(recipe, config=recipe.wide, note="8 bits: sensitive")
    return recipes


def _few_batches(batches: list[Batch], most_fitted: int) -> list[Batch]:
    """A few to fit to, and one to measure on. None is held out."""
    fitted = [batch for batch in batches if batch.fits_transform and not batch.ranks_candidates]
    fitted = fitted[:most_fitted]
    measured = next(batch for batch in batches if batch.ranks_candidates)
    return [*fitted, replace(measured, held_out=False, fits_transform=not fitted)]


def _measure_harm(
    source: Source,
    structure: Structure,
    recipes: dict[Slot, Recipe],
    chain: Chain,
    batches: list[Batch],
    device: torch.device,
    options: CalibrationOptions,
) -> dict[Group, float]:
    """How far the model's output moves when each group of the chain alone is quantized."""
    with source.paging():
        samples = [sample for batch in batches for sample in capture(source.model, chain, batch)]
    blocks_are_alike = len({type(block) for block in chain.blocks}) == 1
    horizon = options.allocation_horizon if blocks_are_alike else math.inf
    harm: dict[Group, float] = defaultdict(float)
    disturbed: list[_Disturbed] = []
    for block in progress(chain.blocks, "Measuring sensitivity", "block"):
        groups = structure.groups.get(block, [])
        parts = {group: group.split(lambda slot: recipes[slot].kind) for group in groups}
        all_parts = [part for group in groups for part in parts[group]]
        with source.holding(block):
            pair = BlockPair(block, all_parts, samples, device, options)
        for each in disturbed:
            if each.age >= horizon:
                continue
            each.hidden = pair.run(pair.float_block, each.sample, each.hidden)
            each.age += 1
            if each.age == horizon:
                each.hidden = each.hidden - pair.float_output(each.sample)
        for group in groups:
            if not any(_extra_bits(slot, recipes) for slot in group.slots):
                continue
            for part in parts[group]:
                calibrate_group(pair, part, recipes[part.slots[0]])
            harm[group] = 0.0
            for sample in pair.ranking_samples:
                output = pair.run(pair.quantized_block, sample, sample.float_hidden)
                if chain.output_templates:
                    disturbed.append(_Disturbed(group, sample, output))
                else:
                    harm[group] += float(pair.error(output, sample))
            pair.quantized_block = clone_sharing_weights(pair.float_block)
        pair.advance(float_only=True)
    wanted: dict[int, Any] = {}
    with source.paging():
        for each in disturbed:
            sample = each.sample
            float_hidden = first_tensor(sample.float_hidden).to(device)
            if id(sample) not in wanted:
                wanted[id(sample)] = run_model_tail(source.model, chain, sample.batch, float_hidden)
            hidden = each.hidden + float_hidden if each.age == horizon else each.hidden
            found = run_model_tail(source.model, chain, sample.batch, hidden)
            harm[each.group] += _distance(found, wanted[id(sample)], sample)
    return dict(zip(harm, ranks.total(list(harm.values()), device), strict=True))


def _distance(found: Any, wanted: Any, sample: Sample) -> float:
    """The KL divergence of logits, and the relative squared error of any other output."""
    ours, _ = output_values(found, sample)
    theirs, are_logits = output_values(wanted, sample)
    if not are_logits:
        return float((ours - theirs).square().sum() / (theirs.square().sum() + 1e-30))
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return float(F.kl_div(ours, theirs, reduction="batchmean", log_target=True))


def _extra_bits(slot: Slot, recipes: dict[Slot, Recipe]) -> int:
    """What widening would add. A target forbids it by making the wide config the same."""
    return 0 if recipes[slot].wide == recipes[slot].config else 8 - recipes[slot].weight_bits


def _total_bits(recipes: dict[Slot, Recipe]) -> int:
    return sum(recipe.weight_bits * slot.weight.numel() for slot, recipe in recipes.items())
