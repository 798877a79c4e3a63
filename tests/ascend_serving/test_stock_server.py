"""Exports for the target "ascend", in the makers' own loaders and schemes."""

import json

import pytest
import torch
from ascend_serving.client import ServerError
from ascend_serving.models import (
    DATA,
    DENSE,
    PROMPT,
    WITH_EXPERTS,
    assert_as_accurate,
    layer_errors,
    logits_of,
    model_of,
    types_in,
)
from safetensors.torch import load_file, save_file
from support import CONFIGS, relative_error
from torchao.quantization import quantize_

import torchao_npu as tn
from torchao_npu.targets.ascend.served_dtype import NEVER_IN_FLOAT16

STATIC = tn.NPUW8A8Config(static=True)
WEIGHTS = "quant_model_weights.safetensors"
pytestmark = pytest.mark.usefixtures("no_grad")


def exported(folder, family, config, ranks=2, dtype=None, **options):
    """The calibrated model, and the float model's logits."""
    model = model_of(family, **options)
    exact = logits_of(model)
    tn.calibrate_(model, config, DATA, target="ascend", tensor_parallel_size=ranks)
    tn.export_ascend(model, folder, dtype, ranks)
    return model, exact


@pytest.mark.parametrize("family", DENSE)
@pytest.mark.parametrize("config", [STATIC, CONFIGS["w4a8"]], ids=["static", "w4a8"])
def test_dense_models_with_8_bit_tokens(serve, tmp_path, family, config):
    model, _ = exported(tmp_path, family, config)
    assert {"W8A8" if config.static else "W4A8_DYNAMIC", "FLOAT"} == {*types_in(tmp_path).values()}
    for ranks in (1, 2):
        assert relative_error(serve(tmp_path, PROMPT, ranks).logits, logits_of(model)) < 0.04


@pytest.mark.parametrize("family", DENSE)
def test_dense_models_with_4_bit_tokens(serve, tmp_path, family):
    model, exact = exported(tmp_path, family, CONFIGS["w4a4"])
    assert "W4A4_FLATQUANT_DYNAMIC" in types_in(tmp_path).values()
    for ranks in (1, 2):
        assert_as_accurate(serve(tmp_path, PROMPT, ranks), model, exact)


@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.parametrize("scheme", ["w4a4", "w4a8", "w8a8"])
def test_mixtures_of_experts(serve, tmp_path, family, scheme):
    model, exact = exported(tmp_path, family, CONFIGS[scheme])
    routed = {kind for name, kind in types_in(tmp_path).items() if ".experts." in name}
    assert routed == {"W8A8_DYNAMIC" if scheme == "w8a8" else "W4A8_DYNAMIC"}
    for ranks in (1, 2):
        served = serve(tmp_path, PROMPT, ranks)
        assert "npu_grouped_matmul" in served.operators
        assert_as_accurate(served, model, exact)
        if scheme != "w4a4":
            # 16-bit noise can send a token whose router is near a tie to another expert.
            ours = logits_of(model)
            all_but_two = (served.logits - ours).norm(dim=-1).argsort()[:-2]
            assert relative_error(served.logits[all_but_two], ours[all_but_two]) < 0.04


@pytest.mark.parametrize(
    ("config", "most"),
    [
        (CONFIGS["w4a4"], 0.03),
        (tn.NPUW4A4Config(1.0, rotation=None), 0.01),
        (CONFIGS["w4a8"], 1e-3),
    ],
    ids=["rotated w4a4", "w4a4", "w4a8"],
)
def test_each_layer_agrees_in_float16(serve, tmp_path, config, most):
    model, _ = exported(tmp_path, "qwen2", config, ranks=1, dtype=torch.float16)
    errors = layer_errors(serve(tmp_path, PROMPT), model)
    assert len(errors) == 4 and max(errors.values()) < most


def test_static_layers_in_float16(serve, tmp_path):
    model, _ = exported(tmp_path, "qwen3", STATIC, dtype=torch.float16)
    served = serve(tmp_path, PROMPT, 2)
    assert served.dtype == torch.float16
    assert relative_error(served.logits, logits_of(model)) < 0.02


def test_more_ranks_than_key_heads(serve, tmp_path):
    model, _ = exported(tmp_path, "qwen3", CONFIGS["w4a8"], ranks=4)
    assert relative_error(serve(tmp_path, PROMPT, 4).logits, logits_of(model)) < 0.04


def test_a_float16_model_with_dynamic_8_bit_layers_is_served_in_bfloat16(serve, tmp_path):
    quantize_(model := model_of("qwen3").half(), CONFIGS["w8a8"], filter_fn=tn.skip_head)
    assert "in bfloat16 only" in tn.export_ascend(model, tmp_path)
    assert relative_error(serve(tmp_path, PROMPT).logits, logits_of(model)) < 0.04
    with pytest.raises(ServerError, match="this combination of dtypes"):
        serve(tmp_path, PROMPT, dtype="float16")


def test_a_new_export_does_not_reuse_the_graphs_of_the_last(serve, tmp_path):
    keys = set()
    for ratio in (0.8, 0.9, 0.8):
        quantize_(model := model_of("qwen3"), tn.NPUW4A4Config(ratio), filter_fn=tn.skip_head)
        tn.export_ascend(model, tmp_path, overwrite=True)
        keys.add(serve(tmp_path, PROMPT).cache_key)
    assert len(keys) == 2


def test_we_know_every_family_that_vllm_keeps_from_float16(serve, tmp_path):
    quantize_(model := model_of("qwen3"), CONFIGS["w8a8"], filter_fn=tn.skip_head)
    tn.export_ascend(model, tmp_path)
    check = (
        "from vllm.config.model import _FLOAT16_NOT_SUPPORTED_MODELS as theirs\n"
        f"assert set(theirs) == set({NEVER_IN_FLOAT16}), list(theirs)"
    )
    assert serve(tmp_path, PROMPT, prepare=check).dtype == torch.bfloat16


# The tests below show that a rule of ours is needed. When one fails, that rule can go.


def add_tensors(folder, tensors, kind="FLOAT"):
    save_file(load_file(folder / WEIGHTS) | tensors, folder / WEIGHTS)
    path = folder / "quant_model_description.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict.fromkeys(tensors, kind)))


@pytest.mark.parametrize(("family", "is_dropped"), [("gemma3_text", True), ("qwen3", False)])
def test_the_server_drops_the_bias_of_a_gemma_norm(serve, tmp_path, family, is_dropped):
    quantize_(model := model_of(family), CONFIGS["w8a8"], filter_fn=tn.skip_head)
    tn.export_ascend(model, tmp_path)
    before = serve(tmp_path, PROMPT).logits
    add_tensors(tmp_path, {"model.layers.0.input_layernorm.bias": torch.ones(128)})
    assert torch.equal(serve(tmp_path, PROMPT).logits, before) == is_dropped


@pytest.mark.parametrize(
    ("family", "rule", "failure"),
    [
        ("deepseek_v3", "rules.must_be_float", "UnquantizedLinearMethod"),
        ("glm4_moe", "rules.is_shared_expert", "both int8 or both int32"),
    ],
)
def test_the_server_fails_without_a_rule(serve, tmp_path, monkeypatch, family, rule, failure):
    quantize_(model := model_of(family), tn.NPUW4A8Config(rotation=None), filter_fn=tn.skip_head)
    with pytest.raises(ValueError, match=r"kv_b_proj.*in float|shared_experts.*dynamic W8A8"):
        tn.export_ascend(model, tmp_path)
    for each in {rule, "rules.is_shared_expert"}:
        monkeypatch.setattr(f"torchao_npu.targets.ascend.{each}", lambda slot: False)
    tn.export_ascend(model, tmp_path)
    with pytest.raises(ServerError, match=failure):
        serve(tmp_path, PROMPT)
