"""Which layers are quantized: by role, with shared weights, and where a weight is used directly."""

import copy
import pickle
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import CONFIGS, TEXT, relative_error, tiny_model, tiny_tokenizer, token_ids
from torch import nn
from torchao.quantization import FqnToConfig, quantize_

import torchao_npu as tn
from torchao_npu.cli import main
from torchao_npu.layers import Survey

W8A8 = CONFIGS["w8a8"]
pytestmark = pytest.mark.usefixtures("no_grad")


def quantized(model, config=W8A8):
    quantize_(model := copy.deepcopy(model), config, filter_fn=tn.skip_head)
    return model


def floats(model):
    return {layer.name: layer.reason for layer in tn.summary(model) if layer.scheme == "float"}


@pytest.mark.parametrize(
    ("name", "shape", "selected"),
    [
        ("proj_out", (32, 8), False),
        ("0.proj_out", (32, 8), False),
        ("model.decoder.output_projection", (8, 32), False),
        ("members.3.lm_head", (8, 32), False),
        ("decoder.lm_heads.2", (8, 32), False),
        ("cls.predictions.decoder", (8, 32), False),
        ("blocks.4.proj_out", (160, 32), True),
        ("layers.1.attn.output_projection.o_proj", (32, 32), True),
        ("layers.1.attn.score", (32, 32), True),
        ("layers.1.mlp.gate", (32, 4), False),
        ("layers.1.mlp.gate.wg", (32, 4), False),
        ("layers.1.mlp.gate.router_mlp.fc1", (8, 8), False),
        ("layers.1.mlp.router.classifier", (32, 4), False),
        ("layers.1.mlp.gate", (32, 64), True),
        ("layers.1.mlp.experts.7.gate", (32, 8), True),
        ("layers.1.mlp.routed_experts.7.up", (32, 8), True),
        ("layers.1.attn.forget_gate.f_a_proj", (32, 8), True),
    ],
)
def test_roles_by_name_and_shape(name, shape, selected):
    assert tn.skip_head(nn.Linear(*shape), name) == selected


@pytest.mark.parametrize(
    ("family", "routers"),
    [
        ("hunyuan_v1_moe", {"gate.wg"}),
        ("jetmoe", {"router.layer"}),
        ("phimoe", {"mlp.router"}),
        ("qwen2_moe", {"mlp.shared_expert_gate"}),
        ("zaya", {"gate.down_proj", "router_mlp.fc1", "router_mlp.fc2", "router_mlp.out_proj"}),
    ],
)
def test_the_routers_of_real_families_and_nothing_else_stay_in_float(family, routers):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks the family")
    with torch.device("meta"):
        options = {"head_dim": 128, "num_experts": 16} if "hunyuan" in family else {}
        config = transformers.AutoConfig.for_model(family, **options)
        model = transformers.AutoModel.from_config(config)
    left = {".".join(x.name.split(".")[-2:]) for x in tn.summary(model) if x.reason == "router"}
    assert left == routers
    assert {layer.reason for layer in tn.summary(model)} == {"router", "not selected"}


def test_roles_follow_the_neighbours_whatever_the_names():
    def narrow_mlp():
        layers = {"gate": nn.Linear(32, 16), "up": nn.Linear(32, 16), "down": nn.Linear(16, 32)}
        return nn.ModuleDict(layers)

    experts = nn.ModuleList(narrow_mlp() for _ in range(3))
    mixture = nn.ModuleDict({"chooser": nn.Linear(32, 3), "experts": experts, "all": narrow_mlp()})
    model = nn.ModuleDict({"words": nn.Embedding(50, 32), "moe": mixture, "fc": nn.Linear(32, 50)})
    model.fc.weight = model.words.weight
    wanted = {"moe.chooser": "router", "fc": "output head"}
    assert floats(quantized(model)) == wanted
    rules = tn.for_tensor_parallel(model, W8A8, 1, lambda m, name: tn.skip_head(m, name))
    assert {layer.name for layer in tn.summary(model)} - set(rules.fqn_to_config) == set(wanted)
    quantize_(model, W8A8, filter_fn=lambda _, name: name == "moe.chooser")  # asked for outright
    assert model.moe.chooser.weight.scheme == "w8a8"


def sharing(count=4):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))
    for layer in model[1:]:
        layer.weight = model[0].weight
    return model


def test_a_shared_weight_is_quantized_once():
    model = sharing()
    model[3].weight = nn.Parameter(model[0].weight.data)  # the same memory under another name
    alone = quantized(model[:1])
    quantize_(model, W8A8)
    assert all(layer.weight is model[0].weight for layer in model)
    assert torch.equal(model[3].weight, alone[0].weight)


def test_a_shared_weight_is_quantized_once_for_each_config():
    rules = {"0": W8A8, "1": CONFIGS["w4a4"], "2": W8A8}
    quantize_(model := sharing(), FqnToConfig(OrderedDict(rules)), filter_fn=None)
    assert [layer.scheme for layer in tn.summary(model)] == ["w8a8", "w4a4", "w8a8", "float"]
    assert model[0].weight is model[2].weight


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tying_again_leaves_a_quantized_head(family):
    model, other = (tiny_model(family, tie_word_embeddings=True) for _ in range(2))
    quantize_(model, W8A8, filter_fn=lambda module, _: module is model.lm_head)
    head = model.lm_head.weight
    model.tie_weights()
    model.tie_weights(recompute_mapping=False)
    assert model.lm_head.weight is head and head.scheme == "w8a8"
    other.lm_head.weight = nn.Parameter(other.lm_head.weight.clone())
    other.tie_weights()  # its class is as it was
    assert other.lm_head.weight is other.get_input_embeddings().weight


class Direct(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("called", "left", "right", "back", "viewed", "table", "joined", "doubled"):
            setattr(self, name, nn.Linear(64, 64))
        self.listed = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])

    def forward(self, x):
        x = self.called(x.to(self.called.weight.dtype)) / self.called.weight.size(0) ** 0.1
        x = x + (self.left.weight @ x.mT).mT + F.linear(x, self.right.weight.float())
        x = x + x @ self.right.weight.T + x @ self.back.weight + self.listed[0](x)
        return x + self._others(x) + x * self.listed[1].weight.mean(0)

    def _others(self, x):
        y = x @ self.viewed.weight.view(2, 32, 64).flatten(0, 1) + self.table.weight[3]
        return y + F.linear(x, torch.cat([self.joined.weight])) + x @ (2 * self.doubled.weight).T


DIRECT = {
    "back": "a matmul along its outputs",
    "viewed": "view",
    "table": "indexing",
    "joined": "cat",
    "doubled": "arithmetic",
    "listed.1": "mean",
}


def test_a_weight_that_is_used_directly_works_or_stays_in_float_with_the_reason():
    exact, x = Direct(), torch.randn(5, 64)
    model = quantized(exact)
    assert floats(model) == {n: f"Direct uses its weight directly: {u}" for n, u in DIRECT.items()}
    assert relative_error(model(x), exact(x)) < 0.02
    with pytest.warns(UserWarning, match="stays in float, because Direct uses") as said:
        quantize_(exact, W8A8)
    assert len(said) == len(DIRECT) and torch.equal(exact(x), model(x))


def rwkv():
    config = transformers.RwkvConfig(
        vocab_size=320, hidden_size=64, num_hidden_layers=3, rescale_every=1
    )
    model = transformers.RwkvForCausalLM(config).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=0.1)
    return model, {"input_ids": token_ids()}


def mamba():
    config = transformers.MambaConfig(vocab_size=320, hidden_size=64, num_hidden_layers=2)
    return transformers.MambaForCausalLM(config).eval(), {"input_ids": token_ids()}


def speech(kind, config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "conv_dim": (16,) * 7, "tdnn_dim": (16,) * 5}
    return kind(config(**sizes)).eval(), {"input_values": torch.randn(2, 8000)}


@pytest.mark.parametrize(
    ("build", "direct"),
    [
        (rwkv, 0),
        (mamba, 0),
        (lambda: speech(transformers.WavLMModel, transformers.WavLMConfig), 0),
        (lambda: speech(transformers.Wav2Vec2ForXVector, transformers.Wav2Vec2Config), 5),
    ],
    ids=["rwkv", "mamba", "wavlm", "x-vector"],
)
def test_families_that_use_a_weight_without_calling_its_layer(build, direct):
    exact, inputs = build()
    model = quantized(exact)
    assert sum("directly" in reason for reason in floats(model).values()) == direct
    assert relative_error(model(**inputs)[0], exact(**inputs)[0]) < 0.06


def test_quantizing_walks_the_model_once(monkeypatch):
    walks, build = [], Survey.__init__
    monkeypatch.setattr(Survey, "__init__", lambda *args: walks.append(1) or build(*args))
    quantized(tiny_model(num_hidden_layers=3))
    assert len(walks) == 1


def test_a_quantized_head_is_not_tied_again_after_loading(tmp_path):
    quantize_(model := tiny_model(tie_word_embeddings=True), W8A8)
    tn.save_pretrained(model, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    loaded.tie_weights()
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("build", [rwkv, mamba])
@pytest.mark.parametrize("calibrated", [False, True])
def test_the_streaming_command_serves_weights_that_are_used_directly(tmp_path, build, calibrated):
    exact, inputs = build()
    exact.save_pretrained(tmp_path / "float")
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    (tmp_path / "text.txt").write_text(TEXT * 2)
    options = ["--scheme", "w8a8", *["--calibration", str(tmp_path / "text.txt")] * calibrated]
    assert main(["quantize", str(tmp_path / "float"), str(tmp_path / "out"), *options]) == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert relative_error(loaded(**inputs).logits, exact(**inputs).logits) < 0.08


def test_a_qqq_folder_opens_whichever_layers_its_writer_chose(tmp_path, monkeypatch):
    model = quantized(tiny_model(), tn.MarlinQQQConfig(rotation=None))
    tn.export_qqq(model, tmp_path / "out")
    monkeypatch.setattr(Survey, "selects", lambda _, slot: "mlp" not in slot.path)
    assert floats(tn.load_qqq(tmp_path / "out")) == {"lm_head": "output head"}


def test_a_head_that_is_quantized_alone_after_its_model_is_not_tied_again():
    quantize_(model := tiny_model(tie_word_embeddings=True), W8A8, filter_fn=tn.skip_head)
    quantize_(model.get_output_embeddings(), W8A8)
    head = model.lm_head.weight
    model.tie_weights()
    assert model.lm_head.weight is head and head.scheme == "w8a8"


@pytest.mark.parametrize("again", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_layers_that_share_a_weight_load_a_weight_each(again):
    model = again(quantized(sharing(3)))
    model.load_state_dict(copy.deepcopy(quantized(sharing(3))).state_dict())
    assert model[0].weight is model[2].weight
    separate = quantized(nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))))
    model.load_state_dict(separate.state_dict())
    assert all(torch.equal(a.weight, b.weight) for a, b in zip(model, separate, strict=True))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_parameter_without_a_shape_is_no_obstacle():
    model = nn.Sequential(nn.Linear(64, 64))
    model.ragged = nn.Parameter(torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]))
    quantize_(model, W8A8)
    assert model[0].weight.scheme == "w8a8"


@pytest.mark.parametrize("prepare", [quantized, copy.deepcopy])
def test_rwkv_that_has_run_is_saved_with_its_weights_undivided(tmp_path, prepare):
    exact, inputs = rwkv()
    model = prepare(exact)
    wanted = model(**inputs).logits
    tn.save_pretrained(model, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(**inputs).logits, wanted)
    assert torch.equal(model(**inputs).logits, wanted)
