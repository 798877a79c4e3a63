"""Model folders. transformers is imported only when one is read or written."""

from torchao.core.config import ALLOWED_AO_MODULES

from .ascend import export_ascend, load_ascend
from .distributed import load_planner
from .on_load import quantization_config
from .qqq import export_qqq, load_qqq
from .saving import save_pretrained

# Lets torchao, and through it transformers, rebuild our configs from config.json.
ALLOWED_AO_MODULES.add(f"{__name__}.config_lookup")

__all__ = [
    "export_ascend",
    "export_qqq",
    "load_ascend",
    "load_planner",
    "load_qqq",
    "quantization_config",
    "save_pretrained",
]
