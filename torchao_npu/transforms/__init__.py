"""Invertible transforms of a linear layer's input axis."""

from .orthogonal import flat_orthogonal
from .rotations import ROTATIONS, kronecker_shape, make_rotation, server_shape, signed_orthogonal
from .transform import Transform, without_autocast

__all__ = [
    "ROTATIONS",
    "Transform",
    "flat_orthogonal",
    "kronecker_shape",
    "make_rotation",
    "server_shape",
    "signed_orthogonal",
    "without_autocast",
]
