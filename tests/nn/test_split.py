import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from support import CONFIGS, quantized_linear, tiny_model
from torchao.quantization import quantize_

import torchao_npu as tn


@pytest.mark.parametrize(
    "shape", [(256,), (0, 256), (3, 256), (2, 1, 256), (2, 3, 2, 256)], ids=str
)
def test_two_steps_equal_the_plain_call(config, shape):
    layer, x = quantized_linear(config)[0], torch.randn(shape)
    split = tn.SplitLinear(layer)
    q = split.quantize(x)
    assert isinstance(q, tn.QuantizedActivation)
    assert torch.equal(split.matmul(q), layer(x)) and torch.equal(split(x), layer(x))
    assert torch.equal(split.matmul(q, layer.bias), layer(x))
    torch.testing.assert_close(split.matmul(q, 0 * layer.bias), layer(x) - layer.bias)


def test_static_and_conv1d_layers_split():
    static, x = torch.nn.Linear(128, 8), torch.randn(300, 128)
    tn.calibrate_(static, tn.NPUW8A8Config(static=True), [x])
    quantize_(gpt2 := tiny_model("gpt2"), CONFIGS["w4a4"], filter_fn=tn.skip_head)
    for layer in (static, gpt2.transformer.h[0].mlp.c_fc):
        split = tn.SplitLinear(layer)
        assert torch.equal(split.matmul(split.quantize(x)), layer(x))


class ReplicatedOp:
    pass


@pytest.mark.parametrize(
    ("attributes", "splits"),
    [
        ({"gather_output": True}, False),
        ({"custom_op": SimpleNamespace()}, False),
        ({"custom_op": ReplicatedOp()}, True),
        (None, False),
    ],
)
def test_a_float_or_communicating_layer_runs_whole(attributes, splits):
    layer = torch.nn.Linear(256, 64) if attributes is None else quantized_linear(CONFIGS["w4a4"])[0]
    vars(layer).update(attributes or {})
    calls, split, x = [], tn.SplitLinear(layer), torch.randn(3, 256)
    wanted = layer(x)
    layer.register_forward_hook(lambda _, args, y: calls.append(1) or (y - layer.bias, layer.bias))
    q = split.quantize(x)
    torch.testing.assert_close(split.matmul(q), wanted)
    torch.testing.assert_close(split.matmul(q, layer.bias + 1), wanted + 1)
    assert (q is not x, not calls) == (splits, splits)


def test_attributes_copies_and_a_new_weight():
    layer, other = (quantized_linear(CONFIGS["w4a4"], bias=False, seed=seed)[0] for seed in (0, 1))
    split, x = tn.SplitLinear(layer), torch.randn(3, 256)
    assert (split.in_features, split.weight is layer.weight, hasattr(split, "nothing")) == (
        256,
        True,
        False,
    )
    for twin in (copy.copy(split), copy.deepcopy(split), pickle.loads(pickle.dumps(split))):
        assert torch.equal(twin(x), layer(x))
    split.weight = other.weight
    assert layer.weight is other.weight and torch.equal(split(x), other(x))
