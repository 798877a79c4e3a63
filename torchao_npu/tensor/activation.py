"""Tokens that are already quantized, so that several layers can share the work."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..kernels import FLOAT_DTYPES, Norm, add_quantize_tokens, quantize_tokens
from .base import QuantizedTensor, as_view, aten, register_state_operators
from .weight import AffineQuantizedTensor


class QuantizedActivation(QuantizedTensor):
    """int8 codes `qdata` (..., padded width) and float32 `scale` (...), one per token.

    It reports the float input's shape and dtype. `F.linear` accepts it with any weight whose
    transform and activation rule have the same fingerprint.
    """

    width: int
    fingerprint: str
    float_dtype: torch.dtype

    tensor_data_names: ClassVar = ["qdata", "scale"]
    tensor_attribute_names: ClassVar = ["width", "fingerprint", "dtype"]

    _unsupported_advice = (
        "only a quantized linear layer can read it, so if a fused norm made it, "
        "call torchao_npu.unfuse_norms_(model) first"
    )

    def __new__(
        cls, qdata: Tensor, scale: Tensor, width: int, fingerprint: str, dtype: torch.dtype
    ) -> "QuantizedActivation":
        shape = (*scale.shape, width)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=qdata.device)

    def __init__(
        self, qdata: Tensor, scale: Tensor, width: int, fingerprint: str, dtype: torch.dtype
    ) -> None:
        # Reading `dtype` of a subclass takes microseconds, hence `float_dtype`.
        self.__dict__.update(
            qdata=qdata, scale=scale, width=width, fingerprint=fingerprint, float_dtype=dtype
        )

    @classmethod
    def from_hp(cls, x: Tensor, weight: AffineQuantizedTensor) -> "QuantizedActivation":
        """Transform and quantize `x` (..., K) as `F.linear(x, weight)` would."""
        if not isinstance(weight, AffineQuantizedTensor):
            raise TypeError(f"weight must be an AffineQuantizedTensor, not {type(weight)}.")
        if x.requires_grad and torch.is_grad_enabled():
            return _QuantizeStraightThrough.apply(x, weight)
        return quantize_input(x, weight)

    def _map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        qdata, scale = function(self.qdata), function(self.scale)
        return QuantizedActivation(qdata, scale, self.width, self.fingerprint, dtype)

    def __repr__(self) -> str:
        return (
            f"QuantizedActivation(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"fingerprint='{self.fingerprint}', device='{self.device}')"
        )


def check_input(x: Tensor, weight: AffineQuantizedTensor) -> None:
    width, shape = weight._spec.in_features, x.shape
    if not shape or shape[-1] != width:
        raise ValueError(
            f"This quantized layer takes inputs of shape (..., {width}), not {tuple(x.shape)}."
        )
    if x.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"A quantized layer takes float32, bfloat16 or float16 input, not {x.dtype}."
        )
    if not (x.is_cpu and weight.qdata.is_cpu) and x.device != weight.qdata.device:
        raise ValueError(
            f"The input is on {x.device}, but the quantized weight is on {weight.qdata.device}."
        )
    if forward_ad._current_level >= 0:
        refuse_tangents(x)


def refuse_tangents(*tensors: Tensor | None) -> None:
    """The kernels would drop the tangent of a dual tensor."""
    if forward_ad._current_level >= 0 and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        raise AffineQuantizedTensor._unsupported("forward-mode AD, only backward()")


def quantize_input(
    x: Tensor, weight: AffineQuantizedTensor, norm: Norm | None = None
) -> QuantizedActivation:
    """`QuantizedActivation.from_hp` with no gradient, after an optional RMSNorm."""
    check_input(x, weight)
    if norm is not None:
        refuse_tangents(norm.weight, norm.bias)
    spec = weight.spec
    if kernel := weight._kernel(x):
        return QuantizedActivation(
            *kernel.quantize(x, norm), spec.in_features, spec.fingerprint, x.dtype
        )
    tokens = x.detach().reshape(-1, spec.in_features)
    return _shaped_like(x, *quantize_tokens(tokens, weight.token_rule(), norm), spec.fingerprint)


def add_and_quantize_input(
    x: Tensor, residual: Tensor, weight: AffineQuantizedTensor, norm: Norm
) -> tuple[QuantizedActivation, Tensor]:
    """`quantize_input(x + residual, weight, norm)`, and that sum."""
    check_input(x, weight)
    refuse_tangents(residual, norm.weight, norm.bias)
    both = (each.reshape(-1, weight.spec.in_features) for each in (x, residual))
    codes, scale, total = add_quantize_tokens(*both, weight.token_rule(), norm)  # type: ignore[call-arg,arg-type]
    return _shaped_like(x, codes, scale, weight.spec.fingerprint), total.view(x.shape)


def _shaped_like(x: Tensor, codes: Tensor, scale: Tensor, fingerprint: str) -> QuantizedActivation:
    codes, scale = codes.view(*x.shape[:-1], codes.shape[-1]), scale.view(x.shape[:-1])
    return QuantizedActivation(codes, scale, int(x.shape[-1]), fingerprint, x.dtype)


class _QuantizeStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: AffineQuantizedTensor) -> Tensor:
        return quantize_input(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


register_state_operators(QuantizedActivation)


@QuantizedActivation.implements(
    [aten.view.default, aten.reshape.default, aten._unsafe_view.default]
)
def _view(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    tokens, shape = args
    *lead, width = torch.empty(tokens.shape, device="meta").view(shape).shape
    if width != tokens.width:
        raise QuantizedActivation._unsupported("a shape that cuts its tokens")

    def build() -> Tensor:
        qdata = tokens.qdata.reshape(*lead, tokens.qdata.shape[-1])
        scale = tokens.scale.reshape(lead)
        return QuantizedActivation(qdata, scale, width, tokens.fingerprint, tokens.dtype)

    return as_view(func, args, kwargs, build)
