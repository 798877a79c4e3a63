"""Float32 copies of one block, one unchanged and one being quantized, and their layers' inputs."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._compat.experts import run_experts_one_by_one
from ..._compat.shadowing import replaced_forward
from ..._utils.copies import clone_sharing_weights
from ..._utils.trees import first_tensor, map_tensors, with_first_tensor
from ...algorithms.products import linear, multiplying_by, rough_linear
from ...algorithms.statistics import InputMoments, token_weights
from ...graph.trace import Arguments
from ...layers import Slot, SlotKind, slots
from ..options import CalibrationOptions
from .attention_cache import AttentionCache
from .block_io import Sample, StopForward, without_padding
from .blocks import Group
from .watching import imposing_routing, noting_routing, routing_no_padding, watching_input

# The float inputs are kept up to this size. The rest is computed again whenever it is needed.
_CACHE_BYTES = 1 << 29


class CapturedInput(NamedTuple):
    """What a layer, or one expert, read in one call."""

    tokens: Tensor  # (tokens, width), without padding
    expert: int  # 0 for an ordinary layer
    routed: bool  # a router picked these tokens, and the other copy may pick others


class BlockPair:
    """Two copies of a block, with the samples and options on which the stages work.

    `float_block` gives the targets, and `quantized_block` takes each weight as it is solved.
    Without groups to solve, they are one copy. The model's own block is not touched, so a failure
    leaves it as it was.
    """

    def __init__(
        self,
        block: nn.Module,
        groups: list[Group],
        samples: list[Sample],
        device: torch.device,
        options: CalibrationOptions,
    ) -> None:
        self.block, self.groups, self.samples = block, groups, samples
        self.device, self.options = device, options
        self.ranking_samples = [sample for sample in samples if sample.batch.ranks_candidates]
        self._paths = {module: path for path, module in block.named_modules()}
        self.float_block = clone_sharing_weights(block).requires_grad_(False)
        self.float_block.to(device, torch.float32).eval()
        for slot in slots(self.float_block):
            if slot.kind is SlotKind.EXPERTS:
                run_experts_one_by_one(slot.module)  # so that each can be watched
        self.quantized_block = self.float_block
        if groups:
            self.quantized_block = clone_sharing_weights(self.float_block)
        self.will_refine = False  # whether gradient descent will follow
        self.metric: Tensor | None = None  # weighs the directions of an error: see `sensitivity`
        self.output_hessians: dict[Group, Tensor] = {}
        self._inputs: dict[int, dict[Slot, list[CapturedInput]]] = {}
        self._outputs: dict[int, Tensor] = {}
        self._cached_bytes = 0
        self._attention: dict[int, AttentionCache] = defaultdict(AttentionCache)

    def inside(self, copy: nn.Module, slot: Slot) -> Slot:
        """The counterpart of the model's `slot` in a copy of the block."""
        return Slot(slot.path, copy.get_submodule(self._paths[slot.module]), slot.attribute)

    def matrix(self, slot: Slot) -> Tensor:
        """The float32 weight as (experts, out, in), with one expert for an ordinary layer."""
        matrix = self.inside(self.float_block, slot).matrix
        return matrix if matrix.dim() == 3 else matrix[None]

    def token_weights(self, x: Tensor) -> Tensor:
        """Factors (tokens, 1) that keep a few huge tokens of `x` from deciding everything."""
        return token_weights(x, self.options.max_token_energy)

    def new_moments(self, width: int, float_width: int = 0) -> InputMoments:
        return InputMoments(
            width,
            self.device,
            float_width,
            max_energy=self.options.max_token_energy,
            massive_weight=self.options.massive_token_weight,
        )

    def run(self, copy: nn.Module, sample: Sample, hidden: Tensor | None) -> Tensor:
        """The first output of a copy of the block."""
        # An argument may be a parameter of the model, which must get no gradient.
        arguments = map_tensors(Tensor.detach, sample.arguments[self.block])
        if hidden is not None:
            arguments = with_first_tensor(arguments, hidden)
        args, kwargs = map_tensors(self._to_work_device, arguments)
        is_repeated = copy is not self.float_block and not torch.is_grad_enabled()
        attention = self._attention[id(sample)] if is_repeated else nullcontext()
        # Small changes are measured on the ranking samples, so those are always exact.
        is_rough = self.options.rough_float_blocks and not sample.batch.ranks_candidates
        with multiplying_by(rough_linear if is_rough else linear, copy), attention:
            return first_tensor(copy(*args, **kwargs))

    def float_output(self, sample: Sample) -> Tensor:
        if id(sample) not in self._outputs:
            self._run_float_block(sample)
        return self._outputs[id(sample)].to(self.device)

    def error(self, output: Tensor, sample: Sample) -> Tensor:
        """The mean squared error of an output's tokens, each relative to its size in float."""
        wanted = without_padding(self.float_output(sample), sample)
        size = wanted.square().sum(-1)
        gaps = without_padding(output, sample) - wanted
        if self.metric is not None and len(self.metric) == gaps.shape[-1]:
            gaps = gaps @ self.metric
        errors = gaps.square().sum(-1)
        return (errors / size.clamp(min=float(size.median()) + 1e-30)).mean()

    def float_inputs(self, group: Group, sample: Sample) -> list[CapturedInput]:
        if id(sample) not in self._inputs:
            if self._cached_bytes > _CACHE_BYTES:
                return self._capture(self.float_block, group, sample, sample.float_hidden)
            with self._recording(self.float_block, self.groups, sample) as captured:
                self._run_float_block(sample)
            self._inputs[id(sample)] = captured
            self._cached_bytes += sum(each.tokens.nbytes for each in chain(*captured.values()))
        return self._inputs[id(sample)][group.slots[0]]

    def paired_inputs(
        self, group: Group, sample: Sample
    ) -> Iterator[tuple[CapturedInput, CapturedInput]]:
        """Each input of the quantized copy, with the same tokens' input in the float copy.

        Where the two copies' tokens cannot be matched up, an input stands for its own counterpart.
        """
        slot = group.slots[0]
        if slot.kind is SlotKind.LINEAR:
            ours = self._capture(self.quantized_block, group, sample, sample.quantized_hidden)
            theirs = self.float_inputs(group, sample)
            is_matched = not any(each.routed for each in ours)
        else:
            routings: list[Arguments] = []
            with noting_routing(self.inside(self.quantized_block, slot).module, routings):
                ours = self._capture(self.quantized_block, group, sample, sample.quantized_hidden)
            with imposing_routing(self.inside(self.float_block, slot).module, routings):
                theirs = self._capture(self.float_block, group, sample, sample.float_hidden)
            is_matched = True
        if [each.tokens.shape for each in ours] != [each.tokens.shape for each in theirs]:
            is_matched = False
        return zip(ours, theirs if is_matched else ours, strict=True)

    def advance(self, float_only: bool = False) -> None:
        """Move the samples on to the next block."""
        self._inputs.clear()
        for sample in self.samples:
            output = self.float_output(sample)
            if not float_only:
                output = self.run(self.quantized_block, sample, sample.quantized_hidden)
            sample.float_hidden = self._outputs.pop(id(sample))
            sample.quantized_hidden = output.cpu()
            del sample.arguments[self.block]
            self._attention.pop(id(sample), None)

    def _run_float_block(self, sample: Sample) -> None:
        self._outputs[id(sample)] = self.run(self.float_block, sample, sample.float_hidden).cpu()

    def _to_work_device(self, tensor: Tensor) -> Tensor:
        # Always a copy, since a block may change its arguments in place.
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype, copy=True)

    def _capture(
        self, copy: nn.Module, group: Group, sample: Sample, hidden: Tensor | None
    ) -> list[CapturedInput]:
        with (
            self._recording(copy, [group], sample, stop=group.once) as captured,
            suppress(StopForward),
        ):
            self.run(copy, sample, hidden)
        return captured[group.slots[0]]

    @contextmanager
    def _recording(
        self, copy: nn.Module, groups: list[Group], sample: Sample, stop: bool = False
    ) -> Iterator[dict[Slot, list[CapturedInput]]]:
        captured: dict[Slot, list[CapturedInput]] = defaultdict(list)
        hidden = first_tensor(sample.arguments[self.block])

        def record(slot: Slot, x: Tensor, expert: int | None = None) -> None:
            has_every_token = x.dim() > 2 or x.shape[:-1].numel() == hidden.shape[:-1].numel()
            routed = expert is not None or not has_every_token
            tokens = x if expert is not None else without_padding(x, sample)
            if len(tokens):
                captured[slot].append(CapturedInput(tokens.clone(), expert or 0, routed))
            if stop:
                raise StopForward

        with ExitStack() as stack:
            for slot in (group.slots[0] for group in groups):
                inner = self.inside(copy, slot)
                stack.enter_context(watching_input(inner, partial(record, slot)))
                if slot.kind is SlotKind.EXPERTS:
                    forward = partial(routing_no_padding, inner.module.forward, sample)
                    stack.enter_context(replaced_forward(inner.module, forward))
            yield captured
