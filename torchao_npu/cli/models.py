"""Finding, checking and describing the model that a command was given."""

import sys
import warnings
from pathlib import Path
from typing import Any

from ..checkpoints.loading import find_folder, load_config, load_tokenizer
from ..checkpoints.tokenizer import check_fits
from ..extras import require
from ..models import summary
from ..tables import format_bytes


def open_folder(name: str) -> Path:
    transformers = require("transformers", "transformers")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return find_folder(name)


def tokenizer_to_copy(folder: Path) -> Any:
    """None if the folder has none. One that does not fit is no reason to lose a good model."""
    if (tokenizer := load_tokenizer(folder)) is not None:
        config = load_config(folder)
        try:
            check_fits(tokenizer, config, folder)
        except ValueError as error:
            warnings.warn(str(error), stacklevel=1)
    return tokenizer


def needed_tokenizer(folder: Path) -> Any:
    if (tokenizer := load_tokenizer(folder)) is None:
        raise FileNotFoundError(
            f"{folder} has no tokenizer; add one with tokenizer.save_pretrained(folder)."
        )
    check_fits(tokenizer, load_config(folder), folder)
    return tokenizer


def check_language_model(model: Any, name: str) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{name} is a {type(model).__name__}; this needs a causal language model.")


def print_size_and_kernels(model: Any) -> None:
    layers = summary(model)
    in_float = sum(weight.numel() * weight.element_size() for weight in model.parameters())
    kernels = sorted({layer.kernel for layer in layers if layer.scheme != "float"})
    dtype = str(model.dtype).removeprefix("torch.")
    after = f" -> {format_bytes(layers.total_bytes)} quantized" if kernels else ""
    print(f"size: {format_bytes(in_float)} in {dtype}{after}")
    print(f"kernel: {', '.join(kernels) or 'torch (no layer is quantized)'}")
    for reason in {layer.reason for layer in layers if layer.scheme != "float"} - {""}:
        print(f"note: {reason}")
