"""A layer on the Triton kernels: its quantizer and its multiplier, each checked once."""

from typing import Any

import torch
from torch import Tensor

from ...formats import FLOAT_DTYPES, InputRule
from ..kernel import PLANAR, BoundLinear, Kernel, with_tokens_of
from ..operands import Norm, PackedWeight
from .checks import operand
from .kernel import takes_planar
from .launching import is_current, noting_launches
from .multiplier import Multiplier
from .quantizer import Quantizer
from .replay import Replay


class TritonLinear(BoundLinear):
    def __init__(self, kernel: Kernel, rule: InputRule, weight: PackedWeight | None) -> None:
        super().__init__(kernel, rule, weight)
        tensors = list(rule.tensors().values())
        self._quantizer: Any = None
        self._multiplier: Any = None
        self._replay: Replay | None = None
        if weight is not None:
            self._quantizer = Quantizer(rule, weight.qdata.device)
            self._multiplier = Multiplier(weight, weight.qdata.device)
            tensors += weight.tensors().values()
        # A contiguous copy would miss later changes, and hold the weight twice.
        self.is_reusable = all(tensor.is_contiguous() for tensor in tensors)

    def _quantizer_for(self, x: Tensor) -> Quantizer:
        """Without a weight, only the tokens tell the device."""
        return self._quantizer or Quantizer(self.rule, x.device)

    def _single(self) -> Multiplier:
        if not self.is_matrix:
            raise ValueError("This call needs one weight, not a stack of experts.")
        return self._multiplier

    def _quantize(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        planar = self.kernel.writes_planar(self.rule, self.weight, has_norm=norm is not None)
        codes, scale = self._quantizer_for(x)(x, norm, planar)
        return codes.view(PLANAR) if planar else codes, scale

    def add_quantize(
        self, x: Tensor, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor, Tensor]:
        terms = x.reshape(-1, self.rule.width), residual.reshape(-1, self.rule.width)
        planar = self.kernel.writes_planar(self.rule, self.weight, has_norm=True)
        codes, scale, total = self._quantizer_for(x).add(*terms, norm, planar)
        codes = codes.view(PLANAR) if planar else codes
        return with_tokens_of(x, codes), with_tokens_of(x, scale), with_tokens_of(x, total)

    def _own_codes(self, codes: Tensor) -> Tensor:
        if codes.dtype is PLANAR and self._multiplier.reads_planar:
            return codes
        return super()._own_codes(codes)

    def _matmul(
        self, codes: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return self._single()(codes, scale, bias, dtype)

    def accumulate(self, codes: Tensor) -> Tensor:
        if self._single().groups.size:
            raise ValueError("This weight has a sum for each group, and so no one integer sum.")
        return self._single()(codes, None, None, torch.int32)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Decoding repeats one kind of call, so the launches of the latest kind are kept."""
        device = self._single().device
        if self._quantizer.factors.obstacle() or not is_current(device):
            return self.planned_linear(x, bias)
        x = operand("x", x, device, x.shape, *FLOAT_DTYPES)
        kind: tuple[Any, ...] = x.shape, x.dtype, x.data_ptr() % 16
        if bias is not None:
            bias = operand("bias", bias, device, (self.weight.out_features,), *FLOAT_DTYPES)
            kind += bias.dtype, bias.data_ptr() % 16
        if (replay := self._replay) is not None and replay.kind == kind:
            return replay(x, bias)
        tokens = x.reshape(-1, self.rule.width)
        with noting_launches() as launches:
            y = self._multiply(tokens, bias)
        own = self._quantizer.rule.tensors() | self._multiplier.weight.tensors()
        result = with_tokens_of(x, y)
        self._replay = Replay(
            kind, launches, {*map(id, own.values())}, (tokens, bias), y, tuple(result.shape)
        )
        return result

    def planned_linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`linear`, with every launch planned anew."""
        return with_tokens_of(x, self._multiply(x.reshape(-1, self.rule.width), bias))

    def _multiply(self, tokens: Tensor, bias: Tensor | None) -> Tensor:
        quantizer, multiplier = self._quantizer, self._single()
        if not takes_planar(self.rule, self.weight):
            codes, scale = quantizer(tokens, None)
            return multiplier(codes, scale, bias, tokens.dtype)
        codes, scale = quantizer(tokens, None, planar=True)
        return multiplier.run(codes, scale, bias, tokens.dtype, planar=True)

    def grouped_matmul(
        self, codes: Tensor, scale: Tensor, ends: Tensor, dtype: torch.dtype
    ) -> Tensor:
        if self.is_matrix:
            raise ValueError("A grouped matmul needs a stack of experts, not one weight.")
        return self._multiplier.grouped(*self._as_matrix(codes, scale), ends, dtype)
