"""What the server asks of a model as a whole, beyond what it asks of each layer."""

from collections.abc import Mapping
from typing import Any

from ...layers import Slot, SlotKind
from ...nn.norm import norms_with_added_bias
from ..hub_names import HubNames
from ..model_checks import check_joined
from ..rules import LayerRefusedError
from ..server_layers import norm_takes_bias
from .types import FLOAT, MX_A4_ROTATED, PLUGIN_TYPES, W4A4_ROTATED, W8A8_STATIC

# These hold their input rule, and a joined layer keeps one copy of it.
_WITH_INPUT_RULE = {W4A4_ROTATED, MX_A4_ROTATED, W8A8_STATIC, *PLUGIN_TYPES}
# The hub has their experts in one tensor, but the server also reads them one by one.
_SPLITTABLE_FAMILIES = ("granitemoe", "granitemoeshared")


def check_joined_types(weights: Mapping[Slot, Any], types: Mapping[Slot, str]) -> None:
    check_joined(
        {
            slot: (kind, kind in _WITH_INPUT_RULE and weights[slot].spec.fingerprint)
            for slot, kind in types.items()
        }
    )


def check_expert_names(model: Any, types: Mapping[Slot, str]) -> None:
    """The server finds an expert's scales only under a name of that expert's own."""
    experts = [s for s, kind in types.items() if s.kind is SlotKind.EXPERTS and kind != FLOAT]
    family = getattr(getattr(model, "config", None), "model_type", None)
    if not experts or family is None or family in _SPLITTABLE_FAMILIES:
        return
    if HubNames(model).is_stored_whole(experts[0].key):
        raise LayerRefusedError(
            experts[0].name,
            f"{family} models store all experts in one tensor, which the server reads only in "
            "float; leave the experts out (quantize --skip experts)",
        )


def check_norm_biases(model: Any) -> None:
    """For the biases that a model keeps from a folder that it was read from."""
    for name, form in norms_with_added_bias(model):
        if not norm_takes_bias(name, form.offset):
            raise LayerRefusedError(name, "the server would drop its bias; quantize a float model")
