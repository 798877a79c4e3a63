"""Noticing, before each pass, any change that a bound decoder would miss.

Values may change freely, since the C++ reads the model's own memory. Modules, hooks and the places
of tensors may not.
"""

from array import array
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .._compat.modules import child_table, global_hook_tables, hook_tables, parameter_table
from .._compat.tensor_structs import placement_spans
from ..kernels.cpu import library
from ..tensor import AffineQuantizedTensor

_PLAIN = (Tensor, nn.Parameter)
_PLACEMENT: tuple[Any, ...] = (Tensor.data_ptr, Tensor.size, Tensor.stride, attrgetter("dtype"))


class Watch:
    """The state of a module's tree, and of some other tables, at the moment when it was made."""

    def __init__(self, root: nn.Module, *others: dict[str, Any]) -> None:
        modules, parameters = list(root.modules()), list(root.parameters())
        # A module's attributes grow by one when its `forward` is replaced.
        self._counted: list[Any] = [*global_hook_tables(), *map(vars, modules)]
        self._counted += chain.from_iterable(map(hook_tables, modules))
        tables = chain(map(child_table, modules), map(parameter_table, modules), others)
        self._tables = [table for table in tables if table]
        # Held, so that no other object gets their addresses.
        self._held: list[Any] = [list(table.values()) for table in self._tables]

        self._weights = [each for each in parameters if isinstance(each, AffineQuantizedTensor)]
        self._bindings = list(self._present_bindings())
        self._asked: list[Tensor] = [each for each in parameters if type(each) in _PLAIN]
        spans = array("Q")
        for weight in self._weights:
            for part in (each for each in weight.operands()[0] if type(each) in _PLAIN):
                if found := placement_spans(part):
                    spans.extend(found)
                    self._held += part, part.untyped_storage()
                else:
                    self._asked.append(part)
        self._spans = spans.tobytes()
        self._marks = self._present_marks()

    def has_seen_no_change(self) -> bool:
        if not all(map(is_, self._present_bindings(), self._bindings)):
            return False
        try:
            return self._marks == self._present_marks()
        except RuntimeError:  # a plain tensor was swapped for one without memory of its own
            return False

    def _present_bindings(self) -> Any:
        """A weight gets a new binding whenever one of its parts or options is replaced."""
        return map(getattr, self._weights, repeat("_binding"), repeat(None))

    def _present_marks(self) -> list[Any]:
        if (native := library.native) is None:  # then no block is bound
            return []
        digests = (
            native.digest_dicts(self._counted, self._tables),
            native.digest_memory(self._spans),
        )
        # A view that is assigned to a tensor's `data` can begin at the same address.
        placements = [list(map(ask, self._asked)) for ask in _PLACEMENT]
        return [*digests, *placements]
