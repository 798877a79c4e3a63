"""Moments of a layer's inputs. Their size does not depend on the number of tokens."""

import math

import torch
from torch import Tensor

from .._utils import ranks
from .products import linear, rough_rows

_PANEL = 256


def token_weights(x: Tensor, max_energy: float) -> Tensor:
    """Factors (tokens, 1), at most one, that shrink the largest rows of `x` (tokens, width).

    Afterwards no token's squared norm is more than `max_energy` times the median token's.
    """
    size = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    typical = size.where(size > 0, torch.nan).nanmedian().nan_to_num(1.0)
    return (max_energy**0.5 * typical / size).clamp(max=1)


class InputMoments:
    """Running sums over tokens `x`, and optionally over the float model's tokens `x_float`.

    Each token is first multiplied by its factor from `token_weights`.

    Args:
        width, float_width: of `x` and of `x_float`; the second is 0 if there is no `x_float`.
        max_energy: as for `token_weights`.
        massive_weight: a token whose factor is below this counts as a massive activation.

    Attributes:
        count: the sum of the squared factors, which is the effective number of tokens.
        sum, float_sum: (width,) and (float_width,).
        gram: `x.T @ x` (width, width), which GPTQ calls the Hessian.
        cross: `x.T @ x_float` (width, float_width).
        massive_count, massive_sum, massive_float_sum: unweighted, over the massive tokens alone.
            They are kept only if there is an `x_float`.
    """

    def __init__(
        self,
        width: int,
        device: torch.device,
        float_width: int = 0,
        *,
        max_energy: float,
        massive_weight: float,
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=device)

        self._max_energy, self._massive_weight = max_energy, massive_weight
        self.count = zeros()
        self.sum = zeros(width)
        self.gram = zeros(width, width)
        self.float_sum = zeros(float_width)
        self.cross = zeros(width, float_width)
        self.massive_count = zeros()
        self.massive_sum = zeros(width)
        self.massive_float_sum = zeros(float_width)

    def add(self, x: Tensor, x_float: Tensor | None = None) -> None:
        """Add the tokens `x` (tokens, width), and their counterparts (tokens, float_width)."""
        weights = token_weights(x, self._max_energy)
        if x_float is not None:
            is_massive = (weights[:, 0] < self._massive_weight).float()
            self.massive_count += is_massive.sum()
            self.massive_sum.addmv_(x.mT, is_massive)
            self.massive_float_sum.addmv_(x_float.mT, is_massive)
        x = x * weights
        self.count += weights.square().sum()
        self.sum.addmv_(x.mT, weights[:, 0])
        if x_float is None:
            channels = x.mT.contiguous()  # `is_singular` needs all of float32
        else:
            x_float = x_float * weights
            self.float_sum.addmv_(x_float.mT, weights[:, 0])
            channels = rough_rows(x.mT, x_float.shape[1])
            float_channels = x_float.to(channels.dtype).mT.contiguous()
        for start in range(0, len(channels), _PANEL):  # in panels, to keep the temporaries small
            stop = start + _PANEL
            panel = channels[start:stop]
            self.gram[start:stop, :stop] += linear(panel, channels[:stop])  # the lower triangle
            if x_float is not None:
                self.cross[start:stop] += linear(panel, float_channels)

    def finish(self) -> "InputMoments":
        """Sum over the ranks and fill in the upper triangle. Call it once, on every rank."""
        ranks.sum_(*self._tensors())
        for start in range(0, len(self.gram), _PANEL):
            panel = slice(start, start + _PANEL)
            self.gram[:start, panel] = self.gram[panel, :start].mT
            square = self.gram[panel, panel]
            square.copy_(square.tril() + square.tril(-1).mT)
        if not all(torch.stack(tensor.aminmax()).isfinite().all() for tensor in self._tensors()):
            raise ValueError("the model's activations are NaN or infinite on these batches")
        return self

    def is_singular(self) -> bool:
        """Whether enough tokens still span at most half of the directions, in some channels."""
        stride = math.ceil(len(self.gram) / _PANEL)
        gram = self.gram[::stride, ::stride].cpu().double()
        sizes = gram.diagonal().sqrt().clamp(min=1e-30)
        rank = torch.linalg.matrix_rank(gram / sizes.outer(sizes), atol=1e-4, hermitian=True)
        has_enough_tokens = len(gram) <= float(self.count)
        return bool(has_enough_tokens and 2 * rank <= len(gram))

    def pop_residual_correlation(self, float_weight: Tensor, weight: Tensor) -> Tensor:
        """`x.T @ (x_float @ float_weight.T - x @ weight.T)`, as (width, out). Frees `cross`."""
        correlation = linear(self.cross, float_weight)
        self.cross = self.cross.new_empty(0)
        return correlation.sub_(linear(self.gram, weight))

    def absorb(self, other: "InputMoments") -> None:
        """Add the other's sums, and free its `gram`."""
        for ours, theirs in zip(self._tensors(), other._tensors(), strict=True):
            ours += theirs
        other.gram = other.gram.new_empty(0)

    def _tensors(self) -> list[Tensor]:
        return [each for each in vars(self).values() if isinstance(each, Tensor) and each.numel()]
