"""The time of a whole `F.linear` call for each scheme, beside its peers in the same run.

Each contestant cycles through enough copies of its layer that no weight stays in cache. They
take turns, and each one's best round counts. A wrong result stops the run before any timing.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchao.quantization import quantize_

from .._utils.extras import require
from ..config import ALL_SCHEMES
from ..kernels import use_backend
from .peers import peers
from .timing import seconds, warm_up, without_launch_costs

_ROUND_PRODUCTS = 2**33  # on a CPU a round ends after this many, when memory no longer matters
_LEAST_ACCELERATOR_CALLS = 48  # in a round, whose start and end cost about one small layer
_CHECKED_TOKENS = 64
_MOST_COPIES = 2000  # a layer that needs more to leave the cache is timed by its overhead anyway


@dataclass
class LayerTime:
    shape: tuple[int, int]  # (N, K)
    tokens: int
    name: str
    seconds: float
    speedups: dict[str, float]  # over each peer
    bandwidth_share: float  # weight bytes a second, over what the machine can read


@torch.no_grad()
def time_layers(
    shape: tuple[int, int],
    token_counts: Sequence[int],
    schemes: Sequence[str],
    device: torch.device,
    bandwidth: float,
    rounds: int,
    cycle_bytes: float,
) -> Iterator[LayerTime]:
    n, k = shape
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    # Asking for all the memory at once fails at once, where the copies would first fill it.
    cycled = min(cycle_bytes, _MOST_COPIES * n * k * dtype.itemsize) * (1 + len(schemes))
    needed = cycled + max(token_counts) * (n + k) * dtype.itemsize
    torch.empty(min(int(needed), 2**62), dtype=torch.uint8, device=device)
    torch.manual_seed(0)
    layer = nn.Linear(k, n, bias=False, device=device, dtype=dtype)
    others = peers(layer)
    built = {name: (make(layer), size * n * k) for name, (make, size) in others.items()}
    for name in schemes:
        ours = copy.deepcopy(layer)
        quantize_(ours, ALL_SCHEMES[name](weight_scale="absmax"))
        built[name] = ours, ours.weight.nbytes
    copies = {
        name: [
            copy.deepcopy(module) for _ in range(min(math.ceil(cycle_bytes / size), _MOST_COPIES))
        ]
        for name, (module, size) in built.items()
    }
    for tokens in token_counts:
        x = torch.randn(tokens, k, device=device, dtype=dtype)
        in_a_round = {name: _round(each, tokens * n * k, device) for name, each in copies.items()}
        for name, (module, _) in built.items():
            _check(name, module, layer, x, name in schemes)
        calls = {
            name: without_launch_costs(partial(_run_all, modules, x), device)
            for name, modules in in_a_round.items()
        }
        best = dict.fromkeys(calls, math.inf)
        for _ in range(rounds):
            for name, call in calls.items():
                if device.type == "cpu":
                    warm_up(partial(built[name][0], x))  # this copy is not one that is timed
                best[name] = min(best[name], seconds(call, device) / len(in_a_round[name]))
        for name, time in best.items():
            speedups = {peer: best[peer] / time for peer in others}
            yield LayerTime(shape, tokens, name, time, speedups, built[name][1] / time / bandwidth)


def plot(times: Sequence[LayerTime]) -> Any:
    """A figure of each scheme's speed over the fastest peer's, with one panel for each shape."""
    shapes = list(dict.fromkeys(time.shape for time in times))
    figure, axes = require("matplotlib.pyplot", "plot").subplots(
        1,
        len(shapes),
        figsize=(1.5 + 3 * len(shapes), 3.2),
        layout="constrained",
        squeeze=False,
        sharey=True,
    )
    for panel, shape in zip(axes[0], shapes, strict=True):
        for name in dict.fromkeys(t.name for t in times if t.name not in t.speedups):
            line = [t for t in times if (t.shape, t.name) == (shape, name)]
            ratios = [min(t.speedups.values()) for t in line]
            panel.plot([t.tokens for t in line], ratios, marker="o", label=name)
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set(title="{} x {}".format(*shape), xlabel="tokens", xscale="log")
    axes[0][0].set(ylabel="speed over the fastest peer's", ylim=(0, None))
    figure.legend(*axes[0][0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def _round(copies: list[nn.Module], products: int, device: torch.device) -> list[nn.Module]:
    """The layers that one round calls, in order."""
    if device.type == "cpu":
        return copies[: math.ceil(_ROUND_PRODUCTS / products)]
    return copies * math.ceil(_LEAST_ACCELERATOR_CALLS / len(copies))


def _run_all(modules: list[nn.Module], x: Tensor) -> None:
    for module in modules:
        module(x)


def _check(name: str, module: nn.Module, layer: nn.Linear, x: Tensor, ours: bool) -> None:
    """All of `x` runs, since kernels differ by token count. Some rows are compared."""
    rows = torch.arange(len(x) - 1, -1, -math.ceil(len(x) / _CHECKED_TOKENS), device=x.device)
    y, sample = module(x)[rows].float(), x[rows]
    expectations = [(layer(sample), 0.3)]
    if ours:
        with use_backend("reference"):
            expectations.append((module(sample), 0.05))  # room for a few codes that round apart
    # The size that outputs have on average, with room for chance where there are few.
    size = sample.float().norm() * layer.weight.float().norm() / math.sqrt(x.shape[1])
    size *= 1 + 2 / math.sqrt(y.numel())
    for expected, tolerance in expectations:
        if not (error := float((y - expected).norm() / size)) <= tolerance:
            raise ValueError(f"{name} is wrong at {len(x)} tokens: its error is {error:.1%}.")
