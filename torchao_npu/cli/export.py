"""`torchao-npu export`."""

import argparse
from dataclasses import replace

from ..checkpoints.reading.tokenizer import tokenizer_to_copy
from ..targets import TARGETS, ExportOptions
from ..targets.folders import check_not_foreign, is_quantized, load_model
from . import options


def run(arguments: argparse.Namespace) -> None:
    target = TARGETS[arguments.format]
    chosen = ExportOptions(options.DTYPES.get(arguments.dtype), arguments.tensor_parallel_size)
    target.check_options(chosen)
    with options.source_and_output(arguments.folder, arguments) as (folder, out):
        if not is_quantized(folder):
            raise ValueError(
                f"{arguments.folder} is a float model; run `quantize --exportable` first."
            )
        check_not_foreign(folder)
        tokenizer, model = tokenizer_to_copy(folder), load_model(folder)
        advice = target.write(model, out, replace(chosen, tokenizer=tokenizer))
    if advice:
        print(advice)
    print(f"saved to {arguments.out}")
