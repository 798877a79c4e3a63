"""llama.cpp's Q4_0 layer beside ours at 4096 x 4096, taking turns.

    pip install gguf
    python benchmarks/llama_cpp_q4.py path/to/llama-bench

llama.cpp has no layer to call, so it runs a model whose matrices all have this shape, and its
time is divided by their number. Its figure therefore includes attention and norms.
"""

import json
import subprocess
import sys
import tempfile

import gguf
import numpy as np
import torch

from torchao_npu.evaluation.layer_speed import time_layers

SIZE, BLOCKS, TOKENS = 4096, 3, (1, 16, 256)
LAYERS = [
    *(f"attn_{n}" for n in ("q", "k", "v", "output")),
    *(f"ffn_{n}" for n in ("gate", "up", "down")),
]


def write_gguf(path):
    file, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q4_0
    sizes = {"embedding_length": SIZE, "feed_forward_length": SIZE, "context_length": 512}
    sizes |= {"block_count": BLOCKS, "attention.head_count": 32, "vocab_size": 32}
    for key, value in sizes.items():
        file.add_uint32(f"llama.{key}", value)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("no_vocab")
    noise = (torch.randn(SIZE, SIZE) / 64).numpy()
    file.add_tensor("token_embd.weight", noise[:32])
    for norm in ("output", *(f"blk.{b}.{part}" for b in range(BLOCKS) for part in ("attn", "ffn"))):
        file.add_tensor(f"{norm}_norm.weight", np.ones(SIZE, np.float32))
    blocks = gguf.quantize(noise, kind)
    for name in (f"blk.{block}.{layer}.weight" for block in range(BLOCKS) for layer in LAYERS):
        file.add_tensor(name, blocks, raw_dtype=kind)
    for write in (
        file.write_header_to_file,
        file.write_kv_data_to_file,
        file.write_tensors_to_file,
    ):
        write()
    file.close()


def theirs(program, model, tokens):
    options = {
        "-m": model,
        "-p": tokens,
        "-n": 0,
        "-r": 2 + 32 // tokens,
        "-t": torch.get_num_threads(),
        "-o": "json",
    }
    words = [str(word) for pair in options.items() for word in pair]
    (result,) = json.loads(
        subprocess.run([program, *words], capture_output=True, check=True).stdout
    )
    return min(result["samples_ns"]) / 1e9 / (BLOCKS * len(LAYERS))


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".gguf") as model:
        write_gguf(model.name)
        for time in time_layers((SIZE, SIZE), TOKENS, ["w4a4"], torch.device("cpu"), 1, 5, 2e8):
            if time.name == "w4a4":
                peer = theirs(sys.argv[1], model.name, time.tokens)
                times = f"llama.cpp {peer * 1e3:.3f} ms, w4a4 {time.seconds * 1e3:.3f} ms"
                print(f"{time.tokens} tokens: {times}, {peer / time.seconds:.2f}x")
