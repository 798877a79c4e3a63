import copy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import CONFIGS, relative_error, tiny_model, token_ids
from torchao.quantization import quantize_
from transformers import AutoModelForCausalLM, TorchAoConfig

import torchao_npu as tn

IDS = token_ids(4, 32)


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"]))


def gradient(model):
    model(IDS, labels=IDS).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def test_the_gradient_points_where_the_float_models_does():
    exact, model = tiny_model(), tiny_model()
    quantize_(model, CONFIGS["w4a8"], filter_fn=tn.skip_head)
    assert (
        torch.cosine_similarity(gradient(with_lora(model)), gradient(with_lora(exact)), dim=0) > 0.9
    )


@pytest.mark.parametrize("made_by", ["from_pretrained", "calibrate_"])
def test_an_adapter_trains_saves_loads_and_merges(config, made_by, float_folder, tmp_path):
    if made_by == "calibrate_":
        exact = AutoModelForCausalLM.from_pretrained(float_folder)
        tn.calibrate_(exact, config, [token_ids(8, 64)])
        tn.save_pretrained(exact, tmp_path / "base")
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    else:
        base = AutoModelForCausalLM.from_pretrained(
            float_folder, quantization_config=TorchAoConfig(config)
        )
    model = with_lora(copy.deepcopy(base))
    optimizer, losses = (
        torch.optim.Adam((p for p in model.parameters() if p.requires_grad), 1e-2),
        [],
    )
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.4
    model.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert relative_error(loaded(IDS).logits, model(IDS).logits) < 1e-5
    merged = loaded.merge_and_unload()
    assert (
        merged.model.layers[0].mlp.down_proj.weight.layout
        == model.get_submodule("base_model.model.model.layers.0.mlp.down_proj").weight.layout
    )
    assert merged(IDS, labels=IDS).loss < losses[-1] + 0.15


@pytest.mark.parametrize("size", [0.0, 0.02, 2.0], ids=["none", "small", "large"])
@pytest.mark.parametrize("name", [*CONFIGS, "static"])
@torch.no_grad()
def test_a_merge_keeps_the_calibration_and_the_update(name, size):
    """The steps of PEFT's merge. Inputs lie far off centre, so that the shift matters."""
    torch.manual_seed(0)
    config = CONFIGS.get(name, tn.NPUW8A8Config(static=True))
    layer, x = torch.nn.Linear(256, 256), torch.randn(1536, 256) + 3 * torch.randn(256)
    exact = copy.deepcopy(layer)
    tn.calibrate_(layer, config, x.split(128))
    before, old = layer(x), layer.weight
    update = torch.randn(256, 1) @ torch.randn(1, 256) * size * exact.weight.std()
    weight = old.dequantize()
    weight += update
    del layer.weight
    layer.weight = weight
    quantize_(layer, config)
    assert layer.weight.spec.fingerprint == old.spec.fingerprint
    if size == 0:
        assert torch.equal(layer.weight, old)
        return
    kept = ((layer.weight.dequantize() - old.dequantize()) * update).sum() / update.square().sum()
    assert kept == pytest.approx(1, abs=0.15)
    error = relative_error(layer(x), exact(x) + x @ update.mT)
    assert error < 2.5 * relative_error(before, exact(x))
