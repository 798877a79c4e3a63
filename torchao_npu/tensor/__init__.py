"""The two tensor subclasses and their operators."""

# These register operators.
from . import assignment, experts, linear, registries, scaling, views  # noqa: F401
from .activation import QuantizedActivation
from .weight import AffineQuantizedTensor

__all__ = ["AffineQuantizedTensor", "QuantizedActivation"]
