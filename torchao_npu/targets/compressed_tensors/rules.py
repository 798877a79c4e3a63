"""What the format's readers all compute correctly. Anything else is refused, with the fix."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ...config import advice_for_groups
from ...formats import GROUPED_INT4, INT4, INT8, MXFP4
from ...layers import Slot, SlotKind
from ...nn.norm import norms_with_added_bias
from ...tensor import AffineQuantizedTensor
from ..hub_names import HubNames
from ..layer_form import LayerForm
from ..model_checks import check_heads, check_joined
from ..rules import (
    LayerRefusedError,
    Obstacle,
    Remedy,
    common_obstacles,
    leftover_obstacles,
    refuse_first,
)
from ..server_layers import is_routed_expert
from .schemes import SCHEMES, StoredScheme

GRIDS = (INT4, INT8, MXFP4, *GROUPED_INT4.values())
_CODES_PER_WORD = 8
_RECALIBRATE = "calibrate with target='compressed-tensors'"


def stored_scheme(weight: Tensor) -> StoredScheme | None:
    """None for a float weight."""
    if not isinstance(weight, AffineQuantizedTensor):
        return None
    return SCHEMES[weight.spec.scheme.weight_grid, weight.spec.scheme.token_grid]


def check_model(model: Any, weights: Mapping[Slot, Tensor], ranks: int) -> None:
    for slot, weight in weights.items():
        if isinstance(weight, AffineQuantizedTensor):
            refuse_first(slot, obstacles(LayerForm.of_weight(slot, weight, ranks)))
            refuse_first(slot, leftover_obstacles(slot, weight, _RECALIBRATE))
    schemes = {slot: stored_scheme(weight) for slot, weight in weights.items()}
    check_joined(schemes)
    _check_experts(model, schemes)
    check_heads(model, ranks)
    for name, _ in norms_with_added_bias(model):
        raise LayerRefusedError(name, "the format has no bias for it; quantize a float model")


def obstacles(layer: LayerForm) -> Iterator[Obstacle]:
    nearest = _nearest_config(layer)
    yield from common_obstacles(layer, nearest, GRIDS)
    if (layer.weight_grid, layer.token_grid) not in SCHEMES:
        yield Obstacle(
            f"servers have no {layer.scheme} layer in this format; "
            f"use {nearest}, the nearest scheme that it holds",
            is_final=True,
        )
    if is_routed_expert(layer.slot) and layer.weight_grid not in GROUPED_INT4.values():
        yield Obstacle(
            "only experts of int4 in groups load in both vLLM and transformers; "
            "use NPUW4A8Config(group_size=32), or leave the experts out"
        )
    group_size = layer.weight_grid.group_size
    where = f" on each of {layer.ranks} ranks" if layer.inputs_are_cut else ""
    share, rest = divmod(layer.inputs, layer.ranks if layer.inputs_are_cut else 1)
    if rest:
        yield Obstacle(f"{layer.ranks} ranks cannot share its {layer.inputs} inputs")
    if group_size and share % group_size:
        yield Obstacle(
            f"groups of {group_size} do not fill its {share} inputs{where}; "
            f"use {advice_for_groups(share)}"
        )
    if layer.weight_grid == INT4 and share % _CODES_PER_WORD:
        yield Obstacle(
            f"its {share} inputs{where} do not fill whole int4 words; give it 8 bits",
            Remedy.W8A8,
            "8 bits: its inputs do not fill whole int4 words",
        )
    if layer.static:
        message = "static scales are not written; use NPUW8A8Config()"
        yield Obstacle(message, Remedy.W8A8, "dynamic: static scales are not written")
    if layer.mixing:
        yield Obstacle(
            f"servers misread or refuse an online transform; use rotation=None, or {_RECALIBRATE}",
            Remedy.NO_ROTATION,
        )


def _nearest_config(layer: LayerForm) -> str:
    """One that the layer's width and kind allow too, so that no second refusal follows."""
    share = layer.inputs // (layer.ranks if layer.inputs_are_cut else 1)
    sizes = [size for size in GROUPED_INT4 if share % size == 0]
    is_expert = is_routed_expert(layer.slot)
    if not sizes:
        return "NPUW4A8Config()"
    if not is_expert and (layer.weight_grid == MXFP4 or layer.activation_bits == 4):
        return "NPUMXFP4Config()"
    if not (is_expert or layer.weight_grid.group_size):
        return "NPUW4A8Config()"
    largest = layer.weight_grid.group_size or min(sizes)
    return f"NPUW4A8Config(group_size={max(size for size in sizes if size <= largest)})"


def _check_experts(model: Any, schemes: Mapping[Slot, StoredScheme | None]) -> None:
    experts = [slot for slot, scheme in schemes.items() if scheme and is_routed_expert(slot)]
    for slot in experts:
        if schemes[slot] != schemes[experts[0]]:
            cause = "transformers reads all experts by one scheme; give them the same config"
            raise LayerRefusedError(f"{experts[0].name}, {slot.name}", cause)
    fused = next((slot for slot in experts if slot.kind is SlotKind.EXPERTS), None)
    family = getattr(getattr(model, "config", None), "model_type", None)
    if fused and family and HubNames(model).is_stored_whole(fused.key):
        raise LayerRefusedError(
            fused.name,
            f"{family} models store all experts in one tensor, which this format has only in "
            "float; leave the experts out (quantize --skip experts)",
        )
