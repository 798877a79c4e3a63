"""What a release saved opens in every later one. `format_1` was written by commit 03394e2."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import relative_error
from transformers import AutoModelForCausalLM

import torchao_npu as tn
from torchao_npu import cli

HERE = Path(__file__).parent
maker = SimpleNamespace(**runpy.run_path(str(HERE / "make_files.py")))
LOADERS = {
    "llama": AutoModelForCausalLM.from_pretrained,
    "experts": AutoModelForCausalLM.from_pretrained,
    "gpt2": AutoModelForCausalLM.from_pretrained,
    "ascend": tn.load_ascend,
    "qqq": tn.load_qqq,
}
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(params=sorted(HERE.glob("format_*")), ids=lambda path: path.name)
def release(request):
    return SimpleNamespace(
        folder=request.param,
        weights=json.loads((request.param / "weights.json").read_text()),
        outputs=load_file(request.param / "outputs.safetensors"),
    )


@pytest.mark.parametrize("name", LOADERS)
def test_a_folder_opens_with_equal_weights(release, name):
    model = LOADERS[name](release.folder / name)
    assert maker.digests(model.state_dict()) == release.weights[name]
    logits = torch.nn.Module.float(model)(maker.IDS[:1, :8]).logits
    assert relative_error(logits, release.outputs[name]) < 0.02  # room for a flipped code
    assert cli.main(["inspect", str(release.folder / name)]) == 0


@pytest.mark.parametrize("name", ["llama", "experts", "gpt2"])
def test_a_folder_is_saved_again_without_loss(release, name, tmp_path):
    tn.save_pretrained(LOADERS[name](release.folder / name), tmp_path)
    assert maker.digests(LOADERS[name](tmp_path).state_dict()) == release.weights[name]


def test_a_state_dict_opens_with_equal_weights(release):
    state = torch.load(release.folder / "llama.pt", weights_only=True)
    assert maker.digests(state) == release.weights["llama"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_into_a_rough_model(release):
    model = maker.quantized(
        maker.float_model(attention_bias=True, tie_word_embeddings=True), tn.NPUW4A8Config()
    )
    planner = tn.load_planner(model)
    dcp.load(model.state_dict(), checkpoint_id=release.folder / "llama.dcp", planner=planner)
    assert maker.digests(model.state_dict()) == release.weights["llama"]


def test_an_exported_program_runs(release):
    program = torch.export.load(release.folder / "exported.pt2")
    ours = {node.target.name() for node in program.graph.nodes if "torchao_npu" in str(node.target)}
    operators = ("quantize_tokens", "scaled_matmul", "linear", "grouped_matmul")
    assert ours == {f"torchao_npu::{name}" for name in operators}
    found = program.module()(release.outputs["exported.pt2 input"])
    assert relative_error(found, release.outputs["exported.pt2"]) < 0.005


def test_the_operators_keep_their_schemas(release):
    """Exported programs name each argument."""
    for schema in (release.folder / "schemas.txt").read_text().splitlines():
        name = schema.removeprefix("torchao_npu::").partition("(")[0]
        assert str(getattr(torch.ops.torchao_npu, name).default._schema) == schema
