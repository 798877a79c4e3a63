"""What is checked before a pointer reaches a kernel."""

from typing import Any

import torch
from torch import Tensor

from ..memory import fits_its_storage


def operand(
    name: str, tensor: Any, device: torch.device, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor:
    """`tensor`, or a contiguous copy of it."""
    found = (tensor.dtype, tuple(tensor.shape), tensor.device) if tensor is not None else None
    if found is None or found[0] not in dtypes or found[1:] != (shape, device):
        raise ValueError(f"{name} must be {dtypes} {shape} on {device}, not {found}")
    if tensor.numel() and not fits_its_storage(tensor):
        raise ValueError(f"the storage of {name} was freed or shrunk")
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_neg().contiguous()


def optional(
    name: str, tensor: Any, device: torch.device, shape: tuple[int, ...], *dtypes: torch.dtype
) -> Tensor | None:
    return None if tensor is None else operand(name, tensor, device, shape, *dtypes)
