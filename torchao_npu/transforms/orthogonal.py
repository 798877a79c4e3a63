"""Flat orthogonal matrices: they spread one large input evenly over all outputs."""

import math
from functools import lru_cache

import numpy as np

_SYLVESTER = np.array([[1.0, 1.0], [1.0, -1.0]])


@lru_cache(maxsize=32)
def flat_orthogonal(size: int) -> np.ndarray:
    """A read-only float64 (size, size) Hadamard matrix if we can build one, else Hartley's."""
    matrix = _hadamard(size)
    if matrix is None:
        # No entry of the Hartley transform exceeds a Hadamard entry by more than sqrt(2).
        angles = 2 * np.pi / size * (np.outer(np.arange(size), np.arange(size)) % size)
        matrix = np.cos(angles) + np.sin(angles)
    matrix = matrix / math.sqrt(size)
    matrix.flags.writeable = False
    return matrix


def _hadamard(size: int) -> np.ndarray | None:
    if size == 1:
        return np.ones((1, 1))
    if size % 2:
        return None
    if (half := _hadamard(size // 2)) is not None:
        return np.kron(_SYLVESTER, half)
    if size % 4:
        return None
    if (skew := _conference(size - 1)) is not None:  # Paley's first construction
        return skew + np.eye(size)
    if size % 8 == 4 and (symmetric := _conference(size // 2 - 1)) is not None:  # and his second
        return np.kron(symmetric, _SYLVESTER) + np.kron(np.eye(size // 2), [[1, -1], [-1, -1]])
    return None


def _conference(order: int) -> np.ndarray | None:
    """Paley's conference matrix of size `order + 1`, if `order` is an odd prime or its square."""
    root = math.isqrt(order)
    prime = root if root * root == order else order
    if prime < 3 or any(prime % divisor == 0 for divisor in range(2, math.isqrt(prime) + 1)):
        return None
    character = np.full(prime, -1.0)
    character[np.arange(prime) ** 2 % prime] = 1
    character[0] = 0
    high, low = np.divmod(np.arange(order), prime)
    difference = np.subtract.outer(low, low)
    if prime != order:
        # In GF(p^2), a + b sqrt(r) is a square exactly when its norm a^2 - r b^2 is one mod p.
        non_square = int(character.argmin())
        difference = difference**2 - non_square * np.subtract.outer(high, high) ** 2
    matrix = np.zeros((order + 1, order + 1))
    matrix[0, 1:] = 1
    matrix[1:, 0] = 1 if order % 4 == 1 else -1
    matrix[1:, 1:] = character[difference % prime]
    return matrix
