import copy
import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import CONFIGS, kl_divergence, relative_error, tiny_model, tiny_moe, token_ids, uneven
from torchao.quantization import FqnToConfig, quantize_
from transformers import AutoModelForCausalLM

import torchao_npu as tn
from torchao_npu.layers import slots

IDS, DATA = token_ids(32, 64, seed=1), [token_ids(16, 64)]
STATIC = tn.NPUW8A8Config(static=True)
W4A8 = tn.NPUW4A8Config(rotation=None)
MIXED = FqnToConfig(
    OrderedDict(
        {
            "re:.*0.self_attn.[qkv]_proj": STATIC,
            "re:.*0.mlp.down_proj": None,
            "re:.*1.mlp.(gate|up)_proj": tn.NPUW4A4Config(rotation=None),
            "re:.*1.mlp.down_proj": CONFIGS["w8a8"],
            "_default": CONFIGS["w4a4"],
        }
    )
)
WEIGHTS, DESCRIPTION, LAYER = (
    "quant_model_weights.safetensors",
    "quant_model_description.json",
    "model.layers.0.",
)
pytestmark = pytest.mark.usefixtures("no_grad")


def assert_same_numbers(model, loaded):
    for ours, theirs in zip(slots(model), slots(loaded), strict=True):
        if isinstance(ours.weight, tn.AffineQuantizedTensor):
            assert all(map(torch.equal, ours.weight.get_plain()[:2], theirs.weight.get_plain()[:2]))
            assert ours.weight.scheme == theirs.weight.scheme


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("config", "dtype"),
    [(CONFIGS["w4a4"], torch.bfloat16), (MIXED, torch.bfloat16), (MIXED, torch.float16)],
)
@pytest.mark.filterwarnings("ignore:vllm-ascend 0.35 cannot run")
def test_a_folder_reads_back_as_it_was_written(tmp_path, config, dtype, ranks):
    model = uneven(tiny_model("qwen2", tie_word_embeddings=True, intermediate_size=320))
    exact = model(IDS).logits
    tn.rotate_(model)
    tn.calibrate_(model, config, DATA, exportable=True, tensor_parallel_size=ranks)
    assert all(getattr(slot.weight, "pre_scale", None) is None for slot in slots(model))
    advice = tn.export_ascend(model, tmp_path, dtype, ranks, max_shard_size=200_000)
    assert advice.endswith(f"size {'1' if ranks == 1 else '1 or 2 or 4'}.")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    loaded = tn.load_ascend(tmp_path)
    assert_same_numbers(model, loaded)
    ours, again = (kl_divergence(m(IDS).logits, exact) for m in (model.to(dtype), loaded))
    assert again == pytest.approx(ours, rel=0.05)


def test_static_shifts_become_norm_biases_and_come_back(tmp_path):
    model = uneven(tiny_model(attention_bias=True))
    exact = model(IDS).logits
    tn.calibrate_(model, STATIC, DATA)
    tn.export_ascend(model, tmp_path / "ascend")
    description = json.loads((tmp_path / "ascend" / DESCRIPTION).read_text())
    assert (description[LAYER + "input_layernorm.bias"], description["model_quant_type"]) == (
        "FLOAT",
        "W8A8",
    )
    loaded = tn.load_ascend(tmp_path / "ascend")
    assert loaded.state_dict().keys() == model.state_dict().keys()
    ours, again = (kl_divergence(m(IDS).logits, exact) for m in (model, loaded))
    assert again == pytest.approx(ours, rel=0.05)
    tn.save_pretrained(loaded, tmp_path / "plain")
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "plain")(IDS).logits, loaded(IDS).logits
    )


def test_a_width_that_the_server_cannot_rotate_takes_8_bits(tmp_path):
    model = tiny_model(intermediate_size=152, num_hidden_layers=1)
    report = tn.calibrate_(model, CONFIGS["w4a4"], DATA, exportable=True)
    assert [(r.name, r.scheme) for r in report if r.note] == [(LAYER + "mlp.down_proj", "w8a8")]
    tn.export_ascend(model, tmp_path)
    assert torch.equal(tn.load_ascend(tmp_path)(IDS).logits, model(IDS).logits)


def quantized(config, filter_fn=tn.skip_head, family="llama", **options):
    model = (
        tiny_moe(**options)
        if family == "moe"
        else tiny_model(family, num_hidden_layers=1, **options)
    )
    quantize_(model, config, filter_fn=filter_fn)
    return model


def gemma_with_shifts():
    tn.calibrate_(model := tiny_model("gemma3_text", num_hidden_layers=1), STATIC, DATA)
    return model


def freely_calibrated():
    tn.calibrate_(model := tiny_model(num_hidden_layers=1), CONFIGS["w4a4"], DATA)
    return model


@pytest.mark.parametrize(
    ("build", "ranks", "cause"),
    [
        (tiny_model, 1, "no quantized layer"),
        (
            lambda: quantized(CONFIGS["w4a8"]),
            1,
            "q_proj: the server does not rotate.*ascend-plugin",
        ),
        (lambda: quantized(CONFIGS["qqq-g128"], hidden_size=256), 1, "q_proj.*no grouped w4a8"),
        (lambda: quantized(W4A8, intermediate_size=18440), 1, "down_proj.*at most 18432"),
        (lambda: quantized(W4A8, intermediate_size=264), 2, "gate_proj.*whole int4 words"),
        (
            lambda: quantized(W4A8, hidden_size=96, num_attention_heads=3, num_key_value_heads=3),
            3,
            "divides 16",
        ),
        (lambda: quantized(W4A8, family="moe"), 4, "gate_up_proj: 4-bit experts need"),
        (gemma_with_shifts, 1, "q_proj.*no place for the shift"),
        (lambda: quantized(tn.NPUW8A8Config(rotation="block")), 1, "q_proj.*rotation=None"),
        (lambda: quantized(tn.NPUW4A4Config(rotation="block")), 1, "q_proj.*rotation='kronecker'"),
        (lambda: quantized(CONFIGS["w4a4"], intermediate_size=152), 1, "down_proj.*8 bits"),
        (lambda: quantized(CONFIGS["w4a4"]), 2, "o_proj.*tensor_parallel_size=2"),
        (lambda: quantized(CONFIGS["w8a8"]), 3, "attention heads"),
        (lambda: quantized(CONFIGS["w4a4"], None), 1, "lm_head.*skip_head"),
        (
            lambda: quantized(CONFIGS["w4a4"], lambda _, name: "q_proj" in name),
            1,
            "q_proj.*same config",
        ),
        (lambda: quantized(CONFIGS["w4a4"], family="moe"), 1, "gate_up_proj.*exportable=True"),
        (lambda: quantized(CONFIGS["w8a8"], family="gpt2"), 1, "c_attn.*transposed"),
        (freely_calibrated, 1, "q_proj.*exportable=True"),
    ],
)
def test_what_the_server_would_misread_is_refused(tmp_path, build, ranks, cause):
    with pytest.raises(ValueError, match=cause):
        tn.export_ascend(build(), tmp_path / "out", tensor_parallel_size=ranks)
    assert not any(tmp_path.iterdir())


def edited(folder, model, tensors=(), description=()):
    """Export, then change entries. None removes one."""
    tn.export_ascend(model, folder, overwrite=True)
    stored = load_file(folder / WEIGHTS) | dict(tensors)
    save_file({n: t.contiguous() for n, t in stored.items() if t is not None}, folder / WEIGHTS)
    described = json.loads((folder / DESCRIPTION).read_text()) | dict(description)
    (folder / DESCRIPTION).write_text(json.dumps({n: k for n, k in described.items() if k}))
    return folder


@pytest.mark.parametrize("listed", ["name", "index", "digits"])
def test_online_rotations_are_applied(tmp_path, listed):
    exact = tiny_model(num_hidden_layers=1)
    model, layer = copy.deepcopy(exact), exact.model.layers[0]
    heads, m, n = (torch.linalg.qr(torch.randn(size, size)).Q.contiguous() for size in (4, 8, 32))
    model.model.layers[0].self_attn.o_proj.weight.copy_(
        layer.self_attn.o_proj.weight @ torch.kron(heads, torch.eye(32))
    )
    model.model.layers[0].mlp.down_proj.weight.copy_(layer.mlp.down_proj.weight @ torch.kron(m, n))
    quantize_(model, CONFIGS["w8a8"], filter_fn=tn.skip_head)
    names = {
        "heads_rotation": LAYER + "self_attn.o_proj",
        "kronecker_rotation": LAYER + "mlp.down_proj",
    }
    quarot = {
        kind: {"layers": [{"name": name, "index": 0, "digits": "0"}[listed]]}
        for kind, name in names.items()
    }
    o_proj, down_proj = names.values()
    tensors = {
        f"{o_proj}.heads_rotation": heads,
        f"{down_proj}.kronecker_rotation_m": m,
        f"{down_proj}.kronecker_rotation_n": n,
    }
    loaded = tn.load_ascend(edited(tmp_path, model, tensors, {"metadata": {"quarot": quarot}}))
    assert relative_error(loaded(IDS).logits, exact(IDS).logits) < 0.02


def test_the_final_norm_keeps_its_bias(tmp_path):
    model, bias = quantized(CONFIGS["w8a8"]), torch.randn(128)
    loaded = tn.load_ascend(
        edited(tmp_path / "in", model, {"model.norm.bias": bias}, {"model.norm.bias": "FLOAT"})
    )
    assert tn.fuse_norms_(loaded) == 2
    assert relative_error(loaded(IDS).logits, model(IDS).logits + model.lm_head(bias)) < 1e-3
    with pytest.raises(ValueError, match=r"model\.norm has a bias"):
        tn.save_pretrained(loaded, tmp_path / "out")
    tn.export_ascend(loaded, tmp_path / "out")
    assert torch.equal(load_file(tmp_path / "out" / WEIGHTS)["model.norm.bias"], bias)


UP = LAYER + "mlp.up_proj."


@pytest.mark.parametrize(
    ("tensors", "description", "cause"),
    [
        ({UP + "weight_scale": None}, {}, "up_proj.weight_scale"),
        (
            {UP + "left_trans": None},
            {UP + "left_trans": None},
            "lacks the tensor .*up_proj.left_trans",
        ),
        (
            {"model.norm.weight": None},
            {"model.norm.weight": None},
            "lacks the tensor model.norm.weight",
        ),
        (
            {UP + "weight": torch.zeros(256, 64).char()},
            {},
            r"up_proj.weight must be torch.int8 \(256, 128\)",
        ),
        ({UP + "weight": torch.zeros(256, 128)}, {}, "up_proj.weight must be torch.int8"),
        (
            {UP + "weight": torch.full((256, 128), 8).char()},
            {},
            "up_proj.weight is invalid .*-8 to 7",
        ),
        ({UP + "weight_offset": torch.ones(256, 1)}, {}, "up_proj.weight_offset is not zero"),
        (
            {UP + "weight_scale": torch.full((256, 1), torch.nan)},
            {},
            "up_proj.weight_scale holds NaN",
        ),
        ({UP + "left_trans": torch.eye(3)}, {}, "up_proj has 128 inputs"),
        ({UP + "clip_ratio": torch.tensor([2.0])}, {}, "up_proj.*clip_ratio"),
        ({UP + "heads_rotation": torch.eye(4)}, {}, "does not list"),
        ({UP + "extra": torch.ones(1)}, {}, "up_proj.extra"),
        ({}, {UP + "weight": "W4A16"}, "W4A16"),
        ({}, {UP + "weight": "FLOAT"}, "up_proj"),
        ({}, {UP + "weight": None}, "does not describe .*up_proj.weight"),
        ({}, {"metadata": {"quarot": {"heads_rotation": {"layers": [5]}}}}, "lists 5"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(tmp_path, tensors, description, cause):
    with pytest.raises(ValueError, match=cause):
        tn.load_ascend(edited(tmp_path, quantized(CONFIGS["w4a4"]), tensors, description))


def test_a_missing_or_outside_shard_is_refused(tmp_path):
    tn.export_ascend(quantized(CONFIGS["w4a4"]), tmp_path, max_shard_size=200_000)
    shard, index = min(tmp_path.glob("*.safetensors")), tmp_path / f"{WEIGHTS}.index.json"
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        tn.load_ascend(tmp_path)
    index.write_text(index.read_text().replace(shard.name, f"../{shard.name}"))
    with pytest.raises(ValueError, match="outside its folder"):
        tn.load_ascend(tmp_path)


def test_a_tied_head_is_described_but_not_stored(tmp_path):
    model = quantized(CONFIGS["w8a8"], tie_word_embeddings=True)
    tn.export_ascend(model, tmp_path)
    assert json.loads((tmp_path / DESCRIPTION).read_text())["lm_head.weight"] == "FLOAT"
    assert "lm_head.weight" not in load_file(tmp_path / WEIGHTS)
    assert torch.equal(tn.load_ascend(tmp_path)(IDS).logits, model(IDS).logits)


def test_float16_is_kept_only_where_the_server_can_run_it(tmp_path):
    assert "in float16," in tn.export_ascend(quantized(W4A8).half(), tmp_path / "linear")
    for config, family in ((CONFIGS["w8a8"], "llama"), (W4A8, "moe")):
        model = quantized(config, family=family, dtype=torch.float16)
        assert "in bfloat16 only" in tn.export_ascend(model, tmp_path / "out", overwrite=True)
        assert torch.equal(tn.load_ascend(tmp_path / "out")(IDS).logits, model(IDS).logits)
        with pytest.warns(UserWarning, match="cannot run W.A8_DYNAMIC layers such as .* float16"):
            tn.export_ascend(model, tmp_path / "out", torch.float16, overwrite=True)


def test_static_gemma_is_never_stored_for_float16(tmp_path):
    model = tiny_model("gemma2", dtype=torch.float16, num_hidden_layers=1)
    tn.calibrate_(model, STATIC, DATA, exportable=True)
    with pytest.raises(ValueError, match="gemma2 models in float16, and would misread"):
        tn.export_ascend(model, tmp_path, torch.float16)
    assert "in bfloat16 only" in tn.export_ascend(model, tmp_path)
    stored = load_file(tmp_path / WEIGHTS)
    assert stored[UP + "deq_scale"].dtype == torch.float32
    assert not any(name.endswith("norm.bias") for name in stored)


@pytest.mark.parametrize("config", [W4A8, tn.MarlinQQQConfig(rotation=None)], ids=["ours", "qqq"])
def test_w4a8_has_two_rows_to_a_byte_and_the_sums_of_its_rows(tmp_path, config):
    model = quantized(config, intermediate_size=264)  # which 16 slices do not share evenly
    tn.export_ascend(model, tmp_path)
    stored, mlp = load_file(tmp_path / WEIGHTS), model.model.layers[0].mlp
    for name, slices in (("up_proj", 1), ("down_proj", 16)):
        pairs, scale, sums = (
            stored[f"{LAYER}mlp.{name}.{part}"] for part in ("weight", "weight_scale", "scale_bias")
        )
        wanted = getattr(mlp, name).weight.dequantize()
        torch.testing.assert_close(
            (pairs.int() % 16 + 8) % 16 * scale[::2] - 8 * scale[::2], wanted[::2]
        )
        torch.testing.assert_close(pairs.int() // 16 * scale[1::2], wanted[1::2])
        assert sums.shape == (len(wanted), slices)
        first_half = wanted[:, :132].sum(1) if slices > 1 else wanted.sum(1)
        torch.testing.assert_close(sums[:, :8].sum(1), 8 * first_half)
    assert relative_error(tn.load_ascend(tmp_path)(IDS).logits, model(IDS).logits) < 1e-3


def test_a_bias_that_msmodelslim_adds_to_a_layer_counts_once(tmp_path):
    """A static layer's `quant_bias` holds it already, and a dynamic layer has to add it."""
    bias, x = torch.randn(256), torch.randn(3, 128)
    for config in (CONFIGS["w8a8"], STATIC):
        tn.calibrate_(model := tiny_model(num_hidden_layers=1), config, DATA, target="ascend")
        folder = tmp_path / str(config.static)
        tn.export_ascend(model, folder)
        before = tn.load_ascend(folder).model.layers[0].mlp.up_proj(x)
        added = {UP + "bias": bias, "model.norm.bias": torch.zeros(128)}
        edited(tmp_path / "edited", model, added, dict.fromkeys(added, "FLOAT"))
        after = tn.load_ascend(tmp_path / "edited").model.layers[0].mlp.up_proj(x)
        torch.testing.assert_close(after, before if config.static else before + bias)


def test_flatquant_may_leave_out_the_right_factor_of_o_proj(tmp_path):
    model = quantized(CONFIGS["w4a4"], hidden_size=256)
    name, heads = LAYER + "self_attn.o_proj.", torch.linalg.qr(torch.randn(4, 4)).Q
    changes = {name + "left_trans": heads, name + "right_trans": None}
    loaded = tn.load_ascend(edited(tmp_path, model, changes, {name + "right_trans": None}))
    transform, x = loaded.model.layers[0].self_attn.o_proj.weight.transform, torch.randn(3, 128)
    torch.testing.assert_close(
        transform.apply(x), x @ torch.kron(heads.contiguous(), torch.eye(32))
    )


def test_mixed_w8a8_is_read_as_dynamic_and_cache_scales_are_left_out(tmp_path):
    model, scales = quantized(CONFIGS["w8a8"]), LAYER + "self_attn.k_proj.kv_cache_scale"
    static = {"input_scale": 1, "input_offset": 1, "deq_scale": 256, "quant_bias": 256}
    tensors = {UP + part: torch.ones(size) for part, size in static.items()}
    mixed = [*tensors, *(UP + part for part in ("weight", "weight_scale", "weight_offset"))]
    description = dict.fromkeys(mixed, "W8A8_MIX") | {scales: "C8", "kv_cache_type": "C8"}
    with pytest.warns(UserWarning, match="int8 key-value cache. They are left out"):
        loaded = tn.load_ascend(
            edited(tmp_path, model, tensors | {scales: torch.ones(64)}, description)
        )
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
