"""Which directions of each block's output the model's own output is sensitive to.

A block's plain squared error is dominated by large channels that later layers hardly read.
"""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.allocator import is_out_of_memory
from ..._utils.progress import progress
from ...algorithms.linalg import damped_cholesky
from ...algorithms.statistics import token_weights
from ..capture.block_io import Chain, Sample, capture, without_padding
from ..capture.block_pair import BlockPair
from ..capture.weight_source import Source
from ..data.batches import Batch
from ..options import CalibrationOptions
from .backpropagation import backpropagate, hidden_states, output_values


def output_metrics(
    source: Source,
    chain: Chain,
    batches: list[Batch],
    device: torch.device,
    seed: int,
    options: CalibrationOptions,
) -> dict[nn.Module, Tensor]:
    """For each block `L`, where `|error @ L|^2` is in proportion to the harm that an error does.

    Empty, with a warning, if no gradient passes through the chain. Every rank computes the same.
    """
    try:
        moments = _gradient_moments(source, chain, batches, device, seed, options)
    except (RuntimeError, AttributeError) as error:  # foreign code, which may not end in a tensor
        if is_out_of_memory(error):
            raise
        warnings.warn(
            f"No gradient of the model's output could be taken ({error}), so effort='best' "
            "counts all of a block's errors alike, which gains less.",
            stacklevel=2,
        )
        return {}
    return {
        block: damped_cholesky(moment / moment.diagonal().mean(), options.sensitivity_damping)
        for block, moment in moments.items()
        if isinstance(moment, Tensor) and moment.isfinite().all() and moment.any()
    }


def _gradient_moments(
    source: Source,
    chain: Chain,
    batches: list[Batch],
    device: torch.device,
    seed: int,
    options: CalibrationOptions,
) -> dict[nn.Module, Any]:
    """For each block, the sum of `g.T @ g` over the gradients `g` at its output, or else 0."""
    moments: dict[nn.Module, Any] = dict.fromkeys(chain.blocks, 0)
    generator = torch.Generator().manual_seed(seed)
    stride = math.ceil(len(batches) / options.sensitivity_pieces)
    for batch in progress(batches[::stride], "Probing", "batch"):
        with source.paging():
            samples = capture(source.model, chain, batch)
        for sample in samples:
            run = partial(_run, sample, device, options)
            hidden = hidden_states(source, chain, run)
            probe = partial(_probe, sample=sample, generator=generator)
            for block, gradient in backpropagate(source, chain, sample, hidden, probe, run).items():
                tokens = without_padding(gradient, sample).to(device)
                tokens = tokens * token_weights(tokens, options.max_token_energy)
                moments[block] += (tokens.mT @ tokens).cpu()
    return moments


def _run(
    sample: Sample,
    device: torch.device,
    options: CalibrationOptions,
    block: nn.Module,
    hidden: Tensor | None,
) -> Tensor:
    pair = BlockPair(block, [], [sample], device, options)
    return pair.run(pair.float_block, sample, hidden)


def _probe(output: Any, sample: Sample, generator: torch.Generator) -> Tensor:
    """A random sum of outputs. Its change, squared, is on average their KL or squared error."""
    values, are_logits = output_values(output, sample)
    noise = torch.randn(values.shape, generator=generator, device="cpu").to(values.device)
    if not are_logits:
        return (values * noise).sum()
    log_probs = values.log_softmax(-1)
    root_probs = (log_probs.detach() / 2).exp()
    return (log_probs * (noise * root_probs)).sum()
