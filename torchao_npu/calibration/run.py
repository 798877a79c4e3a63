"""`calibrate_`: the whole run, block after block."""

import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..config import BaseConfig, describe, scheme_for
from ..devices import usable_device
from ..layers import Slot
from ..models.folding import fold_scales_
from ..models.trace import evaluating
from ..progress import progress
from ..quantize import install_weight, needs_quantizing, quantize_weight
from ..selection import Filter, chosen_configs
from ..tensor import AffineQuantizedTensor
from ..transforms import without_autocast
from . import ranks
from .batches import Batch, check_batches, cut_into_pieces
from .budget import budget_left, spend_budget
from .calls import Sample, capture, tensors_used
from .descent import improve
from .group import SINGULAR, calibrate_group, measure
from .limits import limit_to_foldable, make_recipe
from .recipe import Recipe
from .report import LayerReport, Report
from .sampling import can_sample, sample_text
from .sensitivity import output_metrics
from .source import Source
from .structure import Group, Structure, find_structure
from .workbench import Workbench

EFFORTS = ("fast", "best")


def calibrate_(
    model: nn.Module,
    config: Any,
    batches: Iterable[Any] | None = None,
    filter_fn: Filter | None = None,
    *,
    effort: str = "fast",
    average_bits: float | None = None,
    exportable: bool = False,
    tensor_parallel_size: int = 1,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> Report:
    """Quantize `model` in place, with transforms and weights fitted to data.

    Args:
        config: one of our configs, or an `FqnToConfig` of them.
        batches: input-id tensors or keyword dicts. With None, a language model samples its own.
        filter_fn: selects layers, as for `quantize_`; `skip_head` by default.
        effort: "fast" uses closed forms only. "best" goes on by gradient descent.
        average_bits: gives the most sensitive layers 8 bits, within this mean weight width.
        exportable: keeps to what `export_ascend` or `export_qqq` can write.
        tensor_parallel_size: the most ranks that the model will be split over.
        device: where each block is worked on; by default, where the model is.
        seed: for the model's samples and the order of descent steps.

    Under torch.distributed, every rank must call this with the same model and batches.
    """
    return calibrate_streamed(
        Source(model),
        config,
        batches,
        filter_fn,
        effort=effort,
        average_bits=average_bits,
        exportable=exportable,
        tensor_parallel_size=tensor_parallel_size,
        device=device,
        seed=seed,
    )


def calibrate_streamed(
    source: Source,
    config: Any,
    batches: Iterable[Any] | None,
    filter_fn: Filter | None,
    *,
    effort: str,
    average_bits: float | None,
    exportable: bool,
    tensor_parallel_size: int,
    device: torch.device | str | None,
    seed: int,
) -> Report:
    started, model = time.perf_counter(), source.model
    _check_options(model, effort, tensor_parallel_size, seed)
    plan = partial(make_recipe, exportable=exportable, parallel_size=tensor_parallel_size)
    configs = chosen_configs(model, config, filter_fn)
    recipes = _remaining(source, configs, plan)
    if average_bits is not None:
        average_bits = budget_left(average_bits, recipes, [s for s in configs if s not in recipes])
        recipes = {slot: replace(each, widen_if_uneven=False) for slot, each in recipes.items()}
    where = _work_device(model, device)
    with evaluating(model), without_autocast(where), torch.compiler.set_stance("force_eager"):
        checked = [] if batches is None else check_batches(model, batches)
        if batches is None or (effort == "best" and can_sample(model)):
            # Descent fits its data closely, so it also gets text of every other kind.
            checked += check_batches(model, sample_text(source, where, seed))
        pieces = cut_into_pieces(checked)
        with source.paging():
            structure = find_structure(model, list(recipes), pieces)
        if exportable or any(getattr(each.config, "static", False) for each in recipes.values()):
            recipes, wiring = limit_to_foldable(source, recipes, pieces[0].shortened(), exportable)
        if average_bits is not None:
            recipes = spend_budget(source, structure, recipes, pieces, average_bits, where)
        run = _Run(source, recipes, where, effort, seed)
        try:
            run.calibrate(structure, pieces)
            if exportable:
                source.load(model)  # scales may fold into layers that stay in float
                fold_scales_(model, wiring)
        except BaseException as error:
            raise _with_progress(error, run.report, len(recipes)) from error
    _warn_of_thin_data(run.report, pieces)
    run.report.seconds = time.perf_counter() - started
    return run.report


class _Run:
    def __init__(
        self,
        source: Source,
        recipes: dict[Slot, Recipe],
        device: torch.device,
        effort: str,
        seed: int,
    ) -> None:
        self.source, self.recipes, self.device = source, recipes, device
        self.effort, self.seed, self.report = effort, seed, Report()
        self.metrics: dict[nn.Module, torch.Tensor] = {}

    def calibrate(self, structure: Structure, batches: list[Batch]) -> None:
        blocks = [(chain, block) for chain in structure.chains for block in chain.blocks]
        if self.effort == "best" and (deep := [c for c in structure.chains if len(c.blocks) > 1]):
            # An earlier chain's gradient would have to pass through a whole later one at once.
            self.metrics = output_metrics(self.source, deep[-1], batches, self.device, self.seed)
        samples: list[Sample] = []
        with ExitStack() as in_chain:
            for chain, block in progress(blocks, "Calibrating", "block"):
                if block is chain.blocks[0]:
                    in_chain.close()
                    with self.source.paging():
                        model, share = self.source.model, ranks.own_share(batches)
                        samples = [sample for b in share for sample in capture(model, chain, b)]
                    in_chain.enter_context(self.source.keeping_only(tensors_used(chain, samples)))
                groups = [
                    part
                    for group in structure.groups.get(block, ())
                    for part in group.split(lambda slot: self.recipes[slot].config)
                ]
                with self.source.holding(block):
                    self._calibrate_block(block, groups, samples, last=block is chain.blocks[-1])
        for slot in structure.unreached:
            with self.source.holding(slot.module):
                self._quantize_without_data(slot)

    def _calibrate_block(
        self, block: nn.Module, groups: list[Group], samples: list[Sample], last: bool
    ) -> None:
        bench = Workbench(block, groups, samples, self.device)
        bench.descends = self.effort == "best"
        found = {g: calibrate_group(bench, g, self.recipes[g.slots[0]]) for g in groups}
        solved = {group: layers for group, layers in found.items() if layers}
        if bench.descends:
            if block in self.metrics:
                bench.metric = self.metrics.pop(block).to(self.device)
            solved = improve(bench, solved, self.seed)
        records = {x.slot: measure(bench, group, x) for group in solved for x in solved[group]}
        if not last:
            bench.advance()
        for slot in (slot for group in groups for slot in group.slots):
            if slot in records:
                weight = bench.inside(bench.rounded, slot).weight
                install_weight(slot, weight.to(slot.weight.device, slot.weight.dtype))
                self.report.append(records[slot])
            else:
                self._quantize_without_data(slot)

    def _quantize_without_data(self, slot: Slot) -> None:
        config, note = self.recipes[slot].config, "never reached: quantized without data"
        if getattr(config, "static", False):
            config = replace(config, static=False)  # type: ignore[call-arg]
        weight = quantize_weight(slot.weight, config, slot.transposed)
        install_weight(slot, weight)
        self.report.append(
            LayerReport(slot.name, weight.scheme, None, note, weight.layout.bits, weight.numel())
        )


def _check_options(model: object, effort: object, parallel_size: object, seed: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if effort not in EFFORTS:
        raise ValueError(f"effort must be one of {EFFORTS}, not {effort!r}.")
    if type(parallel_size) is not int or parallel_size < 1:
        raise ValueError(f"tensor_parallel_size must be a positive integer, not {parallel_size!r}.")
    if type(seed) is not int or not 0 <= seed < 2**64:
        raise ValueError(f"seed must be an integer from 0 up, not {seed!r}.")


def _remaining(
    source: Source, configs: dict[Slot, BaseConfig], plan: Callable[[Slot, BaseConfig], Recipe]
) -> dict[Slot, Recipe]:
    """The layers that no earlier run finished. What cannot be done is refused at once."""
    remaining = {}
    for slot, config in configs.items():
        try:
            if isinstance(weight := slot.weight, AffineQuantizedTensor):
                recipe = plan(slot, config)
                if weight.spec.config in (describe(recipe.config), describe(recipe.wide)):
                    continue
            with source.holding(slot.module):
                if slot.weight.is_meta:
                    raise ValueError("it is on the meta device; load the model without offloading")
                if not needs_quantizing(slot, config):
                    continue
            scheme_for(config, slot.matrix.shape[-1])
        except ValueError as error:
            raise ValueError(f"Cannot calibrate {slot.key}: {error}.") from None
        remaining[slot] = plan(slot, config)
    if not remaining:
        raise ValueError("Every selected layer is quantized already; start from the float model.")
    return remaining


def _work_device(model: nn.Module, device: torch.device | str | None) -> torch.device:
    if device is None:
        return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
    return usable_device(device)


def _with_progress(error: BaseException, report: Report, total: int) -> BaseException:
    """An error of the same broad kind, which also says how far the run came."""
    names = [layer.name for layer in report]
    done = f"{len(names)} of {total} layers, from {names[0]} to {names[-1]}," if names else ""
    message = (
        f"Calibration stopped ({str(error).strip() or type(error).__name__}). "
        + (f"{done} are quantized and the rest are unchanged" if names else "No layer was changed")
        + "; the model still runs."
    )
    kinds = (KeyboardInterrupt, SystemExit, MemoryError, ValueError, OSError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)(message)


def _warn_of_thin_data(report: Report, batches: list[Batch]) -> None:
    if thin := [layer.name for layer in report if "tokens" in layer.note]:
        warnings.warn(
            f"{len(thin)} layers, such as {thin[0]}, saw fewer tokens than they have inputs, "
            "which costs accuracy; calibrate on about 16,000 tokens.",
            stacklevel=4,
        )
    elif alike := [layer.name for layer in report if SINGULAR in layer.note]:
        warnings.warn(
            f"The inputs of {len(alike)} layers, such as {alike[0]}, varied in at most half of "
            "their directions. That costs accuracy if real inputs vary more; "
            "calibrate on more varied data.",
            stacklevel=4,
        )
    elif len(batches) == 1:
        warnings.warn(
            "With a single row of data nothing can be held out, which costs accuracy; "
            "cut it into several rows.",
            stacklevel=4,
        )
