"""The kernels that real models launch, found by running the back end on tensors without values."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import torch
from stand_in import PROCESSORS
from torch import Tensor

from torchao_npu.config import ALL_SCHEMES, GROUPED_SCHEMES, formats_for
from torchao_npu.formats import FLOAT_DTYPES
from torchao_npu.kernels import BoundLinear, Norm, PackedWeight
from torchao_npu.kernels.cuda import launching, multiplier, quantizer
from torchao_npu.kernels.cuda.linear import TritonLinear
from torchao_npu.kernels.cuda.plans import groups_of, plan_experts, plan_matmul
from torchao_npu.kernels.registry import KERNELS


class Model(NamedTuple):
    hidden: int
    intermediate: int
    key_width: int
    has_qkv_bias: bool = False


MODELS = {
    "Llama-3-8B": Model(4096, 14336, 1024),
    "Qwen2.5-7B": Model(3584, 18944, 512, has_qkv_bias=True),
    "Llama-3-70B": Model(8192, 28672, 1024),
}
# Experts, then the outputs and inputs of each: Qwen3-30B-A3B's first weight, Mixtral's second.
EXPERTS = ((128, 1536, 2048), (8, 4096, 14336))
_AWKWARD_WIDTH = 64 * 257  # no model has it, but its right factor takes several tiles
_QUANTIZER_SCHEMES = ("w4a4", "w4a8", "w8a8", "qqq")  # each has its own bits, order or transform
_MATMUL_SCHEMES = ("w4a8", "w8a8", "qqq", "qqq-g128", *GROUPED_SCHEMES)  # each has its own loop
_GROUP_QUANTIZER_SCHEMES = ("mxfp4", "mxfp4-a8", "w4a4-g32")
_TOKEN_COUNTS = (1, 17, *range(65, 32768, 64))  # a plan changes only with the tiles of tokens


class Launch(NamedTuple):
    """The arguments of `launching.launch`."""

    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]
    options: launching.Options

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def is_quantizer(self) -> bool:
        return self.kernel.arg_names[0] == "tokens"

    def signature(self) -> dict[str, Any]:
        """All that Triton compiles in. Of other arguments it holds the type, or None."""
        kinds = [_kind(argument) for argument in self.arguments]
        return dict(zip(self.kernel.arg_names, [*kinds, *self.constants], strict=False))


def _kind(argument: Any) -> str | None:
    if isinstance(argument, Tensor):
        return str(argument.dtype).removeprefix("torch.")
    return None if argument is None else type(argument).__name__


def card(capability: int) -> launching.Card:
    return launching.Card(capability, PROCESSORS[capability])


def without_replays() -> AbstractContextManager[object]:
    """A layer that repeats its last launches would miss a replaced plan or launcher."""
    return mock.patch.object(TritonLinear, "linear", TritonLinear.planned_linear)


@contextmanager
def intercepted(**stand_ins: Callable[..., object]) -> Iterator[None]:
    """Replaces functions of `launching` in every module that launches kernels."""
    with ExitStack() as stack:
        stack.enter_context(without_replays())
        for module in (quantizer, multiplier):
            stack.enter_context(mock.patch.multiple(module, **stand_ins))
        yield


def record(capability: int, run: Callable[[], object]) -> list[Launch]:
    """What `run` would launch on this card. It must bind its layers itself."""
    found: list[Launch] = []
    with intercepted(
        launch=lambda *values: found.append(Launch(*values)), card_of=lambda _: card(capability)
    ):
        run()
    return found


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


@cache
def _formats(scheme: str, width: int) -> Any:
    return formats_for(ALL_SCHEMES[scheme](), width)


def bind(scheme: str, *shape: int, calibrated: bool = False) -> BoundLinear:
    """`shape` is (outputs, inputs), after the number of experts if there are any."""
    *experts, n, k = shape
    formats, rule = _formats(scheme, k)
    inputs = {side: factor.to("meta") for side, factor in rule.tensors().items()}
    signatures = formats.signatures(n, rule.padded_width)
    stored = {name: empty(*experts, *size, dtype=kind) for name, (size, kind) in signatures.items()}
    if calibrated:
        inputs |= {"shift": empty(k), "pre_scale": empty(k)}
        stored["bias_correction"] = empty(n)
    weight = PackedWeight(formats, n, rule.padded_width, **stored)
    return KERNELS["cuda"].bind(rule.with_tensors(**inputs), weight)


def layers_of(model: Model) -> Iterator[tuple[int, int, bool]]:
    """Outputs, inputs, and whether there is a bias. Joined layers are among them."""
    hidden, wide, keys, has_bias = model
    for outputs in (hidden, keys, hidden + 2 * keys):
        yield outputs, hidden, has_bias
    for outputs in (hidden, wide, 2 * wide):
        yield outputs, hidden, False
    yield hidden, wide, False


def all_launches(capability: int) -> list[Launch]:
    """One for each distinct binary."""
    found, matmuls = {}, partial(_run_matmuls, card(capability))
    for run, wants_quantizers in ((_run_quantizers, True), (matmuls, False)):
        for launch in record(capability, run):
            if launch.is_quantizer == wants_quantizers:
                key = launch.name, *launch.signature().values(), launch.options
                found.setdefault(key, launch)
    return list(found.values())


def _run_quantizers() -> None:
    for model, scheme, dtype, calibrated in product(
        MODELS.values(), _QUANTIZER_SCHEMES + _GROUP_QUANTIZER_SCHEMES, FLOAT_DTYPES, (False, True)
    ):
        for width in (model.hidden, model.intermediate):
            layer = bind(scheme, 64, width, calibrated=calibrated)
            layer.linear(x := empty(1, width, dtype=dtype))
            if width == model.hidden:
                layer.quantize(x, norm := Norm(empty(width), None, 1e-5))
                layer.add_quantize(x, x, norm)
    for dtype in (torch.bfloat16, torch.float32):
        bind("w4a8", 64, _AWKWARD_WIDTH).linear(empty(1, _AWKWARD_WIDTH, dtype=dtype))


def _run_matmuls(gpu: launching.Card) -> None:
    tokens = partial(empty, dtype=torch.bfloat16)
    for model, scheme, calibrated in product(MODELS.values(), _MATMUL_SCHEMES, (False, True)):
        for n, k, has_bias in layers_of(model):
            layer, bias = bind(scheme, n, k, calibrated=calibrated), tokens(n) if has_bias else None
            sizes = layer.weight.scheme.layout.name, groups_of(layer.weight.scheme), n, k, gpu
            for count in {plan_matmul(each, *sizes): each for each in _TOKEN_COUNTS}.values():
                layer.linear(x := tokens(count, k), bias)
                if k == model.hidden:  # tokens from `QuantizedActivation.from_hp`
                    layer.matmul(*layer.quantize(x), bias, x.dtype)
    for shape, scheme in product(EXPERTS, _MATMUL_SCHEMES):
        layer, ends = bind(scheme, *shape), empty(shape[0], dtype=torch.int32)
        formats = layer.weight.scheme
        sizes = shape[0], formats.layout.name, groups_of(formats), shape[1], gpu
        for count in {plan_experts(each, *sizes): each for each in _TOKEN_COUNTS}.values():
            layer.grouped_matmul(*layer.quantize(tokens(count, shape[-1])), ends, torch.bfloat16)
