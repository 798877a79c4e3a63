import json
import subprocess
import sys
from os import environ
from pathlib import Path

import pytest
import torch
from support import DTYPES, quantized_linear, relative_error
from torch.utils._pytree import tree_map_only

import torchao_npu as tn
from torchao_npu.kernels import Norm, TokenRule, cuda, reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
STATIC = {"static_scale": torch.tensor([0.02]), "static_offset": torch.tensor([-11.0])}


def run(function, device, *operands):
    results = function(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), operands))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


@pytest.mark.parametrize(
    "shape", [(1, 70, 2100), (16, 130, 77), (17, 64, 258), (1100, 9, 131), (257, 200, 144)], ids=str
)
def test_sums_are_exact_in_every_variant(cuda_device, make_weight, layout, shape, monkeypatch):
    monkeypatch.setattr("torchao_npu.kernels.cuda.operators._processors", lambda device: 4)
    m, n, k = shape
    weight, integers, _ = make_weight(layout, n, k, extras=True)
    codes = torch.randint(-128, 128, (m, k), dtype=torch.int8)
    sums = run(cuda.accumulate, cuda_device, codes, 8, weight)
    assert torch.equal(sums.long(), codes.long() @ integers.T + weight.quant_bias)


@pytest.mark.parametrize("layout", ["int4pack", "int8"])
def test_extreme_codes_do_not_overflow(cuda_device, make_weight, layout):
    weight, integers, _ = make_weight(
        layout, 1, 65536, fill=torch.tensor(-128 if layout == "int8" else -8)
    )
    codes = torch.tensor([[-128], [127]], dtype=torch.int8).expand(2, 65536)
    assert torch.equal(
        run(cuda.accumulate, cuda_device, codes, 8, weight).long(), codes.long() @ integers.T
    )


@pytest.mark.parametrize("k", [96, 2048])
def test_the_epilogue_equals_the_reference(cuda_device, make_weight, layout, k):
    weight = make_weight(layout, 77, k, extras=True)[0]
    for dtype in DTYPES:
        codes = torch.randint(-8, 8, (3, k), dtype=torch.int8)
        operands = codes, torch.rand(3), 4, weight, torch.randn(77).to(dtype), dtype
        # The interpreter truncates to bfloat16, where a GPU rounds.
        tolerance = {} if dtype == torch.bfloat16 else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(
            run(cuda.matmul, cuda_device, *operands), reference.matmul(*operands), **tolerance
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "shape", [(24, 24, 0), (9, 15, 4), (112, 128, 0), (2, 136, 0), (1, 5000, 0)], ids=str
)
def test_codes_agree_with_the_reference(cuda_device, shape, bits, dtype):
    rows, columns, padding = shape
    width = rows * columns - padding
    factors = [None if rows == 1 else torch.linalg.qr(torch.randn(n, n)).Q for n in (rows, columns)]
    rule = TokenRule(
        width, rows, columns, bits, 0.85, torch.randn(width), torch.rand(width), *factors
    )
    x, norm = torch.randn(4, width).to(dtype), Norm(torch.randn(width), torch.randn(width), 0.1)
    for operands in ((x, rule), (x, rule._replace(**STATIC) if bits == 8 else rule, norm)):
        codes, scale = run(cuda.quantize, cuda_device, *operands)
        wanted, wanted_scale = reference.quantize(*operands)
        gaps = (codes.int() - wanted).abs()
        assert gaps.max() <= 1 and gaps.float().mean() <= (2e-3 if dtype == torch.float32 else 0.01)
        torch.testing.assert_close(scale, wanted_scale, rtol=2e-3, atol=0)


def test_a_layer_with_empty_zero_huge_and_nan_tokens(cuda_device, config):
    layer, _ = quantized_linear(config, bias=False, dtype=torch.float16)
    layer.weight.scale /= 64
    x = torch.randn(4, 512).half()[:, ::2]
    x[0], x[1], x[2, 7] = 0, 65504, torch.nan
    wanted = layer(x)
    with tn.use_backend("cuda"):
        assert layer.to(cuda_device)(x[:0].to(cuda_device)).shape == (0, 64)
        assert tn.summary(layer)[0].kernel == "cuda-triton"
        y = layer(x.to(cuda_device)).cpu()
    assert not y[0].any() and y[2].isnan().all()
    assert relative_error(y[1::2], wanted[1::2]) < 0.02


def test_a_wrong_operand_never_reaches_a_kernel(cuda_device, make_weight):
    weight = make_weight("int4pack", 8, 64)[0]
    with pytest.raises(ValueError, match=r"qdata must be .* \(8, 8\)"):
        run(
            cuda.accumulate,
            cuda_device,
            torch.ones(1, 64).char(),
            4,
            weight._replace(qdata=weight.qdata[1:]),
        )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_replays_the_layer(config):
    layer, x = quantized_linear(config)[0].cuda(), torch.randn(3, 256, device="cuda")
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_to_tensor_core_code(cuda_device, capability):
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability)]
    process = subprocess.run(
        command, env=environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    kernels = json.loads(process.stdout)
    products = [kernel for kernel in kernels if kernel["name"] == "multiply"]
    assert (
        len(products) == 4 * 3
    )  # many token counts were launched, but each layout has three variants
    assert all(kernel["int8_tensor_cores"] for kernel in products)
    assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024  # the least that Ampere offers
