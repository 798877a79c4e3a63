"""Peak memory of the jobs that must not hold a whole float model, on a synthetic 1B Llama.

    python benchmarks/memory.py FOLDER make quantize on-load export calibrate

Each job runs in its own process. Its figure is the most anonymous memory (Linux's RssAnon, read
every few milliseconds) beyond what the process held when the job began.
"""

import multiprocessing
import re
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import torchao_npu as tn
from torchao_npu import cli

SHARD_BYTES = 500_000_000
SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 80,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 49152,
}


def held():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def measured(label):
    samples, done, start = [held()], threading.Event(), time.process_time()

    def watch():
        while not done.wait(0.003):
            samples.append(held())

    threading.Thread(target=watch).start()
    try:
        yield
    finally:
        done.set()
    seconds = time.process_time() - start
    print(f"{label}: {(max(samples) - samples[0]) / 1e6:.0f} MB, {seconds:.0f} core seconds")


def make(folder):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**SIZES)).bfloat16()
    for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.uniform_(*((-0.03, 0.03) if parameter.dim() > 1 else (0.5, 1.5)))
    model.save_pretrained(folder / "float", max_shard_size=SHARD_BYTES)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder / "float")
    (folder / "text.txt").write_text(" ".join(map(str, range(2000))))


def quantize(folder, *options):
    with measured(" ".join(("quantize", *options))):
        cli.main(["quantize", str(folder / "float"), str(folder / "out"), "--overwrite", *options])


def calibrate(folder):
    quantize(folder, "--calibration", str(folder / "text.txt"), "--calibration-windows", "2")


def on_load(folder):
    options = tn.quantization_config(folder / "float", tn.NPUW4A4Config())
    with measured("from_pretrained with a quantization_config"):
        AutoModelForCausalLM.from_pretrained(folder / "float", quantization_config=options)


def export(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "out")
    with measured("export_ascend"):
        tn.export_ascend(model, folder / "ascend", overwrite=True, max_shard_size=SHARD_BYTES)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        job = {job.__name__: job for job in (make, quantize, calibrate, on_load, export)}[
            name.replace("-", "_")
        ]
        process = multiprocessing.get_context("spawn").Process(target=job, args=[Path(sys.argv[1])])
        process.start()
        process.join()
