"""`torchao-npu generate`."""

import argparse
import sys
from typing import Any

import torch

from ..calibration.data.tokens import chat_ids
from ..checkpoints.reading.loading import load_config
from ..checkpoints.reading.tokenizer import needed_tokenizer
from ..decoder.decoding import growing_cache, replays_graphs, static_cache
from ..graph.caches import context_length
from .answering import TimedStreamer, check_text, load_for_answering, opening_messages, sampling
from .models import open_folder, print_size_and_kernels

# A compiled step is traced, run and recorded in its first calls, and its token comes a step late.
_COMPILING_STEPS = 4


def run(arguments: argparse.Namespace) -> None:
    prompt = _read_prompt(arguments.prompt)
    folder = open_folder(arguments.model)
    tokenizer, config = needed_tokenizer(folder), load_config(folder)
    ids, context = _encode(tokenizer, prompt, arguments.system), context_length(config)
    if len(ids) >= context:
        raise ValueError(f"The prompt has {len(ids)} tokens, but the model's context is {context}.")
    model = load_for_answering(folder, arguments)
    print_size_and_kernels(model)

    # An encoder-decoder model's answer follows a start token, and not the prompt.
    start = 1 if config.is_encoder_decoder else len(ids)
    new_tokens = min(arguments.max_new_tokens, context - start)
    may_compile = not (arguments.kv_bits or config.is_encoder_decoder)
    compiles = may_compile and new_tokens > _COMPILING_STEPS + 1 and replays_graphs(model)
    if compiles:
        print("decoding: a CUDA graph, compiled after the first token")
        cache = static_cache(model, start + new_tokens)
    else:
        cache = growing_cache(model, arguments.kv_bits)
    print()

    torch.manual_seed(arguments.seed)
    streamer = TimedStreamer(tokenizer, _COMPILING_STEPS if compiles else 0)
    inputs = torch.tensor([ids], device=arguments.device)
    with torch.inference_mode():
        model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=new_tokens,
            num_beams=1,  # beams cannot be streamed
            streamer=streamer,
            **(sampling(arguments) or {"do_sample": False}),
            **cache,
        )
    print(f"\n{streamer.speed()}")


def _read_prompt(prompt: str) -> str:
    if prompt == "-":
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # type: ignore[union-attr]
        prompt = sys.stdin.read().rstrip("\n")
    if not prompt.strip():
        raise ValueError("The prompt is empty; give the model some text.")
    check_text(prompt, "prompt")
    return prompt


def _encode(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    if tokenizer.chat_template:
        messages = [*opening_messages(system), {"role": "user", "content": prompt}]
        return chat_ids(tokenizer, messages, add_generation_prompt=True)
    if system:
        raise ValueError(
            "This model has no chat template, so it takes no --system; put that text in the prompt."
        )
    return tokenizer(prompt)["input_ids"]
