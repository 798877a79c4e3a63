"""Where a tensor lies, for back ends that hand its address to a kernel."""

from typing import Any

from torch import Tensor


def fits_its_storage(tensor: Tensor) -> bool:
    """Offloading code shrinks a storage and leaves its tensors' shapes as they were."""
    if tensor.is_contiguous():
        last = tensor.numel() - 1
    else:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    end = (tensor.storage_offset() + last + 1) * tensor.itemsize
    return end <= tensor.untyped_storage().nbytes()


def placement(tensor: Tensor) -> tuple[Any, ...]:
    """What must stay the same for a checked address to stay good."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.untyped_storage().nbytes()
