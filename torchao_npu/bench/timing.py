"""Timing calls on any device."""

import time
from collections.abc import Callable

import torch

_BANDWIDTH_BYTES = 1 << 29
_WARM_UP_SECONDS = 0.01


def seconds(call: Callable[[], object], device: torch.device) -> float:
    synchronize = getattr(torch, device.type).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def warm_up(call: Callable[[], object]) -> None:
    """Repeat a call until its threads are awake, and the previous contestant's have stopped."""
    end = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < end:
        call()


def without_launch_costs(call: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """On a GPU, a replay of the call as a CUDA graph, as servers run it."""
    call()
    if device.type != "cuda":
        return call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of several plain ways to read a large array."""
    array = torch.ones(_BANDWIDTH_BYTES // 4, device=device).view(-1, 4096)
    reads = (array.sum, array.amax, lambda: array @ array[0])
    return array.nbytes / min(seconds(read, device) for read in reads * 3)
