"""An RMSNorm that takes a residual, and the same norm fused with the quantizer after it."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._compat.modules import parameter_table, share_tables
from ..kernels import Norm
from ..tensor import AffineQuantizedTensor, QuantizedActivation
from ..tensor.activation import add_and_quantize_input, quantize_input


@dataclass(frozen=True)
class NormForm:
    """How a module computes `x / sqrt(mean(x^2) + eps) * (weight + offset) + bias`."""

    width: int
    eps: float
    offset: float = 0.0  # 1 in Gemma
    weight_name: str | None = "weight"
    bias_name: str | None = None

    def gain(self, module: nn.Module) -> Tensor | None:
        """`weight + offset` as float32 (width,), or None if the norm has no weight."""
        if self.weight_name is None:
            return None
        weight = getattr(module, self.weight_name).float()
        return weight + self.offset if self.offset else weight

    def bias(self, module: nn.Module) -> Tensor | None:
        return None if self.bias_name is None else getattr(module, self.bias_name).float()

    def apply(self, module: nn.Module, x: Tensor) -> Tensor:
        """The norm of `x` (..., width), computed in at least float32 and rounded once."""
        y = x.to(torch.promote_types(x.dtype, torch.float32))
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)
        if (gain := self.gain(module)) is not None:
            y = y * gain
        if (bias := self.bias(module)) is not None:
            y = y + bias
        return y.to(x.dtype)


class RMSNorm(nn.Module):
    """`x / sqrt(mean(x^2) + eps) * (weight + offset) + bias` over the last axis.

    `norm(x)` returns that. `norm(x, residual)` returns the norm of `x + residual`, and the sum.
    Neither argument is changed, and all have the shape (..., width).

    Args:
        width: of the last axis.
        eps: added to the mean square.
        bias: whether the norm has one.
        offset: added to the weight; 1 in Gemma.
        device, dtype: of the parameters.

    Example:
        >>> normed, total = RMSNorm(576)(x, residual)
    """

    def __init__(
        self,
        width: int,
        eps: float = 1e-6,
        *,
        bias: bool = False,
        offset: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.form = NormForm(width, eps, offset, "weight", "bias" if bias else None)
        self.weight = nn.Parameter(torch.full((width,), 1.0 - offset, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros_like(self.weight)) if bias else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            return self._normalize(x)
        if residual.shape != x.shape:
            raise ValueError(
                f"The residual must have the input's shape {tuple(x.shape)}, "
                f"not {tuple(residual.shape)}."
            )
        return self._add_and_normalize(x, residual)

    def _add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return self._normalize(total), total

    def _normalize(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.form.width,):
            raise ValueError(
                f"This norm takes inputs of shape (..., {self.form.width}), not {tuple(x.shape)}."
            )
        return self.form.apply(self, x)

    def extra_repr(self) -> str:
        form = self.form
        offset = f", offset={form.offset}" if form.offset else ""
        return f"{form.width}, eps={form.eps}, bias={form.bias_name is not None}{offset}"


class FusedNorm(RMSNorm):
    """Takes a norm's place, and returns the `QuantizedActivation` that `reader` would make.

    It holds the original's tensors under their own names, so the state dict stays the same.
    """

    def __init__(self, original: nn.Module, form: NormForm, reader: nn.Module) -> None:
        nn.Module.__init__(self)
        self.form, self.training = form, original.training
        # One dict for both, so that the original is never left with stale tensors.
        share_tables(self, original)
        self._outside = (original, reader)  # in a tuple, or they would become submodules
        self._is_plain = form == NormForm(form.width, form.eps)

    def unfused(self) -> nn.Module:
        return self._outside[0]

    def _reader_weight(self) -> AffineQuantizedTensor | None:
        """None if it has since been replaced, sharded or offloaded. The norm is then plain."""
        weight = parameter_table(self._outside[1])["weight"]
        usable = isinstance(weight, AffineQuantizedTensor) and not weight.qdata.is_meta
        return weight if usable else None

    def _normalize(self, x: Tensor) -> Tensor:
        if (weight := self._reader_weight()) is None:
            return super()._normalize(x)
        norm = self._operands(weight)
        if torch.is_grad_enabled() and (x.requires_grad or norm.weight.requires_grad):
            return QuantizedActivation.from_hp(super()._normalize(x), weight)
        return quantize_input(x, weight, norm)

    def _add_and_normalize(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        plain = not torch.is_grad_enabled() and x.dtype == residual.dtype
        if plain and (weight := self._reader_weight()) is not None:
            return add_and_quantize_input(x, residual, weight, self._operands(weight))
        return super()._add_and_normalize(x, residual)

    def _operands(self, weight: AffineQuantizedTensor) -> Norm:
        form, gain = self.form, parameter_table(self).get("weight")
        # Decoding on a CPU is bound by Python, and a module's attributes are slow to look up.
        if self._is_plain and gain is not None and gain.dtype is torch.float32:
            return Norm(gain, None, form.eps)
        computed = form.gain(self)
        if computed is None:
            computed = weight.scale.new_ones(form.width)
        return Norm(computed, form.bias(self), form.eps)


def norms_with_added_bias(model: nn.Module) -> Iterator[tuple[str, NormForm]]:
    """The names and forms of our norms that have a bias, which the model's own class would drop."""
    for name, module in model.named_modules():
        own = module.unfused() if isinstance(module, FusedNorm) else module
        if isinstance(own, RMSNorm) and own.bias is not None:
            yield name, own.form
