"""Copies of a module that cost no memory."""

import copy
from typing import TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def twin(module: Module) -> Module:
    """A copy with parameters of its own, which share the original's memory."""
    # Autograd cannot use a tensor that was made under inference_mode, so those are copied.
    own = {id(p): p.clone() if p.is_inference() else p.detach() for p in module.parameters()}
    return copy.deepcopy(module, {key: nn.Parameter(value, False) for key, value in own.items()})
