"""Taking the model's blocks through the stages one after another, and installing the results."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.allocator import is_out_of_memory
from .._utils import ranks
from .._utils.progress import progress, say
from .._utils.trees import tensors_in
from ..config import scheme_for
from ..layers import Slot, Survey
from ..quantize import install_weight, quantize_weight
from .capture.block_io import Chain, Sample, capture, tensors_used
from .capture.block_pair import BlockPair
from .capture.blocks import Group, Structure
from .capture.weight_source import Source
from .data.batches import Batch
from .data.mixing import batches_to_distil_on
from .journal import Finished, Journal
from .options import CalibrationOptions
from .plan import Plan
from .report import LayerReport, Report
from .stages.distillation import Distiller
from .stages.group import calibrate_group
from .stages.measure import measure
from .stages.output_hessians import output_hessians
from .stages.refine_block import refine_block
from .stages.sensitivity import output_metrics


@dataclass
class BlockLoop:
    """Quantizes the layers of `plan`. If it is interrupted, `report` has the finished ones."""

    source: Source
    survey: Survey
    plan: Plan
    device: torch.device
    effort: str
    seed: int
    options: CalibrationOptions
    journal: Journal | None = None
    report: Report = field(default_factory=Report)

    def run(self, structure: Structure, batches: list[Batch]) -> None:
        metrics: dict[nn.Module, Tensor] = {}
        distiller = None
        if self.effort == "best" and (chain := _last_deep_chain(structure)):
            settings = self.device, self.seed, self.options
            if metrics := output_metrics(self.source, chain, batches, *settings):
                if self.plan.finished:
                    say(
                        "Some layers are quantized already, so distillation learns from them too. "
                        "Start from the float model for the most accurate result."
                    )
                lessons = batches_to_distil_on(self.source, batches, *settings)
                distiller = Distiller(self.source, chain, lessons, self.device, self.options)
        self._calibrate_blocks(structure, batches, metrics)
        if distiller is not None:
            self._distil(distiller, structure)
        elif self.effort == "best":
            say("Distillation is skipped: it needs a chain of blocks that passes gradients.")

    def _distil(self, distiller: Distiller, structure: Structure) -> None:
        try:
            distilled = distiller.run(structure.groups, self.plan.recipes, self.seed)
        except BaseException as error:
            if is_out_of_memory(error):  # it would run out again, and hours of work are at stake
                warnings.warn("Distillation ran out of memory, and is left out.", stacklevel=1)
                return
            say("Distillation was stopped. The blocks stay as they were calibrated.")
            raise
        for slot, weight in distilled.items():
            install_weight(slot, weight)

    def _calibrate_blocks(
        self, structure: Structure, batches: list[Batch], metrics: dict[nn.Module, Tensor]
    ) -> None:
        blocks = [(chain, block) for chain in structure.chains for block in chain.blocks]
        samples: list[Sample] = []
        with ExitStack() as in_chain:
            for chain, block in progress(blocks, "Calibrating", "block", each=True):
                if block is chain.blocks[0]:
                    in_chain.close()
                    samples = self._capture(chain, batches)
                    in_chain.enter_context(self.source.keeping_only(tensors_used(chain, samples)))
                groups = self._split_by_recipe(structure.groups.get(block, []))
                is_last = block is chain.blocks[-1]
                with self.source.holding(block):
                    self._calibrate_block(block, groups, samples, metrics.pop(block, None), is_last)
        for slot in structure.unreached:
            with self.source.holding(slot.module):
                self._quantize_without_data(slot)

    def _capture(self, chain: Chain, batches: list[Batch]) -> list[Sample]:
        samples = []
        with self.source.paging():
            for batch in ranks.own_share(batches):
                samples += capture(self.source.model, chain, batch)
        return samples

    def _split_by_recipe(self, groups: list[Group]) -> list[Group]:
        recipes = self.plan.recipes
        return [part for group in groups for part in group.split(lambda slot: recipes[slot].kind)]

    def _calibrate_block(
        self,
        block: nn.Module,
        groups: list[Group],
        samples: list[Sample],
        metric: Tensor | None,
        is_last: bool,
    ) -> None:
        pair = BlockPair(block, groups, samples, self.device, self.options)
        finished = self._recall(pair, metric)
        if finished is None:
            finished = self._solve(pair, metric)
            if self.journal is not None:
                self.journal.write(finished)
        if not is_last:
            pair.advance()
        for group in groups:
            for slot in group.slots:
                if slot.key in finished:
                    self._install_solved(slot, *finished[slot.key])
                else:
                    self._quantize_without_data(slot)

    def _install_solved(self, slot: Slot, solved: Tensor, record: LayerReport) -> None:
        weight: Any = solved.to(slot.weight.device, slot.weight.dtype)
        if self.plan.recipes[slot].has_served_grid:  # we have kernels for the config's
            grid = scheme_for(weight.made_by(), weight.spec.in_features).token_grid
            weight.spec = replace(weight.spec, token_grid=grid.name)
        self._install(slot, weight, replace(record, scheme=weight.scheme))

    def _recall(self, pair: BlockPair, metric: Tensor | None) -> Finished | None:
        """The result of an interrupted run for this block, which `pair` then holds too."""
        if self.journal is None:
            return None
        finished = self.journal.next_block(self._deciding(pair, metric))
        for group in pair.groups:
            for slot in group.slots:
                if finished and slot.key in finished:
                    weight, _ = finished[slot.key]
                    install_weight(pair.inside(pair.quantized_block, slot), weight.to(self.device))
        return finished

    def _solve(self, pair: BlockPair, metric: Tensor | None) -> Finished:
        pair.will_refine = self.effort == "best"
        pair.metric = None if metric is None else metric.to(self.device)
        pair.output_hessians = output_hessians(pair, self.seed)
        solved = {}
        for group in pair.groups:
            if layers := calibrate_group(pair, group, self.plan.recipes[group.slots[0]]):
                solved[group] = layers
        if pair.will_refine:
            solved = refine_block(pair, solved, self.seed)
        finished = {}
        for group, layers in solved.items():
            for layer in layers:
                record = measure(pair, group, layer)
                weight = pair.inside(pair.quantized_block, layer.slot).weight
                finished[layer.slot.key] = weight, record
        return finished

    def _deciding(self, pair: BlockPair, metric: Tensor | None) -> list[Any]:
        """All that a block's result depends on, beside the blocks before it."""
        slots = [slot for group in pair.groups for slot in group.slots]
        recipes = {slot.key: vars(self.plan.recipes[slot]) for slot in slots}
        # Later blocks get their inputs from this one, and the journal chains their keys.
        starting = [sample for sample in pair.samples if sample.float_hidden is None]
        inputs = [tensors_in(sample.arguments[pair.block]) for sample in starting]
        settings = self.effort, self.seed, self.options
        return [settings, recipes, pair.block.state_dict(), inputs, metric]

    def _quantize_without_data(self, slot: Slot) -> None:
        recipe = self.plan.recipes[slot]
        config = recipe.config
        if config.static:
            config = replace(config, static=False)  # type: ignore[call-arg]
        weight = quantize_weight(slot.weight, config, slot.transposed)
        if weight.spec.scheme.token_grid.takes_clip_ratio and len(recipe.clip_ratios) == 1:
            weight.spec = replace(weight.spec, clip_ratio=recipe.clip_ratios[0])
        note = "never reached: quantized without data"
        self._install(slot, weight, record_without_data(slot.name, weight, note))

    def _install(self, slot: Slot, weight: Tensor, record: LayerReport) -> None:
        parameter = nn.Parameter(weight, requires_grad=False)
        shared = replace(record, note=f"shares the weight of {slot.name}", weights=0)
        for holder in (slot, *self.plan.sharers.get(slot, ())):
            install_weight(holder, parameter)
            self.survey.settle_sharing(holder)
            self.report.append(record if holder is slot else replace(shared, name=holder.name))


def _last_deep_chain(structure: Structure) -> Chain | None:
    """An earlier chain's gradient would have to pass through a whole later one at once."""
    return next((chain for chain in reversed(structure.chains) if len(chain.blocks) > 1), None)


def record_without_data(name: str, weight: Any, note: str) -> LayerReport:
    """The report's entry for a quantized `weight` that no data reached."""
    return LayerReport(name, weight.scheme, None, note, weight.layout.bits, weight.numel())
