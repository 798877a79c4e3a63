import pytest
import torch
from accelerate import cpu_offload
from support import CONFIGS, kl_divergence, relative_error, tiny_model, tiny_moe, token_ids
from torchao.quantization import quantize_
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    TorchAoConfig,
    pipeline,
)

import torchao_npu as tn

IDS = token_ids()
pytestmark = pytest.mark.usefixtures("no_grad")


def quantized(model, config):
    quantize_(model, config, filter_fn=tn.skip_head)
    return model


@pytest.mark.parametrize(
    "build", [tiny_model, lambda: tiny_model("gpt2"), tiny_moe], ids=["llama", "gpt2", "moe"]
)
def test_quantizing_while_loading_equals_quantizing_after(config, build, tmp_path):
    (model := build()).save_pretrained(tmp_path / "float", max_shard_size="300KB")
    wanted, folder = quantized(model, config)(IDS).logits, tmp_path / "float"
    options = tn.quantization_config(folder, config)
    loaded = AutoModelForCausalLM.from_pretrained(folder, quantization_config=options)
    assert torch.equal(loaded(IDS).logits, wanted)
    backbone = AutoModel.from_pretrained(folder, quantization_config=options)
    assert {layer.scheme for layer in tn.summary(backbone)} == {
        layer.scheme for layer in tn.summary(model.base_model)
    }
    tn.save_pretrained(loaded, tmp_path / "quantized")
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "quantized")(IDS).logits, wanted
    )


def test_the_stock_config_device_maps_and_offloading(config, float_folder):
    wanted = quantized(AutoModelForCausalLM.from_pretrained(float_folder), config)(IDS).logits
    model = AutoModelForCausalLM.from_pretrained(
        float_folder, quantization_config=TorchAoConfig(config), device_map="auto"
    )
    assert torch.equal(model(IDS.to(model.device)).logits.cpu(), wanted)
    cpu_offload(model, torch.device("cpu"))
    assert model.model.layers[0].mlp.up_proj.weight.is_meta and torch.equal(
        model(IDS).logits, wanted
    )


def test_offloading_to_a_file(config, tmp_path):
    model = quantized(tiny_model(), config)
    wanted = model(IDS).logits
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    on_disk = torch.load(tmp_path / "weights.pt", mmap=True, weights_only=True)
    cpu_offload(model, torch.device("cpu"), state_dict=on_disk)
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    assert torch.equal(model(IDS).logits, wanted)


def test_an_offloaded_model_is_not_saved(tmp_path):
    cpu_offload(model := quantized(tiny_model(), CONFIGS["w4a4"]), torch.device("cpu"))
    with pytest.raises(ValueError, match="offloaded"):
        tn.save_pretrained(model, tmp_path / "out")


@pytest.mark.parametrize("head_too", [False, True])
@pytest.mark.parametrize("family", ["bert", "albert", "electra", "bart"])
def test_tied_biases_and_top_level_buffers_survive_saving(family, head_too, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    more = {"decoder_layers": 1, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    config = AutoConfig.for_model(family, **sizes, intermediate_size=64, **more)
    model = AutoModelForMaskedLM.from_config(config).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):
            tensor.normal_()
    quantize_(model, CONFIGS["w4a8"], **{} if head_too else {"filter_fn": tn.skip_head})
    assert isinstance(model.get_output_embeddings().weight, tn.AffineQuantizedTensor) == head_too
    tn.save_pretrained(model, tmp_path / "out")
    loaded = AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)


def test_pipeline_padded_batches_and_a_static_cache(config, float_folder):
    writer = pipeline(
        "text-generation", float_folder, model_kwargs={"quantization_config": TorchAoConfig(config)}
    )
    assert writer("The ferry", max_new_tokens=3)[0]["generated_text"].startswith("The ferry")
    model, mask = writer.model, torch.ones_like(IDS)
    assert tn.fuse_norms_(model) == 4
    mask[1, :5] = 0
    options = {
        "max_new_tokens": 3,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    alone = model.generate(IDS[1:, 5:], **options).logits[0][0]
    for cache in ("dynamic", "static"):
        batch = model.generate(IDS, attention_mask=mask, cache_implementation=cache, **options)
        assert relative_error(batch.logits[0][1], alone) < 0.05


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("gpt_oss", {"num_local_experts": 4}),
    ],
)
def test_experts_run_alike_under_every_implementation(config, family, options):
    model = tiny_moe(family, **options)
    exact, in_float = model(IDS).logits, tn.summary(model).float_bytes
    wanted = quantized(model, config)(IDS).logits
    assert kl_divergence(wanted, exact) < 0.01 and tn.summary(model).float_bytes < 0.4 * in_float
    experts = model.model.layers[0].mlp.experts
    inputs = torch.randn(9, 128), torch.rand(9, 4).argsort()[:, :2], torch.rand(9, 2)
    default = experts(*inputs)
    for name in ("eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(name)
        assert relative_error(experts(*inputs), default) < 1e-3


def test_gradients_reach_the_input_of_experts():
    model, grads = tiny_moe(), []
    inputs = (
        torch.randn(9, 128, requires_grad=True),
        torch.rand(9, 4).argsort()[:, :2],
        torch.rand(9, 2),
    )
    for _ in range(2):
        with torch.enable_grad():
            grads += torch.autograd.grad(
                model.model.layers[0].mlp.experts(*inputs).sum(), inputs[0]
            )
        quantized(model, CONFIGS["w8a8"])
    assert relative_error(*grads) < 0.05


@torch.no_grad()
def test_a_fused_model_can_be_offloaded():
    wanted = (model := quantized(tiny_model(), CONFIGS["w4a4"]))(IDS).logits
    assert tn.fuse_norms_(model) == 4
    assert relative_error(cpu_offload(model, torch.device("cpu"))(IDS).logits, wanted) < 1e-5
