"""A fused norm writes its codes in the order of its reader's matmul. Others can still read them."""

import pytest
import torch
import torch.nn.functional as F
from support import CONFIGS, quantized_linear, relative_error

import torchao_npu as tn
from torchao_npu.kernels import Norm
from torchao_npu.tensor.activation import quantize_input

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("count", [3, 20])
def test_any_layout_and_back_end_reads_them(cuda_device, count):
    torch.manual_seed(0)
    weight = quantized_linear(CONFIGS["w4a8"])[0].weight.to(cuda_device)
    tiles = weight.to_layout(tn.MarlinQQQLayout())
    x = torch.randn(2, count, 256, device=cuda_device)
    norm = Norm(x.new_ones(256), None, 0.0)
    with tn.use_backend("reference"):
        wanted = F.linear(F.rms_norm(x, (256,), eps=0.0), weight)
    with tn.use_backend("cuda"):
        tokens = quantize_input(x, weight, norm)
        found, by_tiles = F.linear(tokens, weight), F.linear(tokens, tiles)
    assert tokens.qdata.dtype is torch.uint8 and relative_error(found, wanted) < 0.002
    assert relative_error(by_tiles, found) < 1e-6
    assert relative_error(F.linear(tokens.cpu(), weight.cpu()), found.cpu()) < 1e-6


def test_a_tracer_expects_them(cuda_device):
    weight = quantized_linear(CONFIGS["w4a4"])[0].weight.to(cuda_device)
    x, gain = torch.randn(3, 256, device=cuda_device), torch.ones(256, device=cuda_device)
    with tn.use_backend("cuda"):
        for norm_weight in (gain, None):
            torch.library.opcheck(
                torch.ops.torchao_npu.quantize_tokens.parts,
                (x, norm_weight, None, 1e-6, *weight.operands()),
                test_utils="test_faketensor",
            )
