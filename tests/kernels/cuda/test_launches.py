"""What real layers would launch on each card, noted on tensors without values."""

import math
from functools import partial

import pytest
import torch

from torchao_npu.config import DYNAMIC_SCHEMES
from torchao_npu.doctor import health
from torchao_npu.kernels import Norm
from torchao_npu.transforms.rotations import kronecker_shape

pytest.importorskip("triton")
from launches import MODELS, all_launches, bind, empty, layers_of, record
from stand_in import PROCESSORS

from torchao_npu.kernels.cuda.factors import MAX_COLUMNS

tokens = partial(empty, dtype=torch.bfloat16)
each_card = pytest.mark.parametrize("capability", PROCESSORS, ids="sm_{}".format)


@each_card
@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
def test_every_processor_gets_a_block(capability, scheme):
    def run():
        layer = bind(scheme, 4096, 4096)
        for count in (17, *range(64, 513, 64), *range(65, 513, 64)):
            layer.linear(tokens(count, 4096))

    grids = [each.grid for each in record(capability, run) if each.name == "multiply"]
    assert len(grids) == 16 and min(map(math.prod, grids)) >= PROCESSORS[capability]


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
@pytest.mark.parametrize("count", [1, 17, 300, 4096])
def test_a_layer_is_two_launches_and_one_for_a_split(scheme, count):
    def run(n, k):
        bind(scheme, n, k, calibrated=True).linear(tokens(count, k))

    for n, k, _ in (layer for model in MODELS.values() for layer in layers_of(model)):
        quantizer, matmul, *rest = record(90, partial(run, n, k))
        assert quantizer.is_quantizer and matmul.name == "multiply"
        assert [each.name for each in rest] == ["add_splits"] * (matmul.grid[1] > 1)


@pytest.mark.parametrize("scheme", DYNAMIC_SCHEMES)
@pytest.mark.parametrize("count", [16, 4096])
def test_a_fused_norm_shares_the_launch_of_the_quantizer(scheme, count):
    def run():
        layer, x = bind(scheme, 14336, 4096, calibrated=True), tokens(count, 4096)
        norm = Norm(empty(4096), None, 1e-5)
        layer.matmul(*layer.quantize(x, norm), None, x.dtype)
        layer.matmul(*layer.add_quantize(x, x, norm)[:2], None, x.dtype)

    assert [each.is_quantizer for each in record(90, run)] == [True, False] * 2


@pytest.mark.parametrize("count", [16, 4096])
def test_experts_are_two_launches(count):
    def run():
        layer, ends = bind("w4a4", 8, 4096, 4096), empty(8, dtype=torch.int32)
        layer.grouped_matmul(*layer.quantize(tokens(count, 4096)), ends, torch.bfloat16)

    assert [each.name for each in record(90, run)] == ["mix_and_quantize", "multiply_groups"]


def test_the_rotation_of_every_width_up_to_32768_is_fused():
    assert max(kronecker_shape(width)[1] for width in range(1, 32769)) <= MAX_COLUMNS


def form_of(launch):
    signature = launch.signature()
    if signature.get("GROUP") and not launch.is_quantizer:
        return launch.name, signature["GROUP"], signature["ELEMENT"], signature["TOKENS"]
    settings = "LAYOUT", "TOKENS", "PRECISE", "TILE_ROWS", "TILE_COLUMNS", "BAND"
    return launch.name, *map(signature.get, settings), signature.get("SPLITS", 1) > 1


@pytest.mark.parametrize("capability", [89, 90], ids="sm_{}".format)
def test_doctor_reaches_every_kernel_and_tile_of_real_models(capability, monkeypatch):
    monkeypatch.setattr(health, "backend_device", torch.device)

    def run():
        for case in health.cases("cuda"):
            x = empty(case.tokens, case.inputs, dtype=case.dtype)
            if case.experts:
                layer, ends = bind(case.scheme, 4, *case[2:4]), empty(4, dtype=torch.int32)
                layer.grouped_matmul(*layer.quantize(x), ends, x.dtype)
            elif case.scheme != "w8a8-static":
                (layer := bind(case.scheme, *case[2:4])).linear(x)
                if layer.weight.scheme.has_exact_sums:
                    layer.accumulate(layer.quantize(x)[0])

    reached = {*map(form_of, record(capability, run))}
    assert {*map(form_of, all_launches(capability))} - reached == set()
