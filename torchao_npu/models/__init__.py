"""Functions that look at, or change, a whole model."""

from .adapters import merge_adapter_
from .fusion import fuse_norms_, unfuse_norms_
from .parallel import for_tensor_parallel
from .rotation import rotate_
from .summary import summary

__all__ = [
    "for_tensor_parallel",
    "fuse_norms_",
    "merge_adapter_",
    "rotate_",
    "summary",
    "unfuse_norms_",
]
