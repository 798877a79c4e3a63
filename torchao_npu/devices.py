"""Checking a device that the user named."""

import torch


def usable_device(name: torch.device | str) -> torch.device:
    try:
        # The way back fails for the meta device, which holds no values.
        return torch.zeros(1, device="cpu").to(name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"This machine has no usable {str(name)!r} device.") from None
