"""Noticing that a layer's tensors have moved or changed their shapes, in little time."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor, UntypedStorage

from .._compat.tensor_structs import placement_spans, struct_address
from .cpu import library


class Placement:
    """Where some plain tensors lie now. It holds their memory, but not the tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._structs = [*map(struct_address, tensors)]
        self._spans: bytes | None = None
        spans: list[Any] = [placement_spans(tensor) for tensor in tensors]
        if library.native is not None and all(spans):
            self._spans = array("Q", chain(*spans)).tobytes()
            self._known = library.native.digest_memory(self._spans)
        else:
            self._known = self._asked(tensors)

    def still_holds(self, tensors: Sequence[Tensor]) -> bool:
        if self._spans is None:
            return self._known == self._asked(tensors)
        # The spans lie in these structs, and are readable only if the tensors still have them.
        if self._structs != [*map(struct_address, tensors)]:
            return False
        return self._known == library.native.digest_memory(self._spans)

    def _asked(self, tensors: Sequence[Tensor]) -> list[Any]:
        """The slower way. Strides and count fix a shape."""
        return [
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.stride, tensors),
            *map(Tensor.numel, tensors),
            *map(UntypedStorage.nbytes, self._storages),
        ]
