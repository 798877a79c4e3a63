"""Telling the kinds of model folder apart."""

from pathlib import Path
from typing import Any

import torch

from .ascend import DESCRIPTION, load_ascend
from .loading import load_pretrained
from .qqq import is_qqq, load_qqq
from .shards import read_json


def is_quantized(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists() or bool(_quantization(folder))


def load_model(folder: Path, dtype: torch.dtype | None = None) -> Any:
    """A transformers, Ascend or QQQ folder's whole model, on the CPU."""
    if (folder / DESCRIPTION).exists():
        return load_ascend(folder, dtype)
    return (load_qqq if is_qqq(_quantization(folder)) else load_pretrained)(folder, dtype)


def _quantization(folder: Path) -> Any:
    return read_json(folder / "config.json").get("quantization_config")
