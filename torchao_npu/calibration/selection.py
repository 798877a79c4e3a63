"""Which config each layer gets."""

import re
from collections.abc import Callable

from torch import nn
from torchao.quantization import FqnToConfig

from ..config import BaseConfig, scheme_for
from ..layers import Slot, skip_head, slots
from ..quantize import needs_quantizing
from ..tensor import AffineQuantizedTensor
from .source import Source

Filter = Callable[[nn.Module, str], bool]


def select(source: Source, config: object, filter_fn: Filter | None) -> dict[Slot, BaseConfig]:
    """The layers still to be quantized. Whatever cannot be is refused before work begins."""
    if not isinstance(config, BaseConfig | FqnToConfig):
        raise TypeError(
            f"config must be one such as NPUW4A4Config(), or an FqnToConfig, not {config!r}."
        )
    selected, done = {}, 0
    for slot in slots(source.model):
        chosen = _config_for(slot, config, filter_fn)
        if chosen is None:
            continue
        if not isinstance(chosen, BaseConfig):
            raise TypeError(f"{slot.name} has {type(chosen).__name__}, which is not our config.")
        try:
            with source.holding(slot.module):
                if slot.weight.is_meta:
                    raise ValueError("it is on the meta device; load the model without offloading")
                if needs_quantizing(slot, chosen):
                    scheme_for(chosen, slot.matrix.shape[-1])
                    selected[slot] = chosen
        except ValueError as error:
            raise ValueError(f"Cannot calibrate {slot.key}: {error}.") from None
        done += isinstance(slot.weight, AffineQuantizedTensor)
    if not selected:
        raise ValueError(
            "Every selected layer is quantized already; start from the float model."
            if done
            else "No layer is selected; check filter_fn, or the names in FqnToConfig."
        )
    return selected


def _config_for(slot: Slot, config: BaseConfig | FqnToConfig, filter_fn: Filter | None) -> object:
    """Names rank as in torchao: exact before regex, and a parameter's before its module's."""
    wanted = (filter_fn or skip_head)(slot.module, slot.path)
    if isinstance(config, BaseConfig):
        return config if wanted else None
    rules = config.fqn_to_config
    if filter_fn is not None and not wanted:
        return None
    for name in (slot.key, slot.path):
        if name in rules:  # naming a head outright selects it
            return rules[name]
    for name in (slot.key, slot.path):
        for pattern, chosen in rules.items():
            if pattern.startswith("re:") and re.fullmatch(pattern[3:], name):
                return chosen if wanted else None
    return rules.get("_default") if wanted else None
