"""Where PyTorch's C++ keeps a tensor's address, shape and strides.

Nothing here interprets those words. A caller only sees whether they have changed, in a tenth of the
time that asking the tensor takes.
"""

import ctypes
from operator import attrgetter

from torch import Tensor

# A TensorImpl has at least this many words, and its storage, sizes, strides and offset among them.
_TENSOR_WORDS = 20
# A StorageImpl has its address, its deleter, its device and its size in this many.
_STORAGE_WORDS = 7
# At most: a table of methods, and counts of references, which change all the time.
_HEADER_WORDS = 4

struct_address = attrgetter("_cdata")  # of a tensor's TensorImpl


def placement_spans(tensor: Tensor) -> tuple[int, ...] | None:
    """Address and word count of two runs of memory; None if this torch lays them out otherwise.

    They stay readable while `tensor` and its present storage live.
    """
    storage = tensor.untyped_storage()
    of_tensor = _span_from(storage._cdata, tensor._cdata, _TENSOR_WORDS)
    of_storage = _span_from(storage.data_ptr(), storage._cdata, _STORAGE_WORDS)
    return of_tensor and of_storage and of_tensor + of_storage


def _span_from(word: int, struct: int, length: int) -> tuple[int, int] | None:
    """The rest of a struct, from the place after its header that holds `word`."""
    words = (ctypes.c_uint64 * _HEADER_WORDS).from_address(struct)[:]
    if not word or word not in words:
        return None
    start = words.index(word)
    return struct + 8 * start, length - start
