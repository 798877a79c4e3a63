"""`effort="best"`: training what is continuous in a quantized model on the float model's output.

The forward pass runs on the integer kernels, and the backward pass on differentiable stand-ins.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._utils import ranks
from ..._utils.progress import progress, say
from ...layers import Slot, SlotKind
from ...quantize import install_weight
from ...tensor import AffineQuantizedTensor
from ..capture.block_io import Chain, Sample, capture, run_model_tail
from ..capture.block_pair import BlockPair
from ..capture.blocks import Group
from ..capture.weight_source import Source
from ..data.batches import Batch
from ..options import CalibrationOptions
from ..recipe import Recipe
from .backpropagation import backpropagate, hidden_states, output_values
from .descent import Descent, count_steps, shuffled_forever
from .student import StudentGroup

Students = dict[nn.Module, list[StudentGroup]]  # by block


class _Lesson(NamedTuple):
    batch: Batch
    float_hidden: Tensor  # the chain's output in the float model; far smaller than its logits


class Distiller:
    """Make it while the model is still in float, and call `run` once the model is quantized."""

    def __init__(
        self,
        source: Source,
        chain: Chain,
        batches: list[Batch],
        device: torch.device,
        options: CalibrationOptions,
    ) -> None:
        self.source, self.chain, self.device, self.options = source, chain, device, options
        samples = [each for batch in ranks.own_share(batches) for each in self._capture(batch)]
        for block in progress(chain.blocks, "Teaching", "block"):
            with source.holding(block):
                BlockPair(block, [], samples, device, options).advance(float_only=True)
        self.lessons = [
            _Lesson(each.batch, each.float_hidden)
            for each in samples
            if each.float_hidden is not None
        ]

    def run(
        self, groups: Mapping[nn.Module, list[Group]], recipes: Mapping[Slot, Recipe], seed: int
    ) -> dict[Slot, AffineQuantizedTensor]:
        """New weights for the chain's layers. Empty unless they are better on held-out data."""
        students = {
            block: self._students(groups.get(block, []), recipes) for block in self.chain.blocks
        }
        everyone = [student for each in students.values() for student in each]
        parameters = [group for student in everyone for group in student.parameters()]
        if not parameters:
            say("Distillation is skipped: these layers have nothing that it can train.")
            return {}
        losses = self._held_out_losses(students)
        if not (typical := self._typical(losses)) > 0:
            say("Distillation is skipped: no held-out data gives a loss to judge it by.")
            return {}
        before = self._mean(_softened(losses, typical))
        fitted = [lesson for lesson in self.lessons if not lesson.batch.held_out]
        steps = count_steps(len(fitted), 1, self.device, self.options)
        descent = Descent(parameters, steps, self.options)
        lessons = shuffled_forever(fitted, seed)
        for _ in progress(range(steps), "Distilling", "step"):
            if (lesson := next(lessons, None)) is not None:
                self._backpropagate(students, lesson, typical)
            for student in everyone:
                student.share_bias_units()
            descent.step(normalized=True)
            if descent.has_diverged():
                say("Distillation diverged, and is dropped.")
                return {}
        after = self._mean(_softened(self._held_out_losses(students), typical))
        change = f"Distillation took the held-out loss from {before:.4g} to {after:.4g}"
        if not after < before:
            say(f"{change}, so it is dropped.")
            return {}
        say(f"{change}.")
        return {slot: weight for each in everyone for slot, weight in each.weights().items()}

    def _students(self, groups: list[Group], recipes: Mapping[Slot, Recipe]) -> list[StudentGroup]:
        students = []
        for group in groups:
            for part in group.split(lambda slot: _weight(slot).spec.fingerprint):
                first = part.slots[0]
                if first.kind is SlotKind.LINEAR and _weight(first).static_scale is None:
                    students.append(
                        StudentGroup(part.slots, recipes[first], self.device, self.options)
                    )
        return students

    def _capture(self, batch: Batch) -> list[Sample]:
        with self.source.paging():
            return capture(self.source.model, self.chain, batch)

    def _hidden_states(self, students: Students, sample: Sample) -> list[Any]:
        def on_the_kernels(block: nn.Module, x: Tensor | None) -> Tensor:
            pair = BlockPair(block, [], [sample], self.device, self.options)
            for student in students[block]:
                for slot, weight in student.weights(as_served=True).items():
                    place = pair.inside(pair.quantized_block, slot)
                    install_weight(place, weight.to(self.device, torch.float32))
            return pair.run(pair.quantized_block, sample, x)

        return hidden_states(self.source, self.chain, on_the_kernels)

    def _backpropagate(self, students: Students, lesson: _Lesson, typical: float) -> None:
        (sample,) = self._capture(lesson.batch)
        hidden = self._hidden_states(students, sample)
        wanted = self._output(sample, lesson.float_hidden)

        def loss(output: Any) -> Tensor:
            # The gradient of a mean would underflow in a float16 head.
            return _softened(_token_losses(sample, wanted, output), typical).sum()

        def with_gradients(block: nn.Module, x: Tensor | None) -> Tensor:
            pair = BlockPair(block, [], [sample], self.device, self.options)
            with ExitStack() as stack:
                for student in students[block]:
                    stack.enter_context(student.differentiable_in(pair))
                return pair.run(pair.quantized_block, sample, x)

        backpropagate(self.source, self.chain, sample, hidden, loss, with_gradients)

    def _held_out_losses(self, students: Students) -> Tensor:
        """One for each of this rank's held-out tokens."""
        losses = [torch.empty(0, dtype=torch.float32, device="cpu")]
        for lesson in (each for each in self.lessons if each.batch.held_out):
            (sample,) = self._capture(lesson.batch)
            wanted = self._output(sample, lesson.float_hidden)
            found = self._output(sample, self._hidden_states(students, sample)[-1])
            losses.append(_token_losses(sample, wanted, found).cpu())
        return torch.cat(losses)

    def _mean(self, losses: Tensor) -> float:
        """Over all ranks, or zero if there is no token."""
        total, count = ranks.total([float(losses.sum()), len(losses)], self.device)
        return total / max(count, 1)

    def _typical(self, losses: Tensor) -> float:
        """The mean of the ranks' medians, unless most outputs are so sure that it vanishes."""
        median = self._mean(losses.median().expand_as(losses))
        return max(median, self.options.least_typical_loss * self._mean(losses))

    def _output(self, sample: Sample, hidden: Tensor) -> Any:
        with self.source.paging():
            return run_model_tail(self.source.model, self.chain, sample.batch, hidden.clone())


def _weight(slot: Slot) -> Any:
    return slot.weight


def _token_losses(sample: Sample, float_output: Any, output: Any) -> Tensor:
    """For each token, the KL divergence of logits, or the squared error of any other output."""
    wanted, are_logits = output_values(float_output, sample)
    found, _ = output_values(output, sample)
    if not are_logits:
        return (found - wanted).square().sum(-1)
    # A model may rule out some classes with logits of minus infinity.
    found, wanted = (each.clamp(min=-1e30).log_softmax(-1) for each in (found, wanted))
    return F.kl_div(found, wanted, reduction="none", log_target=True).sum(-1).clamp(min=0)


def _softened(losses: Tensor, typical: float) -> Tensor:
    """Small losses stay as they are, and large ones grow as their logarithm.

    A twentieth of the tokens has two fifths of the divergence. That is mostly chance in the
    rounding, and their gradients would drown what all tokens have in common.
    """
    return typical * (losses / typical).log1p()
