"""Exports in the compressed-tensors format, as its makers' library loads them in transformers."""

import copy
import json
import os
from collections import OrderedDict
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import TEXT, kl_divergence, relative_error, tiny_model, tiny_moe, token_ids, uneven
from torchao.quantization import FqnToConfig, quantize_
from transformers import AutoModelForCausalLM

import torchao_npu as tn
from torchao_npu import cli
from torchao_npu.config import ALL_SCHEMES
from torchao_npu.formats import MXFP4_ROUNDED_PEAK
from torchao_npu.layers import slots

TARGET, IDS, DATA = "compressed-tensors", token_ids(seed=1), [token_ids(16, 64)]
pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("error:torchao_npu is on its slow"),
]


@pytest.fixture
def load():
    if find_spec("compressed_tensors") is None:
        refuse = pytest.fail if "TORCHAO_NPU_ALL_TESTS" in os.environ else pytest.skip
        refuse("needs compressed-tensors")

    def loaded(folder):
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        model(IDS)  # the library unpacks its weights on the first call
        return model

    return loaded


def model_of(family="qwen2", **options):
    return uneven(tiny_model(family, num_hidden_layers=1, **options))


def unrotated(name):
    return ALL_SCHEMES[name](rotation=None)


def with_float_tokens(model):
    """What W4A16 computes."""
    model = copy.deepcopy(model)
    for slot in slots(model):
        if getattr(slot.weight, "scheme", "").startswith(("w4a8", "qqq")):
            setattr(slot.module, slot.attribute, torch.nn.Parameter(slot.weight.dequantize()))
    return model


def assert_same_weights(loaded, model):
    for theirs, ours in zip(slots(loaded), slots(model), strict=True):
        torch.testing.assert_close(
            theirs.weight, ours.weight.dequantize().to(loaded.dtype), rtol=1e-6, atol=0
        )


def never_read():
    raise AssertionError("calibration began")
    yield


@pytest.mark.parametrize("name", ["w4a8", "w4a8-g32", "w4a8-g128", "qqq", "w8a8", "mxfp4"])
def test_a_calibrated_model_loads_with_our_weights(load, tmp_path, name):
    exact = model_of(tie_word_embeddings=True)
    exact.model.layers[0].mlp.gate_proj.weight[:3] = 0
    quantize_(rough := copy.deepcopy(exact), unrotated(name), filter_fn=tn.skip_head)
    report = tn.calibrate_(model := copy.deepcopy(exact), ALL_SCHEMES[name](), DATA, target=TARGET)
    assert {layer.scheme for layer in report} == {name}
    assert {(each.scheme, each.kernel[:3]) for each in tn.summary(model)[:-1]} == {(name, "cpu")}
    tn.export_compressed_tensors(model, tmp_path / "calibrated")
    tn.export_compressed_tensors(rough, tmp_path / "rough")
    loaded = load(tmp_path / "calibrated")
    assert_same_weights(loaded, model)
    ours, plain = (
        kl_divergence(each(IDS).logits, exact(IDS).logits)
        for each in (loaded, load(tmp_path / "rough"))
    )
    assert ours < 0.7 * plain
    if name != "mxfp4":
        most = 0.02 if name == "w8a8" else 1e-5  # its tokens' scale is the peak over 127.5
        assert relative_error(loaded(IDS).logits, with_float_tokens(model)(IDS).logits) < most


def test_mxfp4_is_calibrated_for_the_librarys_tokens(load, tmp_path):
    tn.calibrate_(model := model_of("llama"), tn.NPUMXFP4Config(), DATA, target=TARGET)
    tn.export_compressed_tensors(model, tmp_path)
    layer, x = load(tmp_path).model.layers[0].mlp.down_proj, torch.randn(1, 50, 256).bfloat16()
    rounded = MXFP4_ROUNDED_PEAK.dequantize_tokens(*MXFP4_ROUNDED_PEAK.quantize_tokens(x.float()))
    assert relative_error(layer(x), F.linear(rounded, layer.weight.float())) < 3e-3
    assert relative_error(layer(x), model.model.layers[0].mlp.down_proj(x.float())) > 2e-2


def test_w4a16_is_calibrated_for_float_tokens():
    """With one huge channel that nothing reads, int8 tokens would show calibration only zeros."""
    exact = torch.nn.Sequential(torch.nn.Linear(64, 32))
    exact[0].weight[:, 0] = 0
    x = torch.randn(12, 64, 64).index_fill(-1, torch.tensor(0), 1e3)
    [layer] = tn.calibrate_(exact, tn.NPUW4A8Config(), [x], lambda *_: True, target=TARGET)
    assert layer.error < 0.2


@pytest.mark.parametrize("name", ["w4a8-g32", "mxfp4"])
def test_the_best_effort_after_an_offline_rotation(load, tmp_path, name):
    exact = model_of("llama", tie_word_embeddings=True)
    tn.rotate_(model := copy.deepcopy(exact))
    model.config.is_encoder_decoder = True  # so that it samples no text of its own
    tn.calibrate_(model, ALL_SCHEMES[name](), DATA, target=TARGET, effort="best")
    model.config.is_encoder_decoder = False
    tn.export_compressed_tensors(model, tmp_path)
    assert_same_weights(loaded := load(tmp_path), model)
    assert relative_error(loaded(IDS).logits, exact(IDS).logits) < 0.3


def test_a_bit_budget_mixes_two_schemes_in_bfloat16(load, tmp_path):
    model = model_of()
    tn.calibrate_(model, tn.NPUW4A8Config(64), DATA, target=TARGET, average_bits=6)
    tn.export_compressed_tensors(model, tmp_path, torch.bfloat16, max_shard_size=100_000)
    options = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert options["format"] == "mixed-precision" and len(options["config_groups"]) == 2
    loaded = load(tmp_path)
    assert loaded.dtype == torch.bfloat16
    assert relative_error(loaded(IDS).logits, with_float_tokens(model)(IDS).logits) < 0.03


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize(("experts", "rest"), [("w4a8-g32",) * 2, ("w4a8-g64", "w8a8")])
def test_mixtures_of_experts(load, tmp_path, family, experts, rest):
    model = uneven(tiny_moe(family, num_hidden_layers=1))
    configs = OrderedDict({r"re:.*self_attn\.\w_proj": unrotated(rest)})
    configs["model.layers.0.mlp.experts"] = unrotated(experts)
    tn.calibrate_(model, FqnToConfig(configs), DATA, target=TARGET)
    tn.export_compressed_tensors(model, tmp_path)
    assert_same_weights(load(tmp_path), model)
    ignored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    router = "block_sparse_moe.gate" if family == "mixtral" else "mlp.gate"
    assert f"model.layers.0.{router}" in ignored


def test_float_experts_get_a_warning(tmp_path):
    quantize_(model := tiny_moe(), unrotated("w8a8"), lambda _, name: name.endswith("_proj"))
    with pytest.warns(UserWarning, match="cannot load float experts"):
        tn.export_compressed_tensors(model, tmp_path)


def test_the_words_are_ours_with_an_offset_of_eight(tmp_path):
    quantize_(model := model_of(), unrotated("w4a8"), filter_fn=tn.skip_head)
    tn.export_compressed_tensors(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    words = model.model.layers[0].mlp.up_proj.weight.qdata ^ (0x88888888 - 2**32)
    assert torch.equal(stored["model.layers.0.mlp.up_proj.weight_packed"], words)
    assert stored["model.layers.0.mlp.up_proj.weight_shape"].tolist() == [256, 128]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("w4a4", {}, r"no w4a4 layer.*use NPUMXFP4Config\(\), the nearest"),
        ("w4a4-g32", {}, r"use NPUMXFP4Config\(\), the nearest"),
        ("mxfp4-a8", {}, r"no mxfp8 numbers.*use NPUMXFP4Config\(\), the nearest"),
        ("qqq-g128", {}, r"use NPUW4A8Config\(group_size=128\), the nearest"),
        ("qqq-g128", {"hidden_size": 192}, r"use NPUW4A8Config\(group_size=64\), the nearest"),
        ("w4a8-g128", {"intermediate_size": 192}, "not fill its 192 inputs; use group_size=64"),
        ("mxfp4", {"intermediate_size": 200}, "200 inputs; use a scheme without groups"),
        ("w4a8-g128", {"ranks": 2}, "64 inputs on each of 2 ranks; use group_size=64"),
        ("w8a8", {"ranks": 8}, "8 ranks cannot share 4 attention heads"),
        ("w8a8", {"family": "qwen3_moe", "num_experts": 2}, "only experts of int4 in groups"),
        ("w4a8-g32", {"family": "granitemoe"}, "store all experts in one tensor"),
        ("w8a8", {"family": "gpt2"}, "stored transposed"),
    ],
)
def test_what_is_refused_before_calibration(name, options, cause):
    options = dict(options)
    asked = {"target": TARGET, "tensor_parallel_size": options.pop("ranks", 1)}
    with pytest.raises(ValueError, match=f"cannot be met.*{cause}"):
        tn.calibrate_(model_of(**options), ALL_SCHEMES[name](), never_read(), **asked)


def test_experts_are_advised_a_scheme_that_they_can_have():
    def experts(_, name):
        return "experts" in name

    with pytest.raises(ValueError, match=r"use NPUW4A8Config\(group_size=32\), the nearest"):
        tn.calibrate_(
            tiny_moe(), tn.NPUW4A4Config(), never_read(), filter_fn=experts, target=TARGET
        )


def test_a_bit_budget_widens_no_expert(load, tmp_path):
    model, config = uneven(tiny_moe()), tn.NPUW4A8Config(group_size=32)
    report = tn.calibrate_(model, config, DATA, target=TARGET, average_bits=8)
    assert all((layer.scheme == "w8a8") != ("experts" in layer.name) for layer in report)
    tn.export_compressed_tensors(model, tmp_path)
    assert relative_error(load(tmp_path)(IDS).logits, model(IDS).logits) < 0.05


@pytest.mark.parametrize("export", [tn.export_compressed_tensors, tn.export_ascend])
def test_fused_norms_change_no_export(export, tmp_path):
    quantize_(model := model_of(), unrotated("w8a8"), filter_fn=tn.skip_head)
    export(model, tmp_path / "plain")
    assert tn.fuse_norms_(model)
    export(model, tmp_path / "fused")
    for file in (tmp_path / "plain").iterdir():
        assert (tmp_path / "fused" / file.name).read_bytes() == file.read_bytes()


def test_static_layers_and_odd_widths_are_steered_round(tmp_path):
    configs = {
        "re:.*attn.*proj": tn.NPUW8A8Config(static=True),
        "re:.*mlp.*proj": unrotated("w4a8"),
    }
    model = model_of(intermediate_size=100)
    report = tn.calibrate_(model, FqnToConfig(OrderedDict(configs)), DATA, target=TARGET)
    assert [layer.scheme for layer in report] == ["w8a8"] * 4 + ["w4a8"] * 2 + ["w8a8"]
    assert "dynamic" in report[0].note and "8 bits" in report[-1].note
    tn.export_compressed_tensors(model, tmp_path)


def test_what_an_export_refuses(tmp_path):
    def refuses(model, cause, **options):
        with pytest.raises(ValueError, match=cause):
            tn.export_compressed_tensors(model, tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()

    quantize_(model := model_of(), tn.NPUW4A8Config(), filter_fn=tn.skip_head)
    refuses(model, "q_proj: servers misread or refuse an online transform")
    tn.calibrate_(model := model_of("llama"), unrotated("w4a8"), DATA)
    refuses(model, "shift of its input; calibrate with target='compressed-tensors'")
    quantize_(model := model_of(), unrotated("w4a8"), lambda _, name: name.endswith("q_proj"))
    refuses(model, "k_proj.*the server joins them")
    quantize_(model := model_of(), unrotated("mxfp4"), filter_fn=tn.skip_head)
    refuses(model, "dtype must be one of", dtype=torch.int8)
    refuses(model, "MXFP4 only into bfloat16", dtype=torch.float16)
    model.model.layers[0].mlp.up_proj.weight.mul_(1.5)
    refuses(model, "up_proj: it was scaled after it was quantized")


@pytest.mark.parametrize(("name", "held"), [("w4a8-g32", "W4A16"), ("mxfp4", "MXFP4")])
def test_the_commands(load, float_folder, tmp_path, capsys, name, held):
    def run(*arguments):
        return cli.main([*map(str, arguments)]), "".join(capsys.readouterr())

    status, said = run("quantize", float_folder, tmp_path / "q", "--target", TARGET)
    assert status == 1 and "use --scheme mxfp4, the nearest" in said
    config = ALL_SCHEMES[name]()
    model = tn.quantize_folder(
        float_folder, tmp_path / "q", config, target=TARGET, calibration=DATA
    )
    status, said = run("export", tmp_path / "q", tmp_path / "out", "--format", TARGET)
    assert status == 0 and f"holds {held} layers" in said
    assert_same_weights(load(tmp_path / "out"), model)
    (tmp_path / "text.txt").write_text(TEXT * 4)
    status, said = run("eval", tmp_path / "out", "--text", tmp_path / "text.txt", "--window=64")
    assert status == 0 and "perplexity" in said
    status, said = run("generate", tmp_path / "out", "ferry", "--max-new-tokens=2")
    assert status == 0 and "compressed-tensors has unpacked" in said
    status, said = run("inspect", tmp_path / "out")
    assert status == 0 and "unpacked by compressed-tensors" in said
    status, said = run("export", tmp_path / "out", tmp_path / "again", "--format", "ascend")
    assert status == 1 and "already quantized by compressed-tensors" in said
