import pytest
import torch
from support import relative_error

from torchao_npu.algorithms import products
from torchao_npu.algorithms.statistics import InputMoments


@pytest.mark.parametrize("shape", [(40, 48), (2, 20, 48), (48,)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_product_and_its_gradients_equal_float64s(monkeypatch, shape, transposed):
    monkeypatch.setattr(products, "_FEWEST_PRODUCTS", 1)
    weight = torch.randn(48, 33).T if transposed else torch.randn(33, 48)
    operands = [each.requires_grad_() for each in (torch.randn(shape), weight, torch.randn(33))]
    x, weight, bias = exact = [each.detach().double().requires_grad_() for each in operands]
    found, wanted = products.linear(*operands), x @ weight.T + bias
    gradient = torch.randn_like(found)
    ours = found, *torch.autograd.grad(found, operands, gradient)
    theirs = wanted, *torch.autograd.grad(wanted, exact, gradient.double())
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_floats_that_the_processor_lacks_are_multiplied_in_float32(monkeypatch, dtype):
    monkeypatch.setattr(products, "_DTYPES", (torch.float32,))
    x, weight = torch.randn(20, 48, dtype=dtype, requires_grad=True), torch.randn(33, 48).to(dtype)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = products.linear(x, weight)
        (gradient,) = torch.autograd.grad(found.sum(), x)
    matmuls = [event.input_dtypes for event in profile.events() if event.name == "aten::mm"]
    assert matmuls == [["float", "float"]] * 2
    assert found.dtype == gradient.dtype == dtype
    assert relative_error(found, x.double() @ weight.double().T) < 2**-8
    assert relative_error(gradient, weight.double().sum(0).expand(20, -1)) < 2**-8


def test_the_rough_product_is_within_bfloat16s_rounding(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_PRODUCTS", 1)
    x, weight = torch.randn(2, 20, 48, requires_grad=True), torch.randn(33, 48)
    found, wanted = products.rough_linear(x, weight), x.double() @ weight.double().T
    ours, theirs = (torch.autograd.grad(y.square().sum(), x)[0] for y in (found, wanted))
    assert found.dtype == ours.dtype == torch.float32
    assert relative_error(found, wanted) < 2**-7 and relative_error(ours, theirs) < 2**-7


def test_paired_moments_average_their_rounding_away(monkeypatch):
    monkeypatch.setattr(products, "_FEWEST_PRODUCTS", 1)
    moments = InputMoments(300, torch.device("cpu"), 40, max_energy=1e9, massive_weight=0.25)
    x, x_float = torch.randn(32 * 64, 300) + 1, torch.randn(32 * 64, 40) + 1
    for piece in zip(x.split(64), x_float.split(64), strict=True):
        moments.add(*piece)
    assert relative_error(moments.finish().gram, x.double().T @ x.double()) < 2**-10
    assert relative_error(moments.cross, x.double().T @ x_float.double()) < 2**-10
