"""The data-free transforms. They depend on a width and a seed, never on weight values."""

import math

import numpy as np
import torch
from torch import Tensor

from .orthogonal import flat_orthogonal
from .transform import Transform

ROTATIONS = ("kronecker", "heads", "block", None)

# Limits of Ascend's Kronecker operator.
_MAX_FACTOR, _COLUMN_MULTIPLE = 256, 8
_MAX_DEFAULT_BLOCK = 128


def make_rotation(
    kind: str | None,
    width: int,
    *,
    seed: int = 0,
    head_dim: int | None = None,
    block_size: int | None = None,
) -> Transform | None:
    """An orthogonal transform of `width` inputs, with its factors on the CPU."""
    if kind is None:
        return None
    if kind == "kronecker":
        rows, columns = kronecker_shape(width)
    elif kind == "heads" and head_dim is not None:
        rows, columns = math.ceil(width / head_dim), head_dim
    elif kind == "block":
        columns = block_size or math.gcd(width, _MAX_DEFAULT_BLOCK)
        rows = math.ceil(width / columns)
    else:
        raise ValueError(f"rotation must be one of {ROTATIONS}, and 'heads' needs head_dim.")
    left = None if kind == "block" else signed_orthogonal(rows, seed, side=0).float()
    right = None if kind == "heads" else signed_orthogonal(columns, seed, side=1).float()
    return Transform(width, rows, columns, left, right)


def server_shape(width: int) -> tuple[int, int] | None:
    """The (rows, columns) that vllm-ascend derives from a width, if its kernel can run them."""
    pairs = [(a, b) for a, b in _factor_pairs(width) if a <= b and (a + b) % 2 == 0]
    closest = min(pairs, key=sum, default=None)
    return closest if closest and _fits_ascend(*closest) else None


def kronecker_shape(width: int) -> tuple[int, int]:
    """(rows, columns) with a product of `width`, or a little more if it has no usable factors."""
    if shape := server_shape(width):
        return shape
    # A token costs width * (rows + columns) multiplications, so lopsided pairs are unusable.
    budget = max(4 * math.isqrt(width), 64)
    exact = [pair for pair in _factor_pairs(width) if sum(pair) <= budget]
    if exact:
        return min(exact, key=lambda pair: (not _fits_ascend(*pair), sum(pair)))
    side = math.isqrt(width)
    padded = [
        (math.ceil(width / columns), columns)
        for columns in range(_COLUMN_MULTIPLE, 2 * side + 1, _COLUMN_MULTIPLE)
        if 2 * columns >= side
    ]
    return min(padded, key=lambda pair: (not _fits_ascend(*pair), math.prod(pair), sum(pair)))


def _factor_pairs(width: int) -> list[tuple[int, int]]:
    pairs = [(a, width // a) for a in range(1, math.isqrt(width) + 1) if width % a == 0]
    return pairs + [(b, a) for a, b in pairs]


def _fits_ascend(rows: int, columns: int) -> bool:
    return max(rows, columns) <= _MAX_FACTOR and columns % _COLUMN_MULTIPLE == 0


def signed_orthogonal(size: int, seed: int, side: int) -> Tensor:
    """A float64 flat orthogonal matrix. Each `side` draws other signs from the seed."""
    # Without random signs, a constant input would pile up in a single output.
    signs = np.random.default_rng([seed, side, size]).choice([-1.0, 1.0], size=(size, 1))
    return torch.from_numpy(signs * flat_orthogonal(size))
