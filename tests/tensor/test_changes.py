"""Writing into a quantized weight, or into the tensors that it holds."""

import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import CONFIGS, quantized_linear, relative_error
from torch import nn
from torch.autograd import forward_ad
from torchao.quantization import quantize_

import torchao_npu as tn

pytestmark = pytest.mark.usefixtures("no_grad")


def calibrated(config=CONFIGS["w4a8"]):
    layer = nn.Linear(64, 64, bias=False)
    tn.calibrate_(layer, config, [torch.randn(600, 64) + 2])
    return layer


def reloaded(weight):
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


VIEWS = (lambda w: w, lambda w: w.data, lambda w: w.t().t(), lambda w: w.split(64)[0])


@given(
    st.sampled_from(list(CONFIGS.values())),
    st.sampled_from([None, "block"]),
    st.sampled_from([0, 256]),
    st.sampled_from(VIEWS),
)
def test_copying_into_some_inputs_never_changes_the_others(config, rotation, start, view):
    config = replace(config, rotation=rotation)
    weight = quantized_linear(config, 512)[0].weight
    before, other = weight.clone(), quantized_linear(config, 256, seed=1)[0].weight
    with pytest.raises(ValueError, match="whole rows share a scale"):
        view(weight.data.narrow(1, start, 256)).copy_(other)
    assert torch.equal(weight, before)
    # The other half has the same scales, so it may be copied.
    view(weight.data.narrow(1, start, 256)).copy_(before.narrow(1, 256 - start, 256))
    half = before.get_plain().codes[:, 256 - start : 512 - start]
    assert torch.equal(weight.get_plain().codes, half.repeat(1, 2))


def test_a_slice_does_not_take_another_constant():
    weight = calibrated(tn.NPUW4A8Config(rotation=None)).weight
    other = weight.with_tensors(bias_correction=weight.bias_correction + 1)
    with pytest.raises(ValueError, match="other scales"):
        weight.data[:, :32].copy_(other[:, :32])


@pytest.mark.parametrize("config", [*CONFIGS.values(), tn.NPUW8A8Config(static=True)], ids=str)
def test_scaling_by_a_number_scales_the_output(config):
    layer, x = calibrated(config), torch.randn(5, 64) + 2
    before = layer(x)
    layer.weight.div_(8)
    assert torch.equal(layer(x), before / 8)
    layer.weight.data *= torch.tensor(24.0)
    assert relative_error(layer(x), 3 * before) < 1e-6


def test_scaling_that_the_scales_cannot_express_is_refused():
    weight = quantized_linear(CONFIGS["w8a8"])[0].weight
    before = weight.clone()
    for target, factor in (
        (weight, -1),
        (weight, 0),
        (weight, torch.ones(256)),
        (weight[:, :8], 2),
    ):
        with pytest.raises(NotImplementedError, match="does not support"):
            target.mul_(factor)
    assert torch.equal(weight, before)


CHANGES = {
    "assigned": lambda w: setattr(w, "left", w.left.flip(0).contiguous()),
    "removed": lambda w: setattr(w, "shift", None),
    "in place": lambda w: w.pre_scale[:9].mul_(2),
    "through an alias": lambda w: w.data.right.neg_(),
    "new clip": lambda w: setattr(w, "spec", replace(w.spec, clip_ratio=0.5)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_fingerprint_follows_every_change(change):
    layer, x = calibrated(), torch.randn(5, 64)
    old = tn.QuantizedActivation.from_hp(x, layer.weight)
    layer(old)
    change(layer.weight)
    for weight in (layer.weight[:32], layer.weight):
        with pytest.raises(ValueError, match="another transform"):
            F.linear(old, weight)
    assert torch.equal(layer(tn.QuantizedActivation.from_hp(x, layer.weight)), layer(x))
    assert torch.equal(F.linear(x, reloaded(layer.weight)), layer(x))


def test_a_change_that_pytorch_does_not_count_is_saved_all_the_same():
    layer, x = calibrated(), torch.randn(5, 64)
    layer.weight.pre_scale.numpy()[:9] *= 2
    assert torch.equal(F.linear(x, reloaded(layer.weight)), layer(x))


def test_an_empty_weight_is_filled_through_its_views():
    wanted = quantized_linear(CONFIGS["w4a4"])[0].weight
    quantize_(layer := nn.Linear(256, 64, device="meta"), CONFIGS["w4a4"])
    layer.to_empty(device="cpu")
    for start in (0, 32):
        layer.weight.data[start : start + 32].copy_(wanted[start : start + 32])
    assert torch.equal(layer.weight, wanted)


def test_forward_mode_ad_is_refused_wherever_a_tangent_would_be_lost():
    model = nn.Sequential(tn.RMSNorm(256), quantized_linear(CONFIGS["w4a8"])[0])
    assert tn.fuse_norms_(model) == 1
    (norm, layer), x = model, torch.randn(2, 256)
    wanted = model(x)
    with forward_ad.dual_level():
        dual, bias = (forward_ad.make_dual(t, torch.ones_like(t)) for t in (x, layer.bias.data))
        for call in (
            lambda: layer(dual),
            lambda: F.linear(x, layer.weight, bias),
            lambda: norm(dual),
            lambda: norm(x, dual),
            lambda: tn.QuantizedActivation.from_hp(dual, layer.weight),
        ):
            with pytest.raises(NotImplementedError, match="forward-mode"):
                call()
        assert torch.equal(model(x), wanted)


def test_a_slice_with_other_small_tensors_still_shares_its_scales():
    config = tn.NPUW4A8Config(rotation=None)
    weight, other = (quantized_linear(config, seed=seed)[0].weight.data for seed in (0, 1))
    before = weight.dequantize()
    with pytest.raises(ValueError, match="whole rows share a scale"):
        weight[:, :64].with_tensors(shift=None).copy_(other[:, :64])
    assert torch.equal(weight.dequantize(), before)
