"""Copies of a module that cost no memory."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def twin(module: Module) -> Module:
    """A copy with parameters of its own, which share the original's memory."""
    shared = {id(p): nn.Parameter(p.detach(), False) for p in module.parameters()}
    return copy.deepcopy(module, shared)
