"""Keeping a layer bound to its kernel from call to call, for eager and traced calls alike.

Decoding calls a layer for every token, and checking its tensors outlasts a small kernel. So they
are checked again only after one of them has moved or changed its shape.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .kernel import BoundLinear
from .operands import Form, form_from_json
from .placement import Placement
from .registry import bind, forced_backend


class Binding:
    """The bound kernel of one layer. It holds the memory of its tensors, but not the tensors."""

    def __init__(self, form: Form) -> None:
        self.form = form
        # One tuple, replaced whole, so that other threads never see half of it.
        self._state: tuple[str | None, Placement, BoundLinear] | None = None

    def get(self, parts: Sequence[Tensor]) -> BoundLinear:
        """`parts` are the tensors that the form names."""
        if self._state is not None:
            backend, placement, bound = self._state
            if backend == forced_backend.get() and placement.still_holds(parts):
                return bound
        self._state = None  # so that memory which the layer has left is freed
        aliases = [part.detach() for part in parts]
        bound = bind(parts[0].device, *self.form.operands(aliases))
        if bound.is_reusable and all(type(alias) is Tensor for alias in aliases):
            self._state = forced_backend.get(), Placement(parts), bound
        return bound


# A traced program passes bare tensors, with no weight to keep their binding on.
_BY_TENSORS: dict[tuple[Any, ...], tuple[Binding, list[weakref.ref]]] = {}


def bound_for(parts: Sequence[Tensor], form: str, device: torch.device) -> BoundLinear:
    """The layer that an operator was called with. It stays bound while its tensors live."""
    key = form, *map(id, parts)
    if (entry := _BY_TENSORS.get(key)) is not None:
        return entry[0].get(parts)
    if not parts:  # a rule without a transform
        return bind(device, *form_from_json(form).operands(parts))
    table, binding = _BY_TENSORS, Binding(form_from_json(form))
    table[key] = binding, [weakref.ref(part, lambda _: table.pop(key, None)) for part in parts]
    return binding.get(parts)
