"""Times the whole `F.linear` call of each scheme on the CPU, beside PyTorch's own quantized layers.

    python benchmarks/linear.py [--shape 4096 4096] [--tokens 1 16 256] [--path avx2]

Each contestant cycles through enough copies of its layer that no weight stays in cache. They
take turns, and each one's best round counts. A wrong result stops the run before any timing.
"""

import argparse
import copy
import math
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchao.quantization import quantize_

import torchao_npu as tn
from torchao_npu.kernels.cpu import library

SCHEMES = {
    "w4a4": tn.NPUW4A4Config(weight_scale="absmax"),
    "w4a8": tn.NPUW4A8Config(weight_scale="absmax"),
    "qqq": tn.MarlinQQQConfig(weight_scale="absmax"),
    "qqq-g128": tn.MarlinQQQConfig(group_size=128, weight_scale="absmax"),
    "w8a8": tn.NPUW8A8Config(weight_scale="absmax"),
}
FBGEMM, ATEN = "fbgemm int8", "aten int4"
ROUND_PRODUCTS = 2**33  # a round stops early after this many, when memory no longer matters


class AtenInt4(nn.Module):
    """The weight-only kernel behind torchao's int4 CPU path, with groups of 128 where they fit."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.group_size = math.gcd(128, weight.shape[1])
        groups = weight.unflatten(1, (-1, self.group_size))
        scale = groups.abs().amax(-1, keepdim=True) / 7
        codes = ((groups / scale).round() + 8).flatten(1).int()
        self.packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        self.scales = torch.cat([scale, 0 * scale], -1).transpose(0, 1).bfloat16().contiguous()

    def forward(self, x: Tensor) -> Tensor:
        # Its float32 version is not vectorized, so the peer gets its faster dtype.
        return torch.ops.aten._weight_int4pack_mm_for_cpu(
            x.bfloat16(), self.packed, self.group_size, self.scales
        )


def build(name: str, layer: nn.Linear) -> nn.Module:
    if name == ATEN:
        return AtenInt4(layer.weight)
    model = nn.Sequential(copy.deepcopy(layer))
    if name == FBGEMM:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it is deprecated, and still the layer to beat
            return torch.ao.quantization.quantize_dynamic(model)[0]
    quantize_(model, SCHEMES[name])
    return model[0]


def check(name: str, contestant: nn.Module, layer: nn.Linear, x: Tensor) -> None:
    """Every contestant must approximate the float layer, and ours must match the reference."""
    y = contestant(x).float()
    expectations = [(layer(x), 0.3)]
    if name in SCHEMES:
        with tn.use_backend("reference"):
            expectations.append((contestant(x), 0.02))  # room for a few codes that round apart
    for expected, tolerance in expectations:
        error = float((y - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise SystemExit(f"{name} is wrong at {len(x)} tokens: relative error {error:.3f}")


def seconds_per_call(layers: list[Callable[[Tensor], Tensor]], x: Tensor) -> float:
    start = time.perf_counter()
    for layer in layers:
        layer(x)
    return (time.perf_counter() - start) / len(layers)


def run(options: argparse.Namespace) -> None:
    n, k = options.shape
    torch.manual_seed(0)
    layer = nn.Linear(k, n, bias=False)
    inputs = [torch.randn(tokens, k) for tokens in options.tokens]
    count = math.ceil(options.megabytes * 2**20 / (n * k / 2))
    contestants = {}
    for name in (FBGEMM, ATEN, *options.schemes):
        contestant = build(name, layer)
        for x in inputs:
            check(name, contestant, layer, x)
        contestants[name] = [copy.deepcopy(contestant) for _ in range(count)]

    best = {name: [math.inf] * len(inputs) for name in contestants}
    for column, x in enumerate(inputs):
        used = math.ceil(ROUND_PRODUCTS / (len(x) * n * k))
        for _ in range(options.rounds):
            for name, layers in contestants.items():
                best[name][column] = min(best[name][column], seconds_per_call(layers[:used], x))

    print(f"{n} x {k}, {library.paths[library.rank]}, {torch.get_num_threads()} threads")
    print(f"Milliseconds, and speed over the faster peer's (w8a8: over {FBGEMM}).")
    print(f"{'tokens':12}" + "".join(f"{tokens:>10}{'':8}" for tokens in options.tokens))
    for name, times in best.items():
        peers = best[FBGEMM] if name == "w8a8" else map(min, best[FBGEMM], best[ATEN])
        cells = (f"{t * 1e3:10.3f}{peer / t:7.2f}x" for t, peer in zip(times, peers, strict=True))
        print(f"{name:12}" + "".join(cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 4096), metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 16, 256))
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--megabytes", type=int, default=192, help="4-bit weights to cycle through")
    parser.add_argument("--path", choices=library.paths, help="default: the fastest")
    options = parser.parse_args()
    library.require()
    with torch.no_grad(), library.use_path(options.path or library.paths[0]):
        run(options)


if __name__ == "__main__":
    main()
