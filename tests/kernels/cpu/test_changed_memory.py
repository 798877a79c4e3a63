"""Tensors whose memory or shape changed under them. The C++ must never see one."""

import pytest
import torch
import torch.nn.functional as F
from support import CONFIGS, quantized_linear, relative_error

import torchao_npu as tn
from torchao_npu.kernels import placement
from torchao_npu.tensor.weight import kernel_for

pytestmark = pytest.mark.usefixtures("no_grad")


def shrunk(tensor):
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes() - 1)
    return tensor


def test_arguments_that_end_past_their_storage_are_refused():
    weight, x = quantized_linear(CONFIGS["w4a4"])[0].weight, torch.randn(3, 256)
    short_codes, short_scale = (tn.QuantizedActivation.from_hp(x, weight) for _ in range(2))
    shrunk(short_codes.qdata), shrunk(short_scale.scale)
    for name, tokens, bias in (
        ("x", shrunk(x.clone()), None),
        ("x", shrunk(torch.randn(256, 3).T), None),
        ("x", shrunk(torch.randn(4, 256)[1:]), None),
        ("bias", x, shrunk(torch.ones(64))),
        ("codes", short_codes, None),
        ("token_scale", short_scale, None),
    ):
        with pytest.raises(ValueError, match=f"{name} has no memory"):
            F.linear(tokens, weight, bias)


ROUTES = {
    "bound layer": lambda x, w: F.linear(x, w),
    "operator": lambda x, w: torch.ops.torchao_npu.linear.parts(x, None, *w.operands()),
}


@pytest.mark.parametrize("run", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("inference", [False, True])
def test_new_strides_or_a_new_shape_at_the_same_address_are_seen(run, inference):
    with torch.inference_mode(inference):
        weight, x = quantized_linear(CONFIGS["w4a8"])[0].weight, torch.randn(3, 256)
        before = run(x, weight)
        weight.left.t_()
        with tn.use_backend("reference"):
            wanted = F.linear(x, weight)
        assert relative_error(run(x, weight), wanted) < 0.01 < relative_error(before, wanted)
        weight.left.t_()
        assert torch.equal(run(x, weight), before)
        weight.qdata.resize_(4, 32)
        with pytest.raises(ValueError, match="qdata must have shape"):
            run(x, weight)


@pytest.mark.parametrize("reads_structs", [True, False])
def test_a_part_that_was_swapped_for_another_is_seen(monkeypatch, reads_structs):
    if not reads_structs:  # as with a torch that lays its tensors out otherwise
        monkeypatch.setattr(placement, "placement_spans", lambda tensor: None)
    weight, x = quantized_linear(CONFIGS["w4a8"])[0].weight, torch.randn(3, 256)
    before = F.linear(x, weight)
    bound = kernel_for(weight, x)
    assert torch.equal(F.linear(x, weight), before) and kernel_for(weight, x) is bound
    torch.utils.swap_tensors(weight.scale, 2 * weight.scale)
    assert torch.equal(F.linear(x, weight), 2 * before)
