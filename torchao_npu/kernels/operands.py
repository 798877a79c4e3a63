"""What back ends are given: plain tensors and numbers, with no tensor subclass in sight."""

from typing import NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Past this width, a sum of int8 products could overflow int32.
MAX_WIDTH = 2**17 - 1


class TokenRule(NamedTuple):
    """How a token of `width` floats becomes `rows * columns` codes and a scale.

    `z = left.T @ ((x - shift) * pre_scale).view(rows, columns) @ right`, zero-padded before
    the view. All tensors are float32, and None stands for a step that changes nothing.
    """

    width: int
    rows: int
    columns: int
    bits: int  # 4 or 8
    clip_ratio: float
    shift: Tensor | None = None  # (width,)
    pre_scale: Tensor | None = None  # (width,)
    left: Tensor | None = None  # (rows, rows)
    right: Tensor | None = None  # (columns, columns)
    static_scale: Tensor | None = None  # (1,), in place of a scale per token
    static_offset: Tensor | None = None  # (1,), added before rounding; comes with static_scale

    @property
    def mixes(self) -> bool:
        """Whether the transform does more than scale each input."""
        padded = self.rows * self.columns > self.width
        return padded or self.left is not None or self.right is not None


class Norm(NamedTuple):
    """An RMSNorm that runs before the token rule. Tensors are float32 (width,)."""

    weight: Tensor
    bias: Tensor | None
    eps: float


class PackedWeight(NamedTuple):
    """An (out_features, width) weight as its layout stores it. `width` counts transform padding."""

    layout: str
    out_features: int
    width: int
    qdata: Tensor
    scale: Tensor
    group_scale: Tensor | None = None
    quant_bias: Tensor | None = None  # int32 (out_features,), added to the integer sum
    bias_correction: Tensor | None = None  # float32 (out_features,), added after scaling

    def unreadable(self, kernels: str, layouts: tuple[str, ...]) -> str | None:
        """Why kernels that read `layouts` and sum in int32 cannot take it, if they cannot."""
        if self.layout not in layouts:
            return f"the {kernels} kernels read the layouts {layouts}, not {self.layout!r}."
        if not 0 < self.width <= MAX_WIDTH:
            return f"int32 sums allow widths from 1 to {MAX_WIDTH}, not {self.width}."
        return None
