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
        self._kept: dict[int, tuple[list[Tensor], Tensor]] = {}  # by the call's place in a run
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
        known, output = self._kept.get(self._calls, ([], None))
        is_same = len(known) == len(checksums) and all(map(torch.equal, known, checksums))
        if output is None or not is_same:
            output = func(*args, **kwargs).cpu()
            self._kept[self._calls] = checksums, output
        return output.to(tensors[0].device, copy=True)  # the block may change it in place


def _checksum(tensor: Tensor) -> Tensor:
    """A weighted sum of each row. Keeping the tensors would take several times the room."""
    width = tensor.shape[-1]
    weights = torch.linspace(1, 2, width, dtype=torch.float32, device=tensor.device).sqrt()
    return (tensor * (weights / (2 * width))).sum(-1).cpu()  # a mask's lowest float stays finite
