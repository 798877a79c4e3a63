"""CPU seconds to load and to quantize a tiny Llama of 8 and of 80 blocks. Linear cost gives 10x.

python benchmarks/depth.py
"""

import contextlib
import io
import tempfile
import time
from pathlib import Path

import transformers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import torchao_npu as tn
from torchao_npu import cli

DEPTHS = (8, 80)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 256}
REPEATS = 3


def quantize(folder):
    with contextlib.redirect_stdout(io.StringIO()):
        status = cli.main(["quantize", str(folder / "float"), str(folder / "out"), "--overwrite"])
    assert status == 0


def load(folder):
    AutoModelForCausalLM.from_pretrained(folder / "out")


def quantize_on_load(folder):
    options = tn.quantization_config(folder / "float", tn.NPUW4A4Config())
    AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=options)


def seconds(job, folder):
    start = time.process_time()
    job(folder)
    return time.process_time() - start


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(depth)) for depth in DEPTHS]
        for folder, depth in zip(folders, DEPTHS, strict=True):
            model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=depth))
            model.save_pretrained(folder / "float")
        for job in (quantize, load, quantize_on_load):
            shallow, deep = (min(seconds(job, each) for _ in range(REPEATS)) for each in folders)
            print(f"{job.__name__}: {shallow:.2f} s and {deep:.2f} s, {deep / shallow:.1f}x")
