"""The native CPU back end: C++ kernels that work straight from the packed words."""

from .binding import rejects
from .layer import Layer as prepare  # noqa: N813
from .library import route, unavailable_reason
from .operators import accumulate, linear, matmul, quantize

__all__ = [
    "accumulate",
    "linear",
    "matmul",
    "prepare",
    "quantize",
    "rejects",
    "route",
    "unavailable_reason",
]
