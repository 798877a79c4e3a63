"""Finding and describing the model that a command was given."""

import sys
from pathlib import Path
from typing import Any

from .._compat.transformers import foreign_compressor
from .._utils.extras import require
from .._utils.tables import format_bytes
from ..checkpoints.reading.loading import find_folder
from ..evaluation.summary import LOOKUP, summary


def open_folder(name: str) -> Path:
    transformers = require("transformers", "transformers")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return find_folder(name)


def print_size_and_kernels(model: Any) -> None:
    layers = summary(model)
    in_float = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    kernels = sorted({layer.kernel for layer in layers if layer.scheme != "float"} - {LOOKUP})
    dtype = str(model.dtype).removeprefix("torch.")
    shrunk = kernels or layers.embeddings
    after = f" -> {format_bytes(layers.total_bytes)} quantized" if shrunk else ""
    print(f"size: {format_bytes(in_float)} in {dtype}{after}")
    print(f"kernel: {', '.join(kernels) or 'torch (no layer is quantized)'}")
    for reason in {layer.reason for layer in layers if layer.scheme != "float"} - {""}:
        print(f"note: {reason}")
    if foreign_compressor(model):
        print("note: compressed-tensors has unpacked this folder's quantized weights into floats")
    if kernels:
        for line in layers.fusion():
            print(f"fusion: {line}")
