"""Computing a sample's attention once, although the block runs again for each group of layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class AttentionCache(TorchFunctionMode):
    """A context for one run of one block on one sample, without gradients. It can be reused.

    An attention call that gets the same queries, keys, values and mask as in the last run gives
    the same output, which was kept in the host's memory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, tuple[list[int], Tensor]] = {}  # by the call's place in a run
        self._calls = 0

    def __enter__(self) -> "AttentionCache":
        self._calls = 0
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        self._calls += 1
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        checksums = [_checksum(tensor) for tensor in tensors]
        known, output = self._kept.get(self._calls, (None, None))
        if output is None or known != checksums:
            output = func(*args, **kwargs).cpu()
            self._kept[self._calls] = checksums, output
        return output.to(tensors[0].device, copy=True)  # the block may change it in place


def _checksum(tensor: Tensor) -> int:
    """The sum of a tensor's bit patterns. Keeping the tensors would take several times the room."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return int(tensor.view(integers).sum(dtype=integers if tensor.itemsize > 2 else None))
