"""Fitting how a group of layers quantizes its input: shift, transform, clip or static scale."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..._utils import ranks
from ...algorithms.products import linear, rough_linear
from ...algorithms.smoothing import channel_scales, kronecker_factors
from ...algorithms.statistics import InputMoments
from ...formats import Grid, InputRule, Scheme
from ...layers import Slot
from ...transforms import Transform
from ..capture.block_io import Sample, without_padding
from ..capture.block_pair import BlockPair, CapturedInput
from ..capture.blocks import Group
from ..recipe import Recipe
from .rounded_tokens import rounded_tokens


class InputFitter:
    """Proposes input rules from a group's float inputs, and compares them on held-out ones."""

    def __init__(self, pair: BlockPair, group: Group) -> None:
        self.pair, self.group, self.options = pair, group, pair.options
        self.width = pair.matrix(group.slots[0]).shape[-1]
        self.moments = self._moments(each for each in pair.samples if each.batch.fits_transform)
        if self.moments.count == 0:
            self.moments = self._moments(pair.samples)
        self.reached = bool(self.moments.count > 0)
        # The group's rows (experts, rows, width), each weighted by its effect on the block.
        layers = zip(group.slots, self._gains(), strict=True)
        self.rows = torch.cat([pair.matrix(slot) * gain for slot, gain in layers], dim=1)

    def fit(self, recipe: Recipe) -> InputRule:
        """The candidate with the least estimated error, among those that `recipe` allows."""
        scheme, start = recipe.formats(self.width)
        start = replace(start, transform=start.transform.to(self.pair.device))
        score = partial(self.score, grid=scheme.weight_grid)
        if recipe.config.static:
            return min(self._static_candidates(start, recipe), key=score)
        best = start
        if self.options.fit_transform:
            best = min(self._candidates(start, scheme, recipe), key=score)
        if start.grid.takes_clip_ratio:
            errors = self._scores(best, scheme.weight_grid, recipe.clip_ratios)
            best = replace(best, clip_ratio=recipe.clip_ratios[errors.index(min(errors))])
        return best

    def score(self, rule: InputRule, grid: Grid) -> float:
        """An estimate of the output's squared error, from rounding both tokens and weights."""
        return self._scores(rule, grid, (rule.clip_ratio,))[0]

    def _scores(self, rule: InputRule, grid: Grid, clip_ratios: tuple[float, ...]) -> list[float]:
        rows = rule.transform.apply_to_weight(self.rows)
        groups = rows[..., None, :] if grid.has_integer_levels else grid.split_groups(rows)
        steps = groups.abs().amax(-1) / 2 ** (grid.bits - 1)
        # Rounding to a step has a variance of a twelfth of its square.
        weight_noise = self.options.gptq_noise_share / 12 * steps.square().mean(-1).sum(-1)
        errors = [0.0] * len(clip_ratios)
        for x, expert, _ in self._inputs(self.pair.ranking_samples):
            weights = self.pair.token_weights(x)
            transformed = rule.apply(x) * weights
            from_weights = float(transformed.square().sum() * weight_noise[expert])
            for index, ratio in enumerate(clip_ratios):
                rounded = rounded_tokens(replace(rule, clip_ratio=ratio), x) * weights
                from_tokens = rough_linear(rounded - transformed, rows[expert]).square().sum()
                errors[index] += float(from_tokens) + from_weights
        return ranks.total(errors, self.pair.device)

    def _inputs(self, samples: Iterable[Sample]) -> Iterator[CapturedInput]:
        for sample in samples:
            yield from self.pair.float_inputs(self.group, sample)

    def _moments(self, samples: Iterable[Sample]) -> InputMoments:
        moments = self.pair.new_moments(self.width)
        for captured in self._inputs(samples):
            moments.add(captured.tokens)
        return moments.finish()

    def _gains(self) -> list[float]:
        """How far noise on each layer's output moves the block's output, relative to the rest."""
        if len(self.group.slots) == 1:
            return [1.0]
        samples = self.pair.ranking_samples
        effects = [
            sum(self._effect_of_noise(slot, sample) for sample in samples)
            for slot in self.group.slots
        ]
        gains = torch.tensor(ranks.total(effects, self.pair.device), device="cpu").nan_to_num(0, 0)
        return (gains / (gains.max() + 1e-30) + 1e-6).sqrt().tolist()

    def _effect_of_noise(self, slot: Slot, sample: Sample) -> float:
        """The block's squared error for each unit of variance that is added to a layer's output."""
        pair = self.pair
        noise_sizes: list[float] = []

        def add_noise(module: object, args: object, y: Tensor) -> Tensor:
            typical = float(without_padding(y, sample).abs().median())
            noise_sizes.append(self.options.probe_noise * typical + 1e-10)
            noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            return y + noise_sizes[-1] * noise.to(y)

        with pair.inside(pair.float_block, slot).module.register_forward_hook(add_noise):
            output = pair.run(pair.float_block, sample, sample.float_hidden)
        if not noise_sizes:
            return 0.0
        return float(pair.error(output, sample)) / max(noise_sizes) ** 2

    def _candidates(self, rule: InputRule, scheme: Scheme, recipe: Recipe) -> Iterator[InputRule]:
        options, moments = self.options, self.moments
        if recipe.shift:
            mean = moments.sum / moments.count
            rule = replace(rule, shift=mean)
            # What the shift leaves of the Gram matrix, in one allocation.
            gram = torch.outer(moments.sum, mean).mul_(-options.shift_energy_share)
            gram.add_(moments.gram)
        else:
            gram = moments.gram.clone()
        rows = self.rows.flatten(0, 1)
        if recipe.scales:
            input_squares, weight_squares = gram.diagonal().clamp(min=0), rows.square().sum(0)
            for alpha in self._alphas(rule, scheme):
                rule = self._smoothed(rule, input_squares, weight_squares, recipe, alpha)
                yield rule
        else:
            yield rule
        if rule.transform.mixes:
            transform = kronecker_factors(
                rule.transform,
                gram,
                linear(rows.mT, rows.mT),
                shrinkage=options.kronecker_shrinkage,
                rounds=options.kronecker_rounds,
            )
            yield replace(rule, transform=transform)

    def _alphas(self, rule: InputRule, scheme: Scheme) -> tuple[float, ...]:
        if rule.bits > scheme.weight_grid.bits:
            return (self.options.alpha_with_wider_tokens,)
        if rule.transform.mixes:
            return (self.options.alpha_with_rotation,)
        return self.options.smoothing_alphas

    def _smoothed(
        self, rule: InputRule, inputs: Tensor, weights: Tensor, recipe: Recipe, alpha: float
    ) -> InputRule:
        """`rule` with channel scales for these mean squares (width,)."""
        floor = self.options.smoothing_floor
        scale = channel_scales(inputs, weights, recipe.shared_scale_ids, alpha=alpha, floor=floor)
        if recipe.scales_are_powers_of_two:
            scale = scale.log2().round().exp2()
        return replace(rule, transform=replace(rule.transform, pre_scale=scale))

    def _static_candidates(self, rule: InputRule, recipe: Recipe) -> Iterator[InputRule]:
        """One scale serves every token, so the channels' ranges matter, not their mean sizes."""
        low, high = self._extremes(InputRule(Transform.identity(self.width), rule.grid))
        if recipe.shift:
            rule = replace(rule, shift=(low + high) / 2)
        if not recipe.scales:
            yield self._with_static_scale(rule)
            return
        peaks = torch.maximum(rule.centre(high), -rule.centre(low))
        input_squares, weight_squares = peaks.square(), self.rows.square().sum((0, 1))
        for alpha in self.options.smoothing_alphas:
            smoothed = self._smoothed(rule, input_squares, weight_squares, recipe, alpha)
            yield self._with_static_scale(smoothed)

    def _with_static_scale(self, rule: InputRule) -> InputRule:
        """`rule` with the one scale and offset whose 8-bit codes cover zero and every token."""
        lows, highs = self._extremes(rule)
        low, high = lows.min().clamp(max=0), highs.max().clamp(min=0)
        step = (self.options.static_margin * (high - low) / 255).where(high > low, 1.0)
        # Servers hold this scale in a 16-bit float, which must not change it.
        step = step.clamp(min=2**-14).bfloat16().float().view(1)
        offset = (-(high + low) / 2 / step).round().clamp(-128, 127)
        return replace(rule, static_scale=step, static_offset=offset)

    def _extremes(self, rule: InputRule) -> tuple[Tensor, Tensor]:
        """Each transformed channel's least and greatest value over all tokens."""
        peaks = self.rows.new_full((2, rule.padded_width), -torch.inf)
        for captured in self._inputs(self.pair.samples):
            low, high = rule.apply(captured.tokens).aminmax(dim=0)
            peaks = peaks.maximum(torch.stack((-low, high)))
        ranks.max_(peaks)
        return -peaks[0], peaks[1]
