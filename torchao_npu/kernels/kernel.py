"""What every back end offers: a `Kernel` says which layers it takes, and binds each once."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..formats import INT4, INT8, MAX_WIDTH, InputRule, default_grid
from ..layouts.nibbles import unpack_nibbles
from .operands import Norm, PackedWeight

# Codes of this dtype are int8 ones in another order: a token's even columns, and then its odd ones.
PLANAR = torch.uint8


class Kernel(ABC):
    """One back end. Where a method's `weight` is None, only tokens are to be quantized."""

    name: ClassVar[str]
    # Whether its 4-bit token codes are int32 words of eight, low nibble first.
    packs_codes: ClassVar[bool] = False
    # Whether it can hand out the integer sums, through `BoundLinear.accumulate`.
    gives_sums: ClassVar[bool] = True
    # Whether `grouped_matmul` leaves its token ranges on the device, as a CUDA graph needs.
    groups_on_device: ClassVar[bool] = False

    def unavailable_reason(self) -> str | None:
        """Why it cannot run on this machine, with the fix."""
        return None

    def rejects_device(self, device: torch.device) -> str | None:
        """Why it cannot run on this one of the machine's devices, with the fix."""
        return None

    def is_simulated(self) -> bool:
        """Whether it works on CPU tensors in place of its device's, so it may be forced there."""
        return False

    def writes_planar(self, rule: InputRule, weight: PackedWeight | None, has_norm: bool) -> bool:
        """Whether `quantize` gives `PLANAR` codes for this layer."""
        return False

    @abstractmethod
    def rejects(self, rule: InputRule, weight: PackedWeight | None) -> str | None:
        """Why it cannot run this layer, if it cannot."""

    @abstractmethod
    def describe(self, rule: InputRule, weight: PackedWeight, dtype: torch.dtype) -> str:
        """A short name for what will run this layer on `dtype` input, for `summary`."""

    @abstractmethod
    def bind(self, rule: InputRule, weight: PackedWeight | None) -> "BoundLinear":
        """Check the tensors of a layer that it does not reject, and prepare the calls."""


def integer_obstacle(
    label: str, rule: InputRule, weight: PackedWeight | None, layouts: tuple[str, ...] | None
) -> str | None:
    """`Kernel.rejects` for kernels that sum a row's products in int32. None reads any layout."""
    if weight is not None and not weight.scheme.has_exact_sums:
        name, layout = weight.scheme.name, weight.scheme.layout
        return f"the {label} back end has no kernel for {name} in the layout {layout.name!r}."
    if rule.grid not in (INT4, INT8):
        return f"the {label} kernels round tokens to int4 or int8, not to {rule.grid.name!r}."
    if weight is None:
        return None
    grid, layout, _ = weight.scheme
    if layouts is not None and layout.name not in layouts:
        return f"the {label} kernels read the layouts {layouts}, not {layout.name!r}."
    if grid != default_grid(layout):
        return f"the {label} kernels do not read the grid {grid.name!r} in {layout.name!r}."
    if not 0 < weight.width <= MAX_WIDTH:
        return f"int32 sums allow widths from 1 to {MAX_WIDTH}, not {weight.width}."
    return None


class BoundLinear(ABC):
    """A layer on one kernel. `reference.py` defines what each method computes.

    The public methods take tokens of any rank. A subclass gives the two steps for a matrix of
    tokens, and overrides any other method for which it has a shorter route.
    """

    # False if it had to copy a strided tensor, and so would miss a later change to the original.
    is_reusable = True

    def __init__(self, kernel: Kernel, rule: InputRule, weight: PackedWeight | None) -> None:
        tokens = rule.padded_width, rule.grid
        if weight is not None and tokens != (weight.width, weight.scheme.token_grid):
            raise ValueError(
                f"tokens of {rule.padded_width} {rule.grid.name} codes do not fit a "
                f"{weight.scheme.name} weight of width {weight.width}"
            )
        self.kernel, self.rule = kernel, rule
        self.weight: Any = weight  # None serves `quantize` and `add_quantize` alone
        self.is_matrix = weight is not None and weight.qdata.dim() == 2
        self._experts: dict[int, BoundLinear] = {}

    @abstractmethod
    def _quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """`quantize` for tokens (M, width)."""

    @abstractmethod
    def _matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """`matmul` for codes (M, padded width)."""

    def accumulate(self, codes: Tensor) -> Tensor:
        """The exact int32 sums (M, N) of codes times integer weights, plus `quant_bias`."""
        raise NotImplementedError(f"The {self.kernel.name} kernel does not hand out its sums.")

    def quantize(self, x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        """Tokens (..., width) to codes (..., padded width) and float32 scales (...)."""
        codes, scale = self._quantize(x.reshape(-1, self.rule.width), norm)
        return with_tokens_of(x, codes), with_tokens_of(x, scale)

    def add_quantize(
        self, x: Tensor, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`quantize(x + residual, norm)`, and that sum. The two share shape and dtype."""
        total = (x + residual).contiguous()
        return *self.quantize(total, norm), total

    def matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        """The layer's output (..., N), computed in float32 and rounded once to `dtype`."""
        y = self._matmul(*self._as_matrix(codes, scale), bias, dtype)
        return with_tokens_of(codes, y)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Both steps: (..., N) in the dtype of `x`."""
        codes, scale = self._quantize(x.reshape(-1, self.rule.width), None)
        return with_tokens_of(x, self._matmul(codes, scale, bias, x.dtype))

    def grouped_matmul(
        self, codes: Tensor, scale: Tensor, ends: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """For a stack of experts: tokens `ends[e - 1]:ends[e]` times expert `e`, for each."""
        count = len(codes)
        y = codes.new_zeros((count, self.weight.out_features), dtype=dtype)
        for index, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            if not 0 <= start <= stop <= count:
                raise ValueError(f"The experts' token ranges must rise from 0 to at most {count}.")
            if start < stop:
                tokens = codes[start:stop], scale[start:stop]
                y[start:stop] = self._expert(index).matmul(*tokens, None, dtype)
        return y

    def _expert(self, index: int) -> "BoundLinear":
        """Each is bound when it first gets tokens."""
        if (expert := self._experts.get(index)) is None:
            expert = self.kernel.bind(self.rule, self.weight.expert(index))
            if expert.is_reusable:
                self._experts[index] = expert
        return expert

    def _as_matrix(self, codes: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        count = codes.shape[:-1].numel()
        scale = scale.reshape(count, *scale.shape[codes.dim() - 1 :])
        return self._own_codes(codes.reshape(count, codes.shape[-1])), scale

    def _own_codes(self, codes: Tensor) -> Tensor:
        """Tokens may have been quantized on another device, or for another layout."""
        if codes.dtype is PLANAR and self.rule.grid.code_dtype is not PLANAR:
            return codes.view(torch.int8).unflatten(-1, (2, -1)).mT.flatten(-2)
        if codes.dtype is torch.int32 and not self.kernel.packs_codes:
            return unpack_nibbles(codes)[..., : self.rule.padded_width]
        return codes


def with_tokens_of(x: Tensor, result: Tensor) -> Tensor:
    """`result` (M, ...), with its first axis unfolded into the leading axes of `x`."""
    return result.view((*x.shape[:-1], *result.shape[1:]))
