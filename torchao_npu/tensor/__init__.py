"""The two tensor subclasses and their operators."""

from . import assignment, experts, linear, registries, views  # noqa: F401  (they register operators)
from .activation import QuantizedActivation
from .weight import AffineQuantizedTensor

__all__ = ["AffineQuantizedTensor", "QuantizedActivation"]
