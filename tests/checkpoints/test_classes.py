"""One folder under each class that opens it, and at any depth."""

import copy
import json
import pickle
import sys
from collections import OrderedDict

import pytest
import torch
import transformers
from support import CONFIGS, run_python, tiny_model, tiny_moe, token_ids
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

import torchao_npu as tn
from torchao_npu import cli

IDS = token_ids(length=8) % 50
W8A8 = CONFIGS["w8a8"]
TEXT = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
TEXT |= {"head_dim": 16, "num_hidden_layers": 2, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
pytestmark = pytest.mark.usefixtures("no_grad")


def multimodal(family):
    text = TEXT | {"intermediate_size": 48}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    if family.startswith("qwen3_5"):
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
        text |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    else:
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
    if family == "qwen3_5_moe":
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        text |= {"shared_expert_intermediate_size": text.pop("intermediate_size")}
    if family == "llama4":
        text |= {"num_local_experts": 2, "intermediate_size_mlp": 48}
        vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim"), 16)
        vision |= {"projector_output_dim": 16}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def quantized(model, config=W8A8):
    quantize_(model, config, filter_fn=tn.skip_head)
    return model


def schemes(model):
    return {layer.name: layer.scheme for layer in tn.summary(model)}


FAMILIES = ["qwen3_5", "qwen3_5_moe", "llama4", "llava", "gemma3"]


def classes(family):
    # AutoModel has no class for Llama 4 but the whole one, and LLaVA is no causal language model.
    text = [] if family == "llava" else [AutoModelForCausalLM]
    return [AutoModelForImageTextToText, AutoModel, *text]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_class_gets_the_weights_that_quantizing_it_afterwards_gives(family, tmp_path):
    (model := multimodal(family)).save_pretrained(source := tmp_path / "float")
    tn.save_pretrained(quantized(model), tmp_path / "saved")
    options = tn.quantization_config(source, W8A8)
    for kind in classes(family):
        wanted = quantized(kind.from_pretrained(source))
        on_load = kind.from_pretrained(source, quantization_config=options)
        for found in (on_load, kind.from_pretrained(tmp_path / "saved")):
            assert schemes(found) == schemes(wanted)
            assert torch.equal(found(input_ids=IDS)[0], wanted(input_ids=IDS)[0])


def test_a_choice_by_name_means_the_same_layers_under_every_class(tmp_path):
    multimodal("qwen3_5").save_pretrained(tmp_path)
    rules = {"model.language_model.layers.0.mlp.up_proj": W8A8, "re:.*o_proj": CONFIGS["w4a8"]}
    options = tn.quantization_config(tmp_path, FqnToConfig(OrderedDict(rules)))
    for kind, prefix in ((AutoModelForCausalLM, "model"), (AutoModel, "language_model")):
        found = schemes(kind.from_pretrained(tmp_path, quantization_config=options))
        assert {name: scheme for name, scheme in found.items() if scheme != "float"} == {
            f"{prefix}.layers.0.mlp.up_proj": "w8a8",
            f"{prefix}.layers.1.self_attn.o_proj": "w4a8",
        }


def test_another_models_selection_is_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "gpt2")
    tiny_model().save_pretrained(tmp_path / "llama")
    options = tn.quantization_config(tmp_path / "gpt2", W8A8)
    with pytest.raises(ValueError, match="none of the layers"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "llama", quantization_config=options)


@pytest.mark.parametrize("build", [tiny_model, lambda: tiny_model("gpt2"), tiny_moe])
def test_a_saved_model_opens_without_its_head_and_the_reverse(build, tmp_path):
    tn.save_pretrained(model := quantized(build()), tmp_path / "whole")
    tn.save_pretrained(model.base_model, tmp_path / "body")
    wanted = model.base_model(IDS)[0]
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "whole")(IDS)[0], wanted)
    with_head = AutoModelForCausalLM.from_pretrained(tmp_path / "body")
    assert torch.equal(with_head.base_model(IDS)[0], wanted)


def test_layers_that_the_hub_stores_as_one_are_all_quantized_on_load(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = AutoConfig.for_model("nomic_bert", **sizes, num_hidden_layers=1, vocab_size=64)
    (model := AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    options = tn.quantization_config(tmp_path, W8A8)
    loaded = AutoModel.from_pretrained(tmp_path, quantization_config=options)
    assert torch.equal(loaded(IDS)[0], quantized(model)(IDS)[0])


def test_loaded_models_and_their_options_can_be_copied_and_serialized(float_folder, tmp_path):
    options = pickle.loads(pickle.dumps(tn.quantization_config(float_folder, W8A8)))
    assert "weights" not in json.loads(options.to_json_string())
    model = AutoModelForCausalLM.from_pretrained(float_folder, quantization_config=options)
    model.save_pretrained(tmp_path, save_original_format=False)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    for each in (model, saved):
        assert torch.equal(copy.deepcopy(each)(IDS).logits, model(IDS).logits)
    assert "scheme=w8a8" in str(saved)


def test_other_torchao_configs_keep_the_stock_quantizer(float_folder, tmp_path):
    tn.quantization_config(float_folder, W8A8)  # ours is registered by now
    options = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    theirs = AutoModelForCausalLM.from_pretrained(float_folder, quantization_config=options)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(theirs.hf_quantizer) is type(loaded.hf_quantizer) is TorchAoHfQuantizer
    assert torch.equal(loaded(IDS).logits, theirs(IDS).logits)


def test_importing_us_first_does_not_import_transformers_and_still_takes_effect(tmp_path):
    tn.save_pretrained(quantized(tiny_model()), tmp_path)
    code = """
import sys, torch, torchao_npu
print("transformers" in sys.modules)
from transformers import AutoModel
print(AutoModel.from_pretrained(sys.argv[1], dtype=torch.float16).layers[0].mlp.up_proj.weight.dtype)
"""
    assert run_python(code, tmp_path).stdout.split() == ["False", "torch.float16"]


def count_calls(job):
    """Of Python's and of C's functions in this thread: the work, without a clock."""
    calls = 0

    def note(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(None)
    return calls


JOBS = {
    "saved": lambda root: AutoModelForCausalLM.from_pretrained(root / "saved"),
    "on load": lambda root: AutoModelForCausalLM.from_pretrained(
        root / "float", quantization_config=tn.quantization_config(root / "float", MIXED)
    ),
    "command": lambda root: cli.main(
        ["quantize", f"{root}/float", f"{root}/out", "--overwrite", "--scheme=w8a8", "--skip=q_"]
    ),
}
MIXED = FqnToConfig(OrderedDict({"re:.*_proj": W8A8}))


@pytest.fixture(scope="module")
def depths(tmp_path_factory):
    roots = [tmp_path_factory.mktemp("depth") for _ in range(3)]
    for root, depth in zip(roots, (2, 8, 14), strict=True):
        model = tiny_model(num_hidden_layers=depth, hidden_size=32, intermediate_size=32)
        model.save_pretrained(root / "float")
        tn.save_pretrained(quantized(model), root / "saved")
    return roots


@pytest.mark.parametrize("job", JOBS)
def test_each_further_block_costs_as_much_as_the_last(depths, job):
    JOBS[job](depths[0])  # imports and caches
    shallow, middle, deep = (count_calls(lambda r=root: JOBS[job](r)) for root in depths)
    assert deep - middle < 1.15 * (middle - shallow)


@pytest.mark.parametrize("build", [tiny_model, tiny_moe, lambda: multimodal("llava")])
def test_a_loaded_models_own_method_saves_it(build, tmp_path):
    (model := build()).save_pretrained(tmp_path / "float")
    tn.save_pretrained(quantized(model), tmp_path / "saved")
    options, load = tn.quantization_config(tmp_path / "float", W8A8), type(model).from_pretrained
    for loaded in (load(tmp_path / "saved"), load(tmp_path / "float", quantization_config=options)):
        loaded.save_pretrained(tmp_path / "own")
        assert schemes(again := load(tmp_path / "own")) == schemes(model)
        assert torch.equal(again(IDS).logits, model(IDS).logits)


def test_the_options_may_be_edited_and_rebuilt_as_transformers_own(float_folder):
    options = tn.quantization_config(float_folder, W8A8)
    options.modules_to_not_convert.append("model.layers.0")
    for each in (options, type(options).from_dict(options.to_dict())):
        found = schemes(
            AutoModelForCausalLM.from_pretrained(float_folder, quantization_config=each)
        )
        assert found["model.layers.0.mlp.up_proj"] == "float"
        assert found["model.layers.1.mlp.up_proj"] == "w8a8"
    options.untie_embedding_weights = True
    assert options.to_dict()["untie_embedding_weights"] is True


def test_saving_warns_of_a_tensor_that_loading_will_refuse(tmp_path):
    (model := quantized(tiny_model())).model.layers[0].register_buffer("steering", torch.ones(3))
    with pytest.warns(UserWarning, match="model.layers.0.steering is saved, but LlamaForCausalLM"):
        tn.save_pretrained(model, tmp_path)
    with pytest.raises(ValueError, match=r"holds model\.layers\.0\.steering"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_class_that_cannot_be_built_without_values_is_saved(tmp_path):
    class Scheduled(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.rate = torch.linspace(0, 1, 3)[1].item()

    tn.save_pretrained(model := quantized(Scheduled(tiny_model().config).eval()), tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
