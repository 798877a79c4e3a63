"""Rounding a weight with error feedback, as GPTQ does: later columns make up for earlier ones."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layouts import GROUP_SIZE, Layout, Plain
from ..tensor.rounding import round_weight, search_scale, split_group_scales
from .factorizations import damped_cholesky

# Feedback widens the values that are rounded, so the best scale is not plain rounding's.
# Each row is solved with all of these multiples of it, and keeps the best result.
_STRETCHES = (0.94, 1.0, 1.06, 1.13)
_PANEL = 64


class Solution(NamedTuple):
    plain: Plain
    unrounded: Tensor  # (N, K): the codes before rounding


def solve(weight: Tensor, gram: Tensor, layout: Layout, method: str, damping: float) -> Solution:
    """Codes for `weight` (N, K) that keep its outputs on inputs with the second moment `gram`."""
    # The factor's last column is rounded first. Large inputs go first, while most can still help.
    order = gram.diagonal().argsort(stable=True)
    factor = damped_cholesky(gram[order][:, order], damping)
    base, group_scale = _scales(weight, layout, method)
    steps = None if group_scale is None else group_scale.float().mT[order // GROUP_SIZE]
    rows = (weight / base.where(base > 0, torch.inf)).mT[order].contiguous()
    best, stretches, least = rows, torch.ones_like(rows[0]), torch.full_like(rows[0], torch.inf)
    for stretch in _STRETCHES if method == "mse" and layout.bits == 4 else (1.0,):
        unrounded, loss = _sweep(rows / stretch, steps, factor, layout.bits)
        better = loss * stretch**2 < least
        best, stretches = unrounded.where(better, best), stretches.masked_fill(better, stretch)
        least = least.minimum(loss * stretch**2)
    best = best[order.argsort()].mT.contiguous()
    return Solution(
        Plain(to_codes(best, layout.bits), base * stretches[:, None], group_scale), best
    )


def to_codes(unrounded: Tensor, bits: int) -> Tensor:
    return unrounded.round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).to(torch.int8)


def _scales(weight: Tensor, layout: Layout, method: str) -> tuple[Tensor, Tensor | None]:
    if not layout.grouped:
        return round_weight(weight, layout, method).scale, None
    groups = F.pad(weight, (0, -weight.shape[1] % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    peak = groups.abs().amax(-1, keepdim=True)
    step = search_scale(groups, 4) if method == "mse" else peak * (2 / 15)
    return split_group_scales(torch.full_like(step, 8), step)  # any code may come up


def _sweep(unit: Tensor, steps: Tensor | None, factor: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Round the rows of `unit` (K, N), last first. Returns them before rounding, and the losses.

    With `gram = factor @ factor.T`, the loss is `|factor.T @ error|^2`, and each of its terms
    holds one new error beside errors that are already known.
    """
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    pivots = factor.diagonal()
    feedback = (factor / pivots).mT.contiguous()
    aims, errors = unit.clone(), torch.empty_like(unit)
    inverse = None if steps is None else 1 / steps.where(steps > 0, torch.inf)
    for stop in range(len(unit), 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        aims[start:stop].addmm_(feedback[start:stop, stop:], errors[stop:])
        for k in range(stop - 1, start - 1, -1):
            aim = aims[k].addmv_(errors[k + 1 : stop].mT, feedback[k, k + 1 : stop])
            if steps is None or inverse is None:
                level = aim.round().clamp_(low, high)
            else:
                level = (aim * inverse[k]).round_().clamp_(low, high).mul_(steps[k]).round_()
            torch.sub(unit[k], level, out=errors[k])
    loss = pivots.square() @ (aims - unit + errors).square_()
    return aims if inverse is None else aims * inverse, loss
