"""Quantize a model and save it as a folder that transformers loads."""

import argparse
import time
import warnings
from pathlib import Path

from ..checkpoints import save_pretrained
from ..checkpoints.unplaced import carried_tensors
from . import options, quantizing, schemes
from .models import print_size_and_kernels, tokenizer_to_copy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, dtype_default="the checkpoint's own")
    options.add_output_arguments(parser)
    schemes.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    with options.source_and_output(arguments.model, arguments) as (folder, out):
        if arguments.calibration and arguments.calibration.lower() != "self":
            out.protect(Path(arguments.calibration))
        tokenizer = tokenizer_to_copy(folder)
        start = time.perf_counter()
        model = quantizing.quantized_model(arguments, folder, options.DTYPES.get(arguments.dtype))
        if arguments.offline_rotation and (carried := carried_tensors(model, folder)):
            warnings.warn(
                f"{carried[0]} and the other tensors that transformers does not load are copied "
                "unrotated, so they no longer fit the model; leave out --offline-rotation if "
                "your server uses them.",
                stacklevel=1,
            )
        save_pretrained(model, out, tokenizer=tokenizer)
    print_size_and_kernels(model)
    print(f"saved to {arguments.out} in {time.perf_counter() - start:.0f} s")
