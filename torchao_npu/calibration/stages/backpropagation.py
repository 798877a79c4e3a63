"""Gradients of the model's output, with only one block at a time in memory.

The forward pass keeps each block's input, and the backward pass runs each block again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..._utils.copies import restoring_parameters
from ..._utils.trees import first_tensor
from ..capture.block_io import Chain, Sample, run_model_tail, without_padding
from ..capture.weight_source import Source

# Gives a block's output for its input, which is None for the chain's first block.
RunBlock = Callable[[nn.Module, Tensor | None], Tensor]


def hidden_states(source: Source, chain: Chain, run: RunBlock) -> list[Any]:
    """None for the first block's input, and then each block's output, on the CPU."""
    hidden: list[Any] = [None]
    for block in chain.blocks:
        with source.holding(block):
            hidden.append(run(block, hidden[-1]).cpu())
    return hidden


def backpropagate(
    source: Source,
    chain: Chain,
    sample: Sample,
    hidden: list[Any],
    loss: Callable[[Any], Tensor],
    run: RunBlock,
) -> dict[nn.Module, Tensor]:
    """The gradient of `loss` at each block's output. Parameters that `run` uses gather theirs.

    `hidden` is from `hidden_states`, and is emptied.
    """
    gradients, gradient = {}, _tail_gradient(source, chain, sample, hidden.pop(), loss)
    for block in reversed(chain.blocks):
        gradients[block], x = gradient, hidden.pop()
        with source.holding(block), torch.enable_grad():
            y = run(block, None if x is None else x.requires_grad_())
            if y.requires_grad:
                y.backward(gradient.to(y))
        if x is not None:
            if x.grad is None:
                raise RuntimeError(f"a {type(block).__name__} passes no gradient to its input")
            gradient = x.grad
    return gradients


def _tail_gradient(
    source: Source, chain: Chain, sample: Sample, hidden: Tensor, loss: Callable[[Any], Tensor]
) -> Tensor:
    """Of the `loss` of the model's output, for the chain's output `hidden`."""
    with _differentiable_around(source.model, chain), source.paging(), torch.enable_grad():
        output = run_model_tail(source.model, chain, sample.batch, hidden.requires_grad_().clone())
        return torch.autograd.grad(loss(output), hidden)[0]


def output_values(output: Any, sample: Sample) -> tuple[Tensor, bool]:
    """A model's output as float32 (tokens, width), and whether these are logits of classes."""
    values = without_padding(first_tensor(getattr(output, "logits", output)), sample).float()
    return values, hasattr(output, "logits") and values.shape[-1] > 1


@contextmanager
def _differentiable_around(model: nn.Module, chain: Chain) -> Iterator[None]:
    """Autograd cannot use a tensor that was made under inference_mode, so those are copied."""
    inside = {module for block in chain.blocks for module in block.modules()}
    outside = [module for module in model.modules() if module not in inside]
    with restoring_parameters(outside) as tables:
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor.is_inference():
                    table[name] = tensor.clone()
        yield
