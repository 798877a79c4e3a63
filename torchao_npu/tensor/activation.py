"""Tokens that are already quantized, so that several layers can share the work."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._compat.torch import in_forward_ad, make_wrapper
from ..formats import FLOAT_DTYPES
from ..kernels import Norm
from .base import QuantizedTensor, as_view, aten, register_state_operators
from .weight import AffineQuantizedTensor, kernel_for


class QuantizedActivation(QuantizedTensor):
    """Tokens as a quantized layer's codes, so that several layers can share the quantizing.

    It reports the float input's shape and dtype. `F.linear` accepts it with any weight whose
    input rule has the same fingerprint. `from_hp` makes one.

    Attributes:
        qdata: int8 codes (..., padded width). A fused norm on a GPU may give uint8 instead,
            which marks the same codes with a token's even columns before its odd ones.
        scale: float32 (...), one for each token; (..., groups) if its groups have their own.

    Example:
        >>> tokens = QuantizedActivation.from_hp(x, attention.q_proj.weight)
        >>> q, k = attention.q_proj(tokens), attention.k_proj(tokens)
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
        shape = qdata.shape
        unpadded = shape if shape[-1] == width else (*shape[:-1], width)
        return make_wrapper(cls, unpadded, dtype, qdata.device)

    def __init__(
        self, qdata: Tensor, scale: Tensor, width: int, fingerprint: str, dtype: torch.dtype
    ) -> None:
        # Reading `dtype` of a subclass takes microseconds, hence `float_dtype`.
        self.qdata, self.scale, self.float_dtype = qdata, scale, dtype
        self.width, self.fingerprint = width, fingerprint

    @classmethod
    def from_hp(cls, x: Tensor, weight: AffineQuantizedTensor) -> "QuantizedActivation":
        """Transform and quantize tokens as `F.linear(x, weight)` would.

        Args:
            x: float32, bfloat16 or float16 (..., K). Its gradient passes straight through.
            weight: a quantized (N, K) weight, whose input rule is used.

        Returns:
            Tokens that report the shape and dtype of `x`.
        """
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
    if in_forward_ad():
        refuse_tangents(x)


def refuse_tangents(*tensors: Tensor | None) -> None:
    """The kernels would drop the tangent of a dual tensor."""
    if in_forward_ad() and any(
        tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    ):
        raise AffineQuantizedTensor._unsupported("forward-mode AD, only backward()")


def quantize_input(
    x: Tensor, weight: AffineQuantizedTensor, norm: Norm | None = None
) -> QuantizedActivation:
    """`QuantizedActivation.from_hp` with no gradient, after an optional RMSNorm."""
    check_input(x, weight)
    if norm is not None and in_forward_ad():
        refuse_tangents(norm.weight, norm.bias)
    spec = weight.spec
    codes, scale = kernel_for(weight, x).quantize(x, norm)
    return QuantizedActivation(codes, scale, spec.in_features, spec.fingerprint, x.dtype)


def add_and_quantize_input(
    x: Tensor, residual: Tensor, weight: AffineQuantizedTensor, norm: Norm
) -> tuple[QuantizedActivation, Tensor]:
    """`quantize_input(x + residual, weight, norm)`, and that sum."""
    check_input(x, weight)
    refuse_tangents(residual, norm.weight, norm.bias)
    spec = weight.spec
    codes, scale, total = kernel_for(weight, x).add_quantize(x, residual, norm)
    return QuantizedActivation(codes, scale, spec.in_features, spec.fingerprint, x.dtype), total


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
        groups = tokens.scale.shape[tokens.qdata.dim() - 1 :]  # empty for one scale a token
        scale = tokens.scale.reshape((*lead, *groups))
        return QuantizedActivation(qdata, scale, width, tokens.fingerprint, tokens.dtype)

    return as_view(func, args, kwargs, build)
