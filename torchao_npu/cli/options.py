"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.staging import check_destination
from ..devices import usable_device
from ..extras import require

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
RUNNING_DTYPE = "float32 on the CPU, elsewhere the checkpoint's own"


def at_least(minimum: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not minimum <= (value := kind(text)) < 2**63:
            raise argparse.ArgumentTypeError(f"expected a number from {minimum} up, not {text}")
        return value

    return number


def add_model_arguments(parser: argparse.ArgumentParser, dtype_default: str) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("--device", type=device, default="cpu", help="cpu (default), cuda or npu")
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help=f"default: {dtype_default}")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace the model in OUT")


def add_parallel_size(add_argument: Callable[..., Any]) -> None:
    add_argument(
        "--tensor-parallel-size",
        type=at_least(1),
        default=1,
        metavar="N",
        help="the number of ranks that will share the model; default: 1",
    )


def check_output(out: Path, source: Path, overwrite: bool) -> None:
    """Refuse a bad OUT before any long work starts."""
    if out.exists() and source.exists() and out.samefile(source):
        raise FileExistsError(f"{out} is the model that is being read; choose another folder.")
    if not overwrite and out.is_dir() and any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty; choose another folder, or pass --overwrite.")
    check_destination(out, overwrite)


def running_dtype(arguments: argparse.Namespace) -> torch.dtype | None:
    """Most processors are several times slower in 16-bit floats, so the CPU runs in float32."""
    return DTYPES.get(arguments.dtype, torch.float32 if arguments.device.type == "cpu" else None)


def device(name: str) -> torch.device:
    try:
        if name.lower().startswith("npu"):
            require("torch_npu", "npu")
        return usable_device(name.lower())
    except (ImportError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
