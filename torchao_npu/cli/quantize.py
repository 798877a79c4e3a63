"""Quantize a model and save it as a folder that transformers loads."""

import argparse
import time
from pathlib import Path

from ..checkpoints import save_pretrained
from ..checkpoints.loading import load_tokenizer
from . import options, quantizing, schemes
from .models import open_folder, print_size_and_kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, dtype_default="the checkpoint's own")
    options.add_output_arguments(parser)
    schemes.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    options.check_output(arguments.out, Path(arguments.model), arguments.overwrite)
    folder = open_folder(arguments.model)
    tokenizer = load_tokenizer(folder)
    start = time.perf_counter()
    model = quantizing.quantized_model(arguments, folder, options.DTYPES.get(arguments.dtype))
    save_pretrained(model, arguments.out, tokenizer=tokenizer, overwrite=arguments.overwrite)
    print_size_and_kernels(model)
    print(f"saved to {arguments.out} in {time.perf_counter() - start:.0f} s")
