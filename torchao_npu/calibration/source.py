"""The model that is being calibrated, whose float weights may have to be read from disk."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..layers import slots


def _nothing(module: nn.Module) -> None:
    """For a model that is in memory as a whole."""


class Source(NamedTuple):
    model: nn.Module
    load: Callable[[nn.Module], None] = _nothing  # brings in the weights under a module
    release: Callable[[nn.Module], None] = _nothing  # frees those that are still in float
    # Frees the embeddings for a while, except any among these tensors.
    keeping_only: Callable[[set[Tensor]], AbstractContextManager[Any]] = nullcontext

    @contextmanager
    def holding(self, module: nn.Module) -> Iterator[None]:
        self.load(module)
        try:
            yield
        finally:
            self.release(module)

    @contextmanager
    def paging(self) -> Iterator[None]:
        """Lets the whole model run, with each weight in memory only while it is used."""

        def load(module: nn.Module, *_: Any) -> None:
            self.load(module)

        def release(module: nn.Module, *_: Any) -> None:
            self.release(module)

        with ExitStack() as stack:
            for module in {slot.module for slot in slots(self.model) if slot.weight.is_meta}:
                stack.enter_context(module.register_forward_pre_hook(load, prepend=True))
                stack.enter_context(module.register_forward_hook(release, always_call=True))
            yield
