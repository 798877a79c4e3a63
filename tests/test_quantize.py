"""`quantize_` with our configs."""

from collections import OrderedDict

import pytest
import torch
from expecttest import assert_expected_inline
from support import quantized_linear, run_python, tiny_model, tiny_moe, token_ids
from torch import nn
from torchao.core.config import config_from_dict, config_to_dict
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_

import torchao_npu as tn


@pytest.mark.parametrize(
    "build",
    [
        lambda: tn.NPUW4A4Config(rotation="hadamard"),
        lambda: tn.NPUW4A4Config(rotation="heads"),
        lambda: tn.NPUW4A4Config(clip_ratio=0),
        lambda: tn.NPUW4A4Config(clip_ratio=float("nan")),
        lambda: tn.NPUW4A8Config(weight_scale="max"),
        lambda: tn.NPUW4A8Config(seed=-1),
        lambda: tn.NPUW4A8Config(block_size=0),
        lambda: tn.NPUW4A8Config(clip_ratio=0.9),
        lambda: tn.NPUW8A8Config(static="yes"),
        lambda: tn.MarlinQQQConfig(group_size=64),
    ],
)
def test_a_bad_option_fails_when_the_config_is_built(build):
    with pytest.raises((ValueError, TypeError)):
        build()


def test_configs_survive_json(config):
    assert config_from_dict(config_to_dict(config)) == config


def test_repeating_a_config_changes_nothing_and_another_is_refused(config):
    layer, _ = quantized_linear(config)
    weight, model = layer.weight, nn.Sequential(OrderedDict(first=layer))
    quantize_(model, config)
    with pytest.raises(ValueError, match=r"first\.weight .* already quantized by"):
        quantize_(model, tn.NPUW4A4Config(seed=5))
    assert layer.weight is weight


def spoiled(value):
    layer = nn.Linear(8, 8)
    layer.weight.data[1, 1] = value
    return layer


def torchaos():
    quantize_(layer := nn.Linear(8, 8), Int8WeightOnlyConfig(version=2))
    return layer


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: spoiled(torch.nan), "NaN or infinite"),
        (lambda: spoiled(-torch.inf), "NaN or infinite"),
        (lambda: nn.Linear(8, 8).double(), "torch.float64"),
        (lambda: nn.Linear(2**17, 1), "131071"),
        (lambda: nn.Conv1d(8, 8, 1), "only the weights of Linear"),
        (lambda: nn.Embedding(8, 8), "only the weights of Linear"),
        (torchaos, "already quantized"),
    ],
)
def test_what_cannot_be_quantized_is_named_and_left(build, cause):
    model = nn.Sequential(OrderedDict(odd=build()))
    weight = model.odd.weight
    with pytest.raises(ValueError, match=rf"odd\.weight .*{cause}"):
        quantize_(model, tn.NPUW4A4Config(), filter_fn=lambda _, name: name == "odd")
    assert model.odd.weight is weight


def test_static_needs_calibration():
    with pytest.raises(ValueError, match="calibrate_"):
        quantized_linear(tn.NPUW8A8Config(static=True))


def test_fqn_to_config_and_the_summary():
    model = nn.Sequential(
        OrderedDict((name, nn.Linear(256, 256)) for name in ("a", "b", "c", "d", "lm_head"))
    )
    rules = {
        "re:a.*": tn.NPUW4A4Config(),
        "re:a\\.w.*": tn.NPUW4A4Config(),
        "b": tn.MarlinQQQConfig(128),
        "d": None,
        "lm_head": None,
        "_default": tn.NPUW8A8Config(),
    }
    quantize_(model, FqnToConfig(OrderedDict(rules)), filter_fn=None)
    with tn.use_backend("reference"):
        assert_expected_inline(
            repr(tn.summary(model)),
            """\
name     scheme    bytes    kernel     reason
a        w4a4      35,840   reference
b        qqq-g128  36,864   reference
c        w8a8      66,560   reference
d        float     262,144  torch      not selected
lm_head  float     262,144  torch      output head
3 of 5 linear layers quantized; 668.7 kB of parameters, 79% of it in float""",
        )


def test_skip_head_takes_experts_and_leaves_heads_and_routers():
    quantize_(model := tiny_moe(), tn.NPUW4A4Config(), filter_fn=tn.skip_head)
    floats = {
        n.split(".")[-2]
        for n, p in model.named_parameters()
        if p.dim() > 1 and type(p) is nn.Parameter
    }
    assert floats == {"embed_tokens", "gate", "lm_head"}


def test_the_bare_call_quantizes_the_head_too_and_generates():
    quantize_(model := tiny_model(tie_word_embeddings=True), tn.NPUW4A4Config())
    assert {layer.scheme for layer in tn.summary(model)} == {"w4a4"}
    assert model.generate(token_ids(1, 4), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)


def test_without_the_extension_or_the_extras_the_core_works_and_says_so():
    code = """
import sys, warnings
for missing in ("torchao_npu.kernels.cpu._native", "transformers", "matplotlib", "safetensors"):
    sys.modules[missing] = None
import torch, torchao_npu as tn
from torchao.quantization import quantize_
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
quantize_(model, tn.NPUW4A4Config())
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    assert model(model(torch.ones(2, 64))).isfinite().all()
print(len(said), said[0].message, tn.summary(model)[0].kernel, sep="\\n")
try:
    tn.save_pretrained(model, "nowhere")
except ImportError as error:
    print(error)
"""
    process = run_python(code)
    assert_expected_inline(
        process.stdout,
        """\
1
torchao_npu is on its slow reference path: the C++ extension was not built; install GCC or Clang and the Python headers, then reinstall torchao-npu
reference
This needs transformers; install it with `pip install transformers`, or install torchao_npu with its [transformers] extra.
""",
    )
    assert "torchao_npu" not in process.stderr
