"""Prefill and decode speed of whole models through `generate`, taking turns in one run."""

import math
import time
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.torch import allowing_recompiles
from ..decoder.decoding import growing_cache, replays_graphs, static_cache
from ..graph.caches import cache_keyword
from .memory import peak_growth
from .timing import seconds


class Contestant(NamedTuple):
    name: str
    model: Any
    kv_bits: int | None = None


class Workload(NamedTuple):
    batch: int
    prompt_tokens: int
    new_tokens: int  # after the first, which the prompt's pass gives


@dataclass
class ModelSpeed:
    name: str
    bytes: int
    prefill: float  # tokens a second, of all sequences together
    decode: float
    batch: int
    prompt_tokens: int
    peak_bytes: int  # the weights, and the most that generating takes besides


def time_models(
    contestants: list[Contestant], workloads: list[Workload], rounds: int, compiled: bool
) -> list[ModelSpeed]:
    """Each one's best round counts. Compiled models are followed by their eager forms."""
    speeds = []
    for workload in workloads:
        suffix = ", eager" if compiled else ""
        runs = {each.name + suffix: GenerateRun(each, workload, compiled) for each in contestants}
        if compiled:  # which needs a static cache, and so not ours
            plain = (each for each in contestants if each.kv_bits is None)
            runs = {each.name: _CompiledRun(each, workload) for each in plain} | runs
        # All the models pass through one function, which Dynamo would compile only eight times.
        with allowing_recompiles(8 * len(runs) * len(workloads)):
            speeds += _take_turns(runs, workload, rounds)
    return speeds


def _take_turns(runs: dict[str, Any], workload: Workload, rounds: int) -> list[ModelSpeed]:
    best = {name: [math.inf, math.inf] for name in runs}
    for _ in range(rounds + 1):  # the first round also binds and compiles
        for name, run in runs.items():
            best[name] = list(map(min, best[name], run.times()))
    batch, prompt_tokens, new_tokens = workload
    speeds = []
    for name, (first, rest) in best.items():
        run = runs[name]
        size = sum(parameter.nbytes for parameter in run.model.parameters())
        rates = batch * prompt_tokens / first, batch * new_tokens / rest
        peak = size + peak_growth(run.times, run.device)
        speeds.append(ModelSpeed(name, size, *rates, batch, prompt_tokens, peak))
    return speeds


class GenerateRun:
    """Greedy generation from random tokens. It is its own streamer, to note when tokens arrive.

    On a GPU it decodes as the `generate` command does, by a CUDA graph, unless it is `eager`.
    """

    def __init__(self, contestant: Contestant, workload: Workload, eager: bool = False) -> None:
        _, self.model, self.kv_bits = contestant
        self.device, self.new_tokens = self.model.device, workload.new_tokens
        self.keyword = cache_keyword(self.model)
        vocabulary = self.model.get_input_embeddings().num_embeddings
        generator = torch.Generator().manual_seed(0)
        self.prompt = torch.randint(vocabulary, workload[:2], generator=generator).to(self.device)
        self._arrivals: list[float] = []
        # One cache for all rounds, since the graph would be recorded again for new addresses.
        self._static: dict[str, Any] = {}
        if not (eager or self.kv_bits) and replays_graphs(self.model):
            self._static = static_cache(self.model, workload.prompt_tokens + self.new_tokens + 1)

    @torch.inference_mode()
    def times(self) -> tuple[float, float]:
        """Seconds from the call to the first new token, and from there to the last."""
        if self._static:
            self._static[self.keyword].reset()
        self._arrivals, start = [], time.perf_counter()
        cache = self._static or growing_cache(self.model, self.kv_bits)
        self.model.generate(
            self.prompt,
            attention_mask=torch.ones_like(self.prompt),
            max_new_tokens=self.new_tokens + 1,
            do_sample=False,
            num_beams=1,
            eos_token_id=None,
            streamer=self,
            **cache,
        )
        _prompt, first, *_, last = self._arrivals
        return first - start, last - first

    def put(self, ids: Tensor) -> None:
        """`generate` has copied `ids` to the host, so the device is done with them."""
        self._arrivals.append(time.perf_counter())

    def end(self) -> None:
        pass


class _CompiledRun(GenerateRun):
    """A loop of its own, since `generate` compiles nothing on a CPU, and never the prompt."""

    def __init__(self, contestant: Contestant, workload: Workload) -> None:
        from transformers import StaticCache

        super().__init__(contestant, workload, eager=True)
        self.cache = StaticCache(self.model.config, workload.prompt_tokens + workload.new_tokens)
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        compiled = partial(torch.compile, fullgraph=True, dynamic=False)
        self.prefill = compiled(partial(self._next_token, cache=None))
        self.step = compiled(self._next_token, mode=mode)

    @torch.inference_mode()
    def times(self) -> tuple[float, float]:
        self.cache.reset()
        first = self._next_token(self.prompt, self.cache)

        def decode() -> None:
            token = first
            for _ in range(self.new_tokens):
                token = self.step(token, self.cache).clone()

        prefill = partial(self.prefill, self.prompt)
        return seconds(prefill, self.device), seconds(decode, self.device)

    def _next_token(self, ids: Tensor, cache: Any) -> Tensor:
        output = self.model(
            ids, use_cache=cache is not None, logits_to_keep=1, **{self.keyword: cache}
        )
        return output.logits.argmax(-1)
