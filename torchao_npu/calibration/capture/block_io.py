"""The arguments with which the model calls its blocks, captured without running the blocks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._compat.shadowing import replaced_forward
from ..._utils.trees import first_tensor, map_tensors, tensors_in, with_first_tensor
from ...algorithms.products import linear, multiplying_by
from ...graph.running import run_batch
from ...graph.trace import Arguments
from ..data.batches import Batch


class Chain(NamedTuple):
    """Blocks of which each takes the one before's first output as its first tensor argument."""

    blocks: list[nn.Module]
    # The form of each block's output. Empty for a lone block that may run many times.
    output_templates: list[Any]
    # If the lone block is a layer whose weight others share: all of them. Their calls count as its.
    sharers: tuple[nn.Module, ...] = ()
    # Later blocks of the same list may need more than the hidden state, such as shared keys.
    has_side_effects: bool = False


@dataclass
class Sample:
    """One batch on its way through a chain."""

    batch: Batch
    arguments: dict[nn.Module, Arguments]
    # The hidden state in the float and in the quantized model; None before the first block.
    float_hidden: Tensor | None = None
    quantized_hidden: Tensor | None = None


class StopForward(BaseException):
    """Ends a forward pass early. Not an Exception, which the model's own code might catch."""


def capture(model: nn.Module, chain: Chain, batch: Batch) -> list[Sample]:
    """A sample for each time that `batch` goes through the chain, which may be never."""
    if not chain.output_templates:
        return _capture_every_call(model, chain, batch)
    sample = Sample(batch, {})

    def record(block: nn.Module, arguments: Arguments) -> Tensor:
        sample.arguments[block] = arguments
        if block is chain.blocks[-1]:
            raise StopForward
        return first_tensor(arguments)

    with _bypassed(chain, record), suppress(StopForward):
        run_batch(model, batch.inputs)
    return [sample] if len(sample.arguments) == len(chain.blocks) else []


def run_model_tail(model: nn.Module, chain: Chain, batch: Batch, hidden: Tensor) -> Any:
    """The model's output, were `hidden` the output of the chain."""

    def skip(block: nn.Module, arguments: Arguments) -> Tensor:
        given = first_tensor(arguments)
        return hidden.to(given) if block is chain.blocks[-1] else given

    if not chain.has_side_effects:
        with _bypassed(chain, skip), multiplying_by(linear, model):
            return run_batch(model, batch.inputs)

    def swap(block: nn.Module, args: Any, output: Any) -> Any:
        return with_first_tensor(output, hidden.to(first_tensor(output)))

    with chain.blocks[-1].register_forward_hook(swap), multiplying_by(linear, model):
        return run_batch(model, batch.inputs)


def without_padding(x: Tensor, sample: Sample) -> Tensor:
    """(..., width) to (tokens, width)."""
    tokens = x.reshape(-1, x.shape[-1]) if x.dim() else x.view(1, 1)
    for mask in sample.batch.masks:
        if x.shape[:-1] in (mask.shape, (mask.numel(),)):
            return tokens[mask.flatten().to(x.device)]
    return tokens


def tensors_used(chain: Chain, samples: list[Sample]) -> set[Tensor]:
    """The blocks' own parameters, and their arguments, which may be the model's parameters too."""
    leaves = tensors_in([list(sample.arguments.values()) for sample in samples])
    owned = {parameter for block in chain.blocks for parameter in block.parameters()}
    return owned | {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


@contextmanager
def _bypassed(chain: Chain, hidden_of: Callable[[nn.Module, Arguments], Tensor]) -> Iterator[None]:
    def forward(block: nn.Module, template: Any, /, *args: Any, **kwargs: Any) -> Any:
        return with_first_tensor(template, hidden_of(block, (args, kwargs)))

    with ExitStack() as stack:
        for block, template in zip(chain.blocks, chain.output_templates, strict=True):
            stack.enter_context(replaced_forward(block, partial(forward, block, template)))
        yield


def _capture_every_call(model: nn.Module, chain: Chain, batch: Batch) -> list[Sample]:
    samples, block = [], chain.blocks[0]

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        samples.append(Sample(batch, {block: map_tensors(Tensor.clone, (args, kwargs))}))
        if block is model:
            raise StopForward

    with ExitStack() as stack, suppress(StopForward):
        for module in chain.sharers or [block]:
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        run_batch(model, batch.inputs)
    return samples
