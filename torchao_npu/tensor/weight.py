"""The quantized weight."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch._C import _len_torch_dispatch_stack as _open_modes
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary

from ..kernels import FLOAT_DTYPES, PackedWeight, Prepared, TokenRule, forced_backend, prepare
from ..layouts import GROUP_SIZE, LAYOUTS, Layout, Packed, Plain, ceil_div, has_values
from ..transforms import Transform
from . import saved_format
from .base import QuantizedTensor
from .spec import FIELDS, INPUT_FIELDS, WeightSpec, check_spec, check_tensors, fingerprint

# The weight behind each living result of `dequantize()`, so that changing that result
# and quantizing it again can keep the calibration.
ORIGINS = WeakTensorKeyDictionary()

_PLAIN = (Tensor, torch.nn.Parameter)
_version = attrgetter("_version")


class AffineQuantizedTensor(QuantizedTensor):
    """A linear layer's weight as integer codes, with the rule that quantizes the layer's input.

    It reports the float weight's shape and dtype. `F.linear(x, weight)` transforms and
    quantizes each token of `x`, and runs an integer matmul on `qdata`.

    `qdata`, `scale` and `group_scale` are stored as `layout` describes. `TokenRule` and
    `PackedWeight` describe the other tensors, each of which is None when unused.
    """

    # What torchao's safetensors code writes. Flattening, below, uses the fields' own names.
    tensor_data_names: ClassVar = ["qdata", "scale"]
    optional_tensor_data_names: ClassVar = ["act_pre_scale"]
    tensor_attribute_names: ClassVar = ["header"]

    group_scale: Tensor | None = None
    shift: Tensor | None = None
    pre_scale: Tensor | None = None
    left: Tensor | None = None
    right: Tensor | None = None
    static_scale: Tensor | None = None
    static_offset: Tensor | None = None
    quant_bias: Tensor | None = None
    bias_correction: Tensor | None = None

    # `spec` without its look at the tensors, for paths that are hot and need no fingerprint.
    _spec: WeightSpec
    # The input tensors whose in-place changes can be seen, and how many each had had.
    _watched: list[Tensor]
    _versions: list[int]
    # Kernels that were prepared for these tensors, by the back end that use_backend forced.
    _kernels: dict[str | None, Prepared]
    # A compiled model flattens every weight twice for each call.
    _flattened: tuple[list[str], tuple[WeightSpec, torch.dtype]]
    _unsupported_advice = "call .dequantize() on the weight to get a float tensor"

    def __new__(
        cls, tensors: Mapping[str, Tensor], spec: WeightSpec, dtype: torch.dtype
    ) -> "AffineQuantizedTensor":
        device = tensors["qdata"].device
        return Tensor._make_wrapper_subclass(cls, spec.shape, dtype=dtype, device=device)

    def __init__(self, tensors: Mapping[str, Tensor], spec: WeightSpec, dtype: torch.dtype) -> None:
        self.__dict__.update(tensors)
        self._describe(spec, dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in FIELDS:
            spec = self._fingerprinted(self._spec) if name in INPUT_FIELDS else self.spec
            self._describe(spec, self.dtype)

    @property
    def spec(self) -> WeightSpec:
        """The weight's description. Its fingerprint follows the tensors."""
        self._notice_changes()
        return self._spec

    @spec.setter
    def spec(self, spec: WeightSpec) -> None:
        self._describe(self._fingerprinted(spec), self.dtype)

    def _describe(self, spec: WeightSpec, dtype: torch.dtype) -> None:
        """Take `spec` as true of the present tensors, and drop what was derived from others."""
        names = [name for name in FIELDS if getattr(self, name) is not None]
        inputs = (getattr(self, name) for name in INPUT_FIELDS)
        watched = [t for t in inputs if type(t) in _PLAIN and not t.is_inference()]
        self.__dict__.update(
            _spec=spec,
            _watched=watched,
            _versions=[*map(_version, watched)],
            _kernels={},
            _flattened=(names, (spec, dtype)),
        )

    def _notice_changes(self) -> None:
        if not is_dynamo_compiling() and self._versions != [*map(_version, self._watched)]:
            self._describe(self._fingerprinted(self._spec), self._flattened[1][1])

    def _fingerprinted(self, spec: WeightSpec) -> WeightSpec:
        """`spec` with the digest of the present tensors. Without values, the old one stands."""
        inputs = _present({name: getattr(self, name) for name in INPUT_FIELDS})
        if not all(map(has_values, inputs.values())):
            return spec
        return replace(spec, fingerprint=fingerprint(spec, inputs))

    @classmethod
    def from_plain(
        cls,
        codes: Tensor,
        scale: Tensor,
        group_scale: Tensor | None = None,
        *,
        layout: Layout,
        dtype: torch.dtype,
        activation_bits: int,
        clip_ratio: float = 1.0,
        transform: Transform | None = None,
        transposed: bool = False,
        config: str = "",
        **extras: Tensor | None,
    ) -> "AffineQuantizedTensor":
        """Pack the codes of `W T^-T`, (N, padded width) or (E, N, padded width), on their device.

        `extras` may be `shift`, `static_scale`, `static_offset`, `quant_bias` and
        `bias_correction`. They and the transform's factors are copied.
        """
        if dtype not in FLOAT_DTYPES:
            raise ValueError(f"its dtype is {dtype}; convert it to float32, bfloat16 or float16")
        transform = transform or Transform(codes.shape[-1], 1, codes.shape[-1])
        if codes.shape[-1] != transform.padded_width:
            raise ValueError(
                f"the transform gives {transform.padded_width} values a token, "
                f"but the codes have {codes.shape[-1]} a row"
            )
        spec = WeightSpec(
            layout=layout.name,
            out_features=codes.shape[-2],
            in_features=transform.width,
            rows=transform.rows,
            columns=transform.columns,
            activation_bits=activation_bits,
            clip_ratio=float(clip_ratio),
            experts=codes.shape[0] if codes.dim() == 3 else None,
            transposed=transposed,
            config=config,
        )
        check_spec(spec)
        extras |= {name: getattr(transform, name) for name in ("left", "right", "pre_scale")}
        small = _present(extras)
        packed = _present(layout.pack(codes, scale.detach(), group_scale)._asdict())
        check_tensors(spec, packed | small)
        # Before the move, so that a weight on the meta device gets its true fingerprint.
        spec = replace(spec, fingerprint=fingerprint(spec, small))
        for name, tensor in small.items():
            packed[name] = tensor.detach().to(codes.device, copy=True).contiguous()
        return cls(packed, spec, dtype)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self._spec.layout]

    @property
    def transform(self) -> Transform | None:
        spec, factors = self.spec, (self.left, self.right, self.pre_scale)
        if all(factor is None for factor in factors) and spec.padded_width == spec.in_features:
            return None
        return Transform(spec.in_features, spec.rows, spec.columns, *factors)

    @property
    def scheme(self) -> str:
        """A short name for the weight and activation formats, such as "w4a4" or "qqq-g128"."""
        name = f"w{self.layout.bits}a{self.spec.activation_bits}"
        if self.spec.layout.startswith("marlin_qqq"):
            tiles = "qqq-g128" if self.layout.grouped else "qqq"
            name = tiles if name == "w4a8" else f"{name}-{tiles}"
        return name if self.static_scale is None else f"{name}-static"

    def get_plain(self) -> Plain:
        """Signed int8 codes (N, padded width), scales (N, 1), group scales (N, groups) or None."""
        shape = (self.spec.out_features, self.spec.padded_width)
        return self.layout.unpack(*self._packed(), shape=shape)

    def dequantize(self, output_dtype: torch.dtype | None = None) -> Tensor:
        """The float weight that this one approximates, with the transform undone."""
        plain = self.get_plain()
        weight = plain.lifted() * plain.scale
        if (transform := self.transform) is not None:
            weight = transform.restore_weight(weight)
        weight = weight.mT if self.spec.transposed else weight
        weight = weight.to(output_dtype or self.dtype).contiguous()
        if not is_compiling():
            ORIGINS[weight] = self
        return weight

    def to_layout(self, layout: Layout) -> "AffineQuantizedTensor":
        """The same numbers, transform and activation rule in another layout, or ValueError."""
        if not isinstance(layout, Layout):
            raise TypeError(f"to_layout takes a layout such as MarlinQQQLayout(), not {layout!r}.")
        codes, scale, group_scale = plain = self.get_plain()
        if not layout.grouped:
            codes, group_scale = plain.integers(), None
        elif group_scale is None:
            groups = ceil_div(codes.shape[-1], GROUP_SIZE)
            group_scale = codes.new_ones((*codes.shape[:-1], groups), dtype=torch.float16)
        if not layout.holds(codes):
            raise ValueError(
                f"The integers of this {self.scheme} weight do not fit {layout} without loss; "
                "quantize the float weight with a config of that layout."
            )
        tensors = {
            name: t.clone() for name, t in self._inner().items() if name not in Packed._fields
        }
        tensors |= _present(layout.pack(codes, scale, group_scale)._asdict())
        config = self.spec.config if layout == self.layout else ""
        return type(self)(
            tensors, replace(self.spec, layout=layout.name, config=config), self.dtype
        )

    def with_tensors(self, **changes: Tensor | None) -> "AffineQuantizedTensor":
        """A weight with some inner tensors replaced or removed. It shares the others."""
        tensors = _present({**self._inner(), **changes})
        check_tensors(self.spec, tensors)
        spec = replace(self.spec, fingerprint=fingerprint(self.spec, tensors))
        weight = type(self)(tensors, spec, self.dtype)
        weight._shares_rows = self._shares_rows and weight.scale is self.scale
        return weight

    def token_rule(self) -> TokenRule:
        spec = self._spec
        return TokenRule(
            spec.in_features,
            spec.rows,
            spec.columns,
            spec.activation_bits,
            spec.clip_ratio,
            self.shift,
            self.pre_scale,
            self.left,
            self.right,
            self.static_scale,
            self.static_offset,
        )

    def packed_weight(self) -> PackedWeight:
        spec = self._spec
        return PackedWeight(
            spec.layout,
            spec.out_features,
            spec.rows * spec.columns,
            self.qdata,
            self.scale,
            self.group_scale,
            self.quant_bias,
            self.bias_correction,
        )

    def _kernel(self, x: Tensor) -> Prepared | None:
        """The layer, bound to its back end; None if a tracer must see the operators instead.

        Going through the operators would triple a small layer's time.
        """
        if is_compiling() or type(x) is not Tensor or _open_modes() or _is_tracing() or x.is_meta:
            return None
        backend = forced_backend.get()
        kernel = self._kernels.get(backend)
        if kernel is None:
            kernel = prepare(self.qdata.device, self.token_rule(), self.packed_weight())
            self._kernels[backend] = kernel
        return kernel

    def _packed(self) -> Packed:
        return Packed(self.qdata, self.scale, self.group_scale)

    def _map(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        tensors = {name: function(tensor) for name, tensor in self._inner().items()}
        return type(self)(tensors, self.spec, dtype)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[WeightSpec, torch.dtype]]:
        self._notice_changes()
        names, context = self._flattened
        return names[:], context

    @classmethod
    def __tensor_unflatten__(
        cls, tensors: dict[str, Tensor], context: Any, outer_size: Any, outer_stride: Any
    ) -> "AffineQuantizedTensor":
        return cls(tensors, *context)

    def __get_tensor_shard__(self, index: object) -> Tensor:
        """What torch.distributed.checkpoint copies into. It goes on until every slice is new."""
        view: Any = self.detach()
        view._is_being_loaded = True
        return view

    @property
    def header(self) -> saved_format.Header:
        # Writes through `.data` or numpy, and to inference tensors, leave no other trace.
        return saved_format.write_header(self._fingerprinted(self._spec), self.dtype, self._inner())

    @property
    def act_pre_scale(self) -> Tensor | None:
        """The safetensors slot that all small tensors share; not a scale."""
        return saved_format.join_extras(self._inner())

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return rebuild_weight, (self.header, self._inner(), is_parameter, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self._apply_fn_to_data(torch.clone)
        return _restore_role(copy, isinstance(self, torch.nn.Parameter), self.requires_grad)

    def __repr__(self) -> str:
        spec = self.spec
        transform = "None" if self.transform is None else f"{spec.rows}x{spec.columns}"
        return (
            f"AffineQuantizedTensor({self.scheme}, shape={spec.shape}, dtype={self.dtype}, "
            f"layout={self.layout}, transform={transform}, device='{self.device}')"
        )


# Files written by torch.save name this function: it must keep its module, name and arguments.
def rebuild_weight(
    header: saved_format.Header,
    tensors: dict[str, Tensor],
    is_parameter: bool = False,
    requires_grad: bool = False,
) -> Tensor:
    spec, dtype, names = saved_format.read_header(header)
    saved_format.check_saved(spec, names, tensors)
    return _restore_role(AffineQuantizedTensor(tensors, spec, dtype), is_parameter, requires_grad)


def _restore_role(weight: Tensor, is_parameter: bool, requires_grad: bool) -> Tensor:
    if is_parameter:
        return torch.nn.Parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


def _present(tensors: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
