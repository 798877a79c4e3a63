"""`F.linear` on a quantized weight, and the matmuls that PyTorch lowers it to."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.torch import DisableTorchFunctionSubclass, in_forward_ad, in_functorch_transform
from ...formats import FLOAT_DTYPES
from ..activation import QuantizedActivation, check_input, refuse_tangents
from ..base import QuantizedTensor, aten
from ..weight import AffineQuantizedTensor, kernel_for


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The arguments are named as `F.linear`'s, since callers may pass them by keyword."""
    return _multiply(input, weight, bias, transposed=False)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    if not isinstance(weight, AffineQuantizedTensor):
        culprit = (
            QuantizedActivation if isinstance(x, QuantizedActivation) else AffineQuantizedTensor
        )
        raise culprit._unsupported("a matmul with a float weight")
    spec = weight._spec
    if spec.transposed != transposed or spec.experts is not None:
        raise weight._unsupported("a matmul along any axis but a 2-D weight's input axis")
    try:
        if not isinstance(x, QuantizedActivation):
            check_input(x, weight)
        elif x.fingerprint != weight.spec.fingerprint or x.qdata.device != weight.qdata.device:
            check_input(x, weight)
            raise ValueError(
                "This QuantizedActivation was made with another transform or activation rule "
                "than the weight's; quantize the float input for this weight."
            )
        if bias is not None:
            _check_bias(bias, weight)
        if torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)):
            return _StraightThrough.apply(x, weight, bias)
        return _forward(x, weight, bias)
    except RuntimeError as error:
        # These are rare, and looking for them beforehand would slow every call.
        if in_functorch_transform():
            raise weight._unsupported("torch.func's transforms, such as vmap") from error
        if x.layout is not torch.jagged and (x.is_nested or x.layout is not torch.strided):
            kind = "strided nested" if x.is_nested else x.layout
            raise weight._unsupported(f"{kind} input") from error
        raise


def _forward(x: Tensor, weight: AffineQuantizedTensor, bias: Tensor | None) -> Tensor:
    if isinstance(x, QuantizedActivation):
        return kernel_for(weight, x.qdata).matmul(x.qdata, x.scale, bias, x.float_dtype)
    if isinstance(x, AffineQuantizedTensor):
        raise x._unsupported("being the input of a linear layer")
    return kernel_for(weight, x).linear(x, bias)


def _check_bias(bias: Tensor, weight: AffineQuantizedTensor) -> None:
    shape, device = (weight._spec.out_features,), weight.qdata.device
    if bias.shape != shape or bias.dtype not in FLOAT_DTYPES or bias.device != device:
        raise ValueError(
            f"The bias must be a float32, bfloat16 or float16 tensor of shape {shape} on "
            f"{device}, not {bias.dtype} {tuple(bias.shape)} on {bias.device}."
        )
    if in_forward_ad():
        refuse_tangents(bias)


class _StraightThrough(torch.autograd.Function):
    """Gradients for the input and the bias, as if tokens were not rounded. The weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: AffineQuantizedTensor, bias: Tensor | None) -> Tensor:
        # Not the parameter itself, which `module.to` could not swap while the graph lives.
        ctx.save_for_backward(weight.detach())
        # Detached, because autograd forbids in-place updates of a view that a Function returns.
        return _forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (weight,) = ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            matrix = weight.dequantize(grad.dtype)
            grad_x = grad @ (matrix.mT if weight.spec.transposed else matrix)
        if ctx.needs_input_grad[2]:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        return grad_x, None, grad_bias


def _linear(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    if len(args) == 3:  # as `nn.Linear` passes them
        x, weight, bias = args
        return _multiply(x, weight, bias, transposed=False)
    return linear(*args, **kwargs)


def _matmul(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    if kwargs:
        raise AffineQuantizedTensor._unsupported(f"a matmul with {', '.join(kwargs)}=")
    x, weight = args
    if isinstance(x, AffineQuantizedTensor) and not isinstance(weight, AffineQuantizedTensor):
        columns = weight.dim() > 1  # `weight @ tokens`, with one token a column
        y = _multiply(weight.mT if columns else weight, x, None, transposed=False)
        return y.mT if columns else y
    return _multiply(x, weight, None, transposed=True)


def _aten_mm(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """The operator also multiplies along the output axis, which the functions refuse.

    That product is a layer's input gradient, and DTensor's backward pass asks for it by this
    operator alone. As in `_StraightThrough`, it takes the dequantized weight.
    """
    grad, weight = args
    if isinstance(weight, AffineQuantizedTensor) and not isinstance(grad, QuantizedTensor):
        spec = weight._spec
        if not spec.transposed and spec.experts is None:
            return grad @ weight.dequantize(grad.dtype)
    return _matmul(func, types, args, kwargs)


def _addmm(func: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    if any(key not in ("alpha", "beta") or value != 1 for key, value in kwargs.items()):
        raise AffineQuantizedTensor._unsupported(f"addmm with {', '.join(kwargs)}=")
    bias, x, weight = args
    return _multiply(x, weight, bias, transposed=True)


@AffineQuantizedTensor.implements_torch_function(F.multi_head_attention_forward)
def _attention(func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """WavLM passes its layers' weights. For strided tokens, PyTorch would expand those."""
    with DisableTorchFunctionSubclass():
        return func(*(tokens.contiguous() for tokens in args[:3]), *args[3:], **kwargs)


for _cls in (AffineQuantizedTensor, QuantizedActivation):
    _cls.implements_torch_function(F.linear)(_linear)
    _cls.implements(aten.linear.default)(_linear)
    _cls.implements_torch_function(torch.addmm)(_addmm)
    _cls.implements(aten.addmm.default)(_addmm)
    _cls.implements_torch_function([torch.mm, Tensor.mm, torch.matmul, Tensor.matmul])(_matmul)
    _cls.implements(aten.matmul.default)(_matmul)
    _cls.implements(aten.mm.default)(_aten_mm)
