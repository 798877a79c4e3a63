"""What is checked before a pointer reaches a kernel."""

from typing import Any

import torch
from torch import Tensor


def operand(
    name: str, tensor: Any, device: torch.device, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor:
    """`tensor`, or a contiguous copy of it."""
    found = (tensor.dtype, tuple(tensor.shape), tensor.device) if tensor is not None else None
    if found is None or found[0] not in dtypes or found[1:] != (shape, device):
        raise ValueError(f"{name} must be {dtypes} {shape} on {device}, not {found}")
    if not tensor.is_contiguous():
        return tensor.detach().contiguous()
    needed = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    if tensor.numel() and tensor.untyped_storage().nbytes() < needed:
        raise ValueError(f"the storage of {name} was freed or shrunk")
    return tensor


def optional(
    name: str, tensor: Any, device: torch.device, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor | None:
    return None if tensor is None else operand(name, tensor, device, shape, *dtypes)


def placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes()
