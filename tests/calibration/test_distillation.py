import copy
from dataclasses import replace
from math import inf

import pytest
import torch
from support import CONFIGS, hooks, kl_divergence, relative_error, tiny_model, token_ids, uneven
from transformers import DebertaV2Config, DebertaV2Model

import torchao_npu as tn
from torchao_npu.calibration import Source, calibrate_streamed
from torchao_npu.calibration.capture.blocks import find_structure
from torchao_npu.calibration.data import sampling
from torchao_npu.calibration.data.batches import cut_into_pieces
from torchao_npu.calibration.limits import make_recipe
from torchao_npu.calibration.options import CalibrationOptions, LearningRates
from torchao_npu.calibration.stages.distillation import Distiller
from torchao_npu.calibration.stages.student import StudentGroup
from torchao_npu.layers import slots
from torchao_npu.quantize import install_weight

DATA, UNSEEN = token_ids(24, 32), token_ids(16, 32, seed=1)
BRISK = CalibrationOptions(distillation_rates=LearningRates(3e-4, 3e-5, 1e-3, 1e-3, 0.04))
pytestmark = pytest.mark.usefixtures("no_grad")


class Run:
    """A calibrated model, with a distiller that has seen it in float."""

    def __init__(self, config, options, prepare=uneven):
        self.exact = prepare(tiny_model())
        self.model = copy.deepcopy(self.exact)
        chosen = [slot for slot in slots(self.model) if tn.skip_head(slot.module, slot.path)]
        self.recipes = {slot: make_recipe(slot, config, None, 1) for slot in chosen}
        pieces = cut_into_pieces(self.model, [{"input_ids": DATA, "use_cache": False}], options)
        structure = find_structure(self.model, chosen, {}, pieces)
        self.groups, (chain,) = structure.groups, structure.chains
        self.distiller = Distiller(Source(self.model), chain, pieces, torch.device("cpu"), options)
        tn.calibrate_(self.model, config, [token_ids(24, 32, seed=2)])

    def distil(self):
        return self.distiller.run(self.groups, self.recipes, seed=0)

    def divergence(self):
        return kl_divergence(self.model(UNSEEN).logits, self.exact(UNSEEN).logits)


@pytest.mark.parametrize("config", [CONFIGS["w4a8"], tn.MarlinQQQConfig(128)], ids=["w4a8", "qqq"])
def test_it_mends_row_scales_that_were_spoiled_and_keeps_the_codes(config):
    run = Run(config, BRISK)
    weight = run.model.model.layers[0].mlp.down_proj.weight
    weight.scale *= 1 + 5 * torch.rand_like(weight.scale)
    spoiled, state = run.divergence(), copy.deepcopy(run.model.state_dict())
    distilled = run.distil()
    assert all(map(torch.equal, state.values(), run.model.state_dict().values()))
    assert not hooks(run.model) and len(distilled) == 14
    for slot, new in distilled.items():
        assert torch.equal(new.qdata, slot.weight.qdata)
        install_weight(slot, new)
    assert run.divergence() < 0.5 * spoiled
    assert tn.fuse_norms_(run.model) == 4  # layers that shared an input rule still do


def test_it_is_dropped_where_held_out_data_gets_worse(capsys):
    wild = replace(BRISK, distillation_rates=LearningRates(0.3, 0.1, 0.3, 0.3, 0.3))
    assert Run(CONFIGS["w4a8"], wild).distil() == {}
    assert "dropped" in capsys.readouterr().err


def test_the_gradient_of_block_after_block_equals_that_of_the_whole_model():
    run = Run(tn.NPUW8A8Config(rotation="kronecker"), BRISK)
    layer = run.model.model.layers[0].self_attn.o_proj
    layer.weight.mul_(5)
    distiller, lesson = run.distiller, run.distiller.lessons[0]
    students = {block: distiller._students(run.groups[block], run.recipes) for block in run.groups}
    distiller._backpropagate(students, lesson, typical := 1e-3)
    (student,) = (s for each in students.values() for s in each if s.slots[0].module is layer)
    found = student._outputs[0].log_gains.grad

    # The same change of the float model, under plain autograd.
    model, ids = copy.deepcopy(run.exact), lesson.batch.inputs["input_ids"]
    log_gains = torch.zeros(128, requires_grad=True)
    float_layer = model.model.layers[0].self_attn.o_proj
    float_layer.register_forward_hook(lambda _, x, y: 5 * y * log_gains.exp())
    wanted = run.exact(ids).logits.log_softmax(-1)
    with torch.enable_grad():
        gaps = wanted - model(ids).logits.log_softmax(-1)
        divergences = (wanted.exp() * gaps).sum(-1)
        (typical * torch.log(1 + divergences / typical)).sum().backward()
    assert relative_error(found, log_gains.grad) < 0.15


def test_a_float16_model_with_masked_logits_and_large_states_is_mended():
    def prepare(model):
        model.model.embed_tokens.weight *= 300
        for block in model.model.layers:
            block.mlp.down_proj.weight *= 300
        model.lm_head.register_forward_hook(lambda _, x, y: y.index_fill(-1, torch.tensor(0), -inf))
        return model.half()

    run = Run(CONFIGS["w4a8"], BRISK, prepare)
    run.model.model.layers[0].mlp.down_proj.weight.mul_(3)
    slot = next(slot for slot in run.recipes if slot.path.endswith("0.mlp.down_proj"))
    assert (run.distil()[slot].scale / slot.weight.scale).mean() < 0.8


def test_it_rounds_tokens_as_the_target_will_and_installs_the_configs_grid(monkeypatch):
    seen, real = set(), StudentGroup.weights

    def weights(self, as_served=False):
        found = real(self, as_served)
        seen.update((as_served, weight.spec.token_grid) for weight in found.values())
        return found

    losses = iter(torch.tensor([[2.0], [1.0]]))
    monkeypatch.setattr(StudentGroup, "weights", weights)
    monkeypatch.setattr(Distiller, "_held_out_losses", lambda *_: next(losses))
    model = quickly_best(monkeypatch, target="compressed-tensors")
    assert seen == {(True, "unrounded"), (False, "int8")}
    assert model.model.layers[0].mlp.up_proj.weight.scheme == "w4a8"


def test_running_out_of_memory_loses_only_the_distillation(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(Distiller, "_backpropagate", fail)
    with pytest.warns(UserWarning, match="Distillation ran out of memory"):
        model = quickly_best(monkeypatch, head=tn.NPUW8A8Config())
    assert model.lm_head.weight.scheme == "w8a8"


def test_it_says_when_its_teacher_is_partly_quantized(monkeypatch, capsys):
    monkeypatch.setattr(sampling, "TOKENS", 256)
    model, config = tiny_model(num_hidden_layers=3), CONFIGS["w4a8"]
    tn.calibrate_(model, config, [DATA], filter_fn=lambda _, name: "layers.0.mlp" in name)
    tn.calibrate_(model, config, [DATA], effort="best")
    assert "Start from the float model for the most accurate" in capsys.readouterr().err


def test_the_loss_keeps_its_scale_when_most_outputs_are_sure():
    distiller = Run(CONFIGS["w4a8"], BRISK).distiller
    assert distiller._typical(torch.tensor([1.0, 2.0, 9.0])) == 2
    assert distiller._typical(torch.tensor([0.0, 0.0, 9.0])) == pytest.approx(0.3)


def test_a_parameter_that_blocks_are_called_with_gets_no_gradient():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = DebertaV2Config(
        vocab_size=320, num_hidden_layers=2, relative_attention=True, pos_att_type=["c2p"], **sizes
    )
    model, brief = DebertaV2Model(config), CalibrationOptions(min_steps=2, input_epochs=0.1)
    calibrate_streamed(Source(model), CONFIGS["w4a8"], [DATA], effort="best", options=brief)
    assert all(parameter.grad is None for parameter in model.parameters())


def quickly_best(monkeypatch, **arguments):
    monkeypatch.setattr(sampling, "can_sample", lambda model: False)
    model, brief = tiny_model(), CalibrationOptions(min_steps=2, input_epochs=0.1)
    config = CONFIGS["w4a8"]
    calibrate_streamed(Source(model), config, [DATA], effort="best", options=brief, **arguments)
    return model
