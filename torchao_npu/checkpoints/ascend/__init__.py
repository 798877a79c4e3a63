"""msModelSlim's checkpoint format, as vllm-ascend loads it."""

from .export import export_ascend
from .load import load_ascend
from .types import DESCRIPTION

__all__ = ["DESCRIPTION", "export_ascend", "load_ascend"]
