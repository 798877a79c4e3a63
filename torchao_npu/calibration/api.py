"""`calibrate_`, and the order of a run's steps."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ..config import BaseConfig
from ..graph.inputs import check_batches
from ..graph.running import evaluating
from ..kernels import use_backend
from ..layers import Survey
from ..passes.fold_scales import fold_scales_
from ..selection import Filter, chosen_configs
from ..transforms import without_autocast
from .arguments import check_arguments, work_device
from .block_loop import BlockLoop, record_without_data
from .capture.blocks import find_structure
from .capture.weight_source import Source
from .data.batches import cut_into_pieces
from .data.mixing import with_own_samples
from .data.text import PathOrName, to_batches
from .data_warnings import warn_about_data
from .failures import add_progress, still_runs
from .head import calibrate_head, plan_head
from .journal import Journal
from .limits import limit_to_foldable, make_recipe
from .options import DEFAULT_OPTIONS, CalibrationOptions
from .plan import make_plan
from .report import Report
from .stages.allocate_bits import budget_left, spend_budget
from .target_check import choose_target


def calibrate_(
    model: nn.Module,
    config: Any,
    batches: Iterable[Any] | PathOrName | None = None,
    filter_fn: Filter | None = None,
    *,
    tokenizer: Any = None,
    column: str | None = None,
    effort: str = "fast",
    average_bits: float | None = None,
    head: BaseConfig | None = None,
    target: str | None = None,
    exportable: bool = False,
    tensor_parallel_size: int = 1,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> Report:
    """Quantize `model` in place, with transforms and weights fitted to data.

    Block after block, each layer gets a shift, channel scales and Kronecker factors for its input.
    Its weight is then corrected by least squares for the errors before it, and rounded by GPTQ.

    If the call fails or is interrupted, finished blocks are quantized and the others unchanged,
    and the same call takes up the other blocks. Under torch.distributed, every rank must call this
    with the same model and batches.

    Args:
        model: a float model, or one that an interrupted call left.
        config: one of our configs, or an `FqnToConfig` of them. None with `head` leaves the other
            layers as they are.
        batches: text, or what the model is called with. Text is strings, chats, a
            `datasets.Dataset`, or the path of a file or folder; its first 16,384 tokens are read.
            The model's arguments are token ids (rows, positions), other tensors, or dicts of
            keywords; all are used. A causal language model adds samples of its own, and with
            None it writes all the data.
        filter_fn: selects layers, as for `quantize_`; `skip_head` by default.
        tokenizer: the model's, for text. Chats go through its template.
        column: the one to read of a table; by default "text", "messages" or "input_ids".
        effort: "fast" uses closed forms only. "best" goes on by gradient descent, first on each
            block and then, if the blocks form a chain, on the whole model.
        average_bits: gives the most sensitive layers 8 bits, within this mean weight width.
        head: a config for the output head and the token embedding, which otherwise stay in float.
            They are done last, and stay one tensor if tied. `average_bits` does not count them.
        target: "ascend", "ascend-plugin", "compressed-tensors" or "qqq" keeps to what that format
            can hold. What its export would refuse is refused before any layer changes.
        exportable: picks the target by the configs: "qqq" for W4A8, and else "ascend".
        tensor_parallel_size: the most ranks that the model will be split over.
        device: where each block is worked on; by default, where the model is.
        seed: for the model's samples and the order of descent steps.

    Returns:
        A `Report`, with the scheme and the output error of each layer.

    Raises:
        ValueError: if an argument is bad, the model does not run on the batches, or the target
            cannot hold the model.

    Example:
        >>> report = tn.calibrate_(model, tn.NPUW4A4Config(), "chats.jsonl", tokenizer=tokenizer)
        >>> print(report.totals())
    """
    return calibrate_streamed(
        Source(model),
        config,
        to_batches(model, batches, tokenizer, column),
        filter_fn,
        effort=effort,
        average_bits=average_bits,
        head=head,
        target=target,
        exportable=exportable,
        tensor_parallel_size=tensor_parallel_size,
        device=device,
        seed=seed,
    )


def calibrate_streamed(
    source: Source,
    config: Any,
    batches: Iterable[Any] | None,
    filter_fn: Filter | None = None,
    *,
    effort: str = "fast",
    average_bits: float | None = None,
    head: BaseConfig | None = None,
    target: str | None = None,
    exportable: bool = False,
    tensor_parallel_size: int = 1,
    device: torch.device | str | None = None,
    seed: int = 0,
    options: CalibrationOptions = DEFAULT_OPTIONS,
    journal: Journal | None = None,
) -> Report:
    """`calibrate_` for a model whose float weights are in memory only while they are needed.

    Args:
        source: the model, and how to load and release its weights.
        options: the method's tuned numbers. They are internal, and may change in any release.
        journal: keeps each finished block on disk, and gives back those of an earlier run.

    The other arguments and the result are `calibrate_`'s.

    Example:
        >>> report = calibrate_streamed(Source(model, load, release), tn.NPUW4A8Config(), [ids])
    """
    started, model = time.perf_counter(), source.model
    check_arguments(model, effort, tensor_parallel_size, seed)

    # What shapes and configs decide comes first, so that a refusal costs no time.
    survey, head_alone = Survey(model), config is None and head is not None
    configs = {} if head_alone else chosen_configs(model, config, filter_fn)
    if head is not None and (exportable or target is not None):
        raise ValueError("Servers keep the output head in float; leave out head.")
    if head_alone and average_bits is not None:
        raise ValueError("average_bits needs a config for the layers; leave out average_bits.")
    tables = [] if head is None else plan_head(model, head, configs)
    export = choose_target(model, configs, target, exportable, tensor_parallel_size)
    configs = configs if export is None else export.selected(configs)
    limiting = None if export is None else export.target
    recipe_for = partial(make_recipe, target=limiting, ranks=tensor_parallel_size)
    plan = make_plan(source, survey, configs, recipe_for)
    recipes = plan.recipes
    if not recipes and not tables:
        raise ValueError("Every selected layer is quantized already; start from the float model.")
    if not recipes:
        average_bits = None  # an earlier call has spent it
    if average_bits is not None:
        average_bits = budget_left(average_bits, recipes, plan.finished)
        recipes = {slot: replace(each, widen_if_uneven=False) for slot, each in recipes.items()}
    if export:
        may_widen = average_bits is not None and average_bits > 4
        export.check_plan(plan.with_sharers(recipes), may_widen)

    if all(recipe.weight_bits == 8 for recipe in recipes.values()):
        options = replace(options, rough_float_blocks=False)
    where = work_device(model, device)
    with (
        evaluating(model),
        without_autocast(where),
        torch.compiler.set_stance("force_eager"),
        ExitStack() as backend,
    ):
        given = None if batches is None else check_batches(model, batches)
        checked = with_own_samples(source, given, effort, where, seed, options)
        pieces = cut_into_pieces(model, checked, options)
        probe = pieces[0].shortened()

        # Then what the model's wiring and its sensitivity decide.
        with source.paging():
            structure = find_structure(model, list(recipes), plan.sharers, pieces)
        if export or any(each.config.static for each in recipes.values()):
            everyone = plan.with_sharers(recipes)
            limited, wiring = limit_to_foldable(source, everyone, structure, probe, limiting)
            recipes = {slot: limited[slot] for slot in recipes}
        if export:
            export.check_wiring(limited, structure, wiring)
        if any(each.has_served_grid for each in recipes.values()):
            backend.enter_context(use_backend("reference"))  # no kernel rounds as a server does
        if average_bits is not None:
            recipes = spend_budget(source, structure, recipes, pieces, average_bits, where, options)

        # Only from here on does the model change.
        plan = replace(plan, recipes=recipes)
        loop = BlockLoop(source, survey, plan, where, effort, seed, options, journal)
        report = loop.report
        try:
            loop.run(structure, pieces)
            if export:
                source.load(model)  # scales may fold into layers that stay in float
                fold_scales_(model, wiring)
            if head is not None:
                calibrate_head(source, tables, head, pieces, where, options, report)
            source.run(probe.inputs)  # success is reported only for a model that runs
        except BaseException as error:
            done, total = [layer.name for layer in report], len(plan.with_sharers(recipes))
            total += sum(len(table.holders) for table in tables)
            add_progress(error, done, total, runs=still_runs(source, probe))
            raise

    for slot in plan.without_data:
        report.append(record_without_data(slot.name, slot.weight, "quantized before, without data"))
    warn_about_data(report, plan, pieces)
    report.seconds = time.perf_counter() - started
    return report
