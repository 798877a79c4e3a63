"""Write a quantized model in the format of vllm-ascend or of QQQ."""

import argparse
from pathlib import Path

from ..checkpoints import export_ascend, export_qqq
from ..checkpoints.kinds import is_quantized, load_model
from ..checkpoints.loading import load_tokenizer
from . import options
from .models import open_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a quantized model")
    options.add_output_arguments(parser)
    add("--format", type=str.lower, choices=["ascend", "qqq"], required=True)
    add(
        "--dtype",
        type=str.lower,
        choices=["bfloat16", "float16"],
        help="that Ascend will serve it in; default: the checkpoint's own",
    )
    options.add_parallel_size(add)


def run(arguments: argparse.Namespace) -> None:
    out, size = arguments.out, arguments.tensor_parallel_size
    options.check_output(out, Path(arguments.folder), arguments.overwrite)
    if arguments.format == "qqq" and (arguments.dtype == "bfloat16" or size > 1):
        raise ValueError("QQQ folders are float16 and for one rank; leave out the other options.")
    folder = open_folder(arguments.folder)
    if not is_quantized(folder):
        raise ValueError(f"{arguments.folder} is a float model; run `quantize --exportable` first.")
    model = load_model(folder)
    files = {"tokenizer": load_tokenizer(folder), "overwrite": arguments.overwrite}
    if arguments.format == "qqq":
        export_qqq(model, out, **files)
    else:
        export_ascend(model, out, options.DTYPES.get(arguments.dtype), size, **files)
    print(f"saved to {out}")
