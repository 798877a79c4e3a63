"""What a quantized weight holds: its fixed description, and the tensors that go with it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import MAX_WIDTH
from ..layouts import LAYOUTS, Signature, has_values

# In the order of TokenRule's tensors.
INPUT_FIELDS = ("shift", "pre_scale", "left", "right", "static_scale", "static_offset")
OUTPUT_FIELDS = ("quant_bias", "bias_correction")
FIELDS = ("qdata", "scale", "group_scale", *INPUT_FIELDS, *OUTPUT_FIELDS)


@dataclass(frozen=True)
class WeightSpec:
    """Everything about a quantized weight that is not a tensor. Saved as its header."""

    layout: str
    out_features: int
    in_features: int
    rows: int  # the transform's shape; (1, in_features) without one
    columns: int
    activation_bits: int
    clip_ratio: float
    experts: int | None = None  # the leading axis of a 3-D weight
    transposed: bool = False  # the last two axes read (in_features, out_features)
    fingerprint: str = ""  # equal for weights that quantize their input alike
    config: str = ""  # the config that made the weight, if one did

    def __deepcopy__(self, memo: object) -> "WeightSpec":
        return self  # so that a compiled model's guards find it equal at a glance

    @property
    def padded_width(self) -> int:
        return self.rows * self.columns

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.out_features, self.in_features)
        matrix = (matrix[1], matrix[0]) if self.transposed else matrix
        return matrix if self.experts is None else (self.experts, *matrix)

    def signatures(self) -> dict[str, Signature]:
        """Shape and dtype of every tensor that a weight of this description may hold."""
        per_expert = LAYOUTS[self.layout].signatures(self.out_features, self.padded_width) | {
            "quant_bias": ((self.out_features,), torch.int32),
            "bias_correction": ((self.out_features,), torch.float32),
        }
        lead = () if self.experts is None else (self.experts,)
        shared = {
            "shift": (self.in_features,),
            "pre_scale": (self.in_features,),
            "left": (self.rows, self.rows),
            "right": (self.columns, self.columns),
            "static_scale": (1,),
            "static_offset": (1,),
        }
        return {name: ((*lead, *shape), dtype) for name, (shape, dtype) in per_expert.items()} | {
            name: (shape, torch.float32) for name, shape in shared.items()
        }


def fingerprint(spec: WeightSpec, tensors: Mapping[str, Tensor]) -> str:
    """A digest of the transform and the activation rule."""
    sizes = (spec.in_features, spec.rows, spec.columns, spec.activation_bits, spec.clip_ratio)
    digest = hashlib.sha256(repr(sizes).encode())
    for name in INPUT_FIELDS:
        if name in tensors:
            digest.update(name.encode())
            if has_values(tensors[name]):
                digest.update(tensors[name].numpy(force=True).tobytes())
    return digest.hexdigest()[:16]


def check_spec(spec: WeightSpec) -> None:
    if not isinstance(spec.layout, str) or spec.layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {list(LAYOUTS)}, not {spec.layout!r}")
    sizes = ["out_features", "in_features", "rows", "columns"]
    for name in sizes if spec.experts is None else [*sizes, "experts"]:
        if type(size := getattr(spec, name)) is not int or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")
    if not spec.in_features <= spec.padded_width <= MAX_WIDTH:
        raise ValueError(
            f"the transformed width is {spec.padded_width}, but must lie between in_features "
            f"({spec.in_features}) and {MAX_WIDTH}, past which int32 sums could overflow"
        )
    if type(spec.activation_bits) is not int or spec.activation_bits not in (4, 8):
        raise ValueError(f"activation_bits must be 4 or 8, not {spec.activation_bits!r}")
    if not isinstance(spec.clip_ratio, float) or not 0 < spec.clip_ratio <= 1:
        raise ValueError(f"clip_ratio must be a float in (0, 1], not {spec.clip_ratio!r}")
    if not isinstance(spec.transposed, bool):
        raise ValueError(f"transposed must be true or false, not {spec.transposed!r}")


def check_tensors(spec: WeightSpec, tensors: Mapping[str, Tensor]) -> None:
    """Refuse tensors that disagree with `spec`, or whose values no quantizer would produce."""
    signatures = spec.signatures()
    for name in LAYOUTS[spec.layout].signatures(1, 1):
        if name not in tensors:
            raise ValueError(f"{name} is missing")
    for name, tensor in tensors.items():
        if name not in signatures or not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is not a tensor of the {spec.layout} layout")
        if (tuple(tensor.shape), tensor.dtype) != signatures[name]:
            shape, dtype = signatures[name]
            raise ValueError(
                f"{name} must be {dtype} {shape}, not {tensor.dtype} {tuple(tensor.shape)}"
            )
        if tensor.is_floating_point() and has_values(tensor) and not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinite values")
    if ("static_scale" in tensors) != ("static_offset" in tensors):
        raise ValueError("static_scale and static_offset must come together")
    if (scale := tensors.get("static_scale")) is not None and (
        spec.activation_bits != 8 or (has_values(scale) and float(scale) <= 0)
    ):
        raise ValueError("static_scale must be positive, and needs 8-bit activations")
