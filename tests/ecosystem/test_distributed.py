import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import CONFIGS, run_on_two_ranks, tiny_model, token_ids
from torchao.quantization import quantize_

import torchao_npu as tn

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "attention_bias": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_two_ranks(Path(__file__).with_name("two_ranks.py"), folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", [*CONFIGS, "calibrated"])
def test_two_ranks_are_as_accurate(results, name):
    whole, split = results[name]["errors"]
    assert split < 1.05 * whole


@pytest.mark.parametrize("name", CONFIGS)
def test_each_rank_holds_about_half(results, name):
    assert 0.5 <= results[name]["share"] < 0.55


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", [*CONFIGS, "calibrated"])
@torch.no_grad()
def test_a_checkpoint_of_two_ranks_loads_on_one(folder, name):
    model = tiny_model(seed=1, **SIZES)
    quantize_(
        model, tn.for_tensor_parallel(model, CONFIGS.get(name, CONFIGS["w4a4"]), 2), filter_fn=None
    )
    if name == "calibrated":  # its layers' transforms must be in place; its codes need not be
        model.load_state_dict(torch.load(folder / "calibrated-0.pt"), assign=True)
        model.model.layers[0].mlp.down_proj.weight.qdata.zero_()
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder / name)
    model.load_state_dict(state, assign=True)
    assert torch.equal(model(token_ids(4, 32)).logits, torch.load(folder / name / "logits-0.pt"))


def test_ranks_calibrate_to_one_model_as_good_as_a_single_process(folder, results):
    first, second = (torch.load(folder / f"calibrated-{rank}.pt") for rank in (0, 1))
    assert all(map(torch.equal, first.values(), second.values()))
    assert results["calibrated"]["errors"][0] < 0.9 * results["w4a4"]["errors"][0]


def test_split_linear_and_refusals(results):
    assert results["split"] and results["schemes"].count("float") == 1
    assert "rotation='block'" in results["unadapted"]
    assert "quantize first and shard second" in results["order"]


def test_a_size_that_cuts_a_tile_names_the_config_that_works():
    with pytest.raises(ValueError, match=r"32 outputs of .*k_proj.*NPUW4A8Config"):
        tn.for_tensor_parallel(tiny_model(), CONFIGS["qqq"], 2)
