import json
import re
import subprocess
import sys

import pytest
import torch
from support import tiny_tokenizer, token_ids
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import torchao_npu as tn
from torchao_npu import cli
from torchao_npu.calibration.block_loop import BlockLoop
from torchao_npu.calibration.data.text import read_windows
from torchao_npu.checkpoints.reading.loading import load_tokenizer
from torchao_npu.kernels.cpu.kernel import _NativeLinear


def test_quantize_inspect_and_generate(command):
    printed = command(
        "quantize float out --layer down_proj=QQQ-g128 --skip 0.self_attn --dtype bfloat16"
    )
    assert re.search(r"size: \S+ kB in bfloat16 -> \S+ kB quantized\nkernel: cpu-", printed)
    table = command("inspect out")
    assert [table.count(f" {scheme} ") for scheme in ("w4a4", "qqq-g128", "float")] == [8, 2, 5]
    assert re.search(r"\d tokens, \S+ tokens/s", command("generate out ferry --max-new-tokens 3"))
    assert "1 of 2 blocks native" in command("generate out ferry --max-new-tokens 2 --kv-bits 4")
    assert "kernel: torch" in command("generate float ferry --max-new-tokens 2 --scheme float")


@pytest.mark.parametrize("saved", [{"use_cache": False}, {"cache_implementation": "static"}])
@pytest.mark.parametrize("cache", ["", "--kv-bits 8"])
def test_a_models_saved_cache_settings_change_no_answer(command, tmp_path, saved, cache):
    def answer():
        printed = command(f"generate out ferry --max-new-tokens 12 {cache}")
        return printed.rstrip().rpartition("\n")[0]  # without the speed

    command("quantize float out --scheme w8a8")
    wanted, file = answer(), tmp_path / "out/generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | saved))
    assert answer() == wanted


def test_generate_uses_the_chat_template(command, tmp_path, monkeypatch):
    command("quantize float out")
    (tmp_path / "out/chat_template.jinja").write_text("The {{ messages[0].content }} leaves")
    prompts, streamer = [], cli.answering.TimedStreamer
    monkeypatch.setattr(
        streamer, "put", lambda s, ids, real=streamer.put: (prompts.append(ids), real(s, ids))
    )
    command("generate out ferry --max-new-tokens 1")
    assert load_tokenizer(tmp_path / "out").decode(prompts[0][0]) == "The ferry leaves"


def test_streamed_calibration_equals_the_api_and_holds_one_float_block(
    command, tmp_path, monkeypatch
):
    held = []

    def watched(self, *arguments, real=BlockLoop._calibrate_block, **options):
        floats = (p for p in self.source.model.parameters() if type(p) is torch.nn.Parameter)
        held.append(sum(p.dim() == 2 and not p.is_meta for p in floats))  # embeddings too
        real(self, *arguments, **options)

    monkeypatch.setattr(BlockLoop, "_calibrate_block", watched)
    command("quantize float out --calibration text.txt --average-bits 5")
    assert held == [7, 7]
    model = AutoModelForCausalLM.from_pretrained("float")
    windows = read_windows(tmp_path / "text.txt", load_tokenizer(tmp_path / "float"), 512, 32)
    tn.calibrate_(model, tn.NPUW4A4Config(), [windows], average_bits=5)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained("out")(token_ids()).logits, model(token_ids()).logits
    )


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ("--calibration text.txt", "ascend"),
        ("--offline-rotation --tensor-parallel-size 2", "ascend --tensor-parallel-size 2"),
        ("--scheme w8a8-static --calibration self", "ascend --dtype float16"),
        ("--scheme qqq-g128 --offline-rotation --calibration text.txt", "qqq"),
    ],
)
def test_quantize_export_and_eval(command, options, form):
    command(f"quantize float out --exportable {options}")
    command(f"export out served --format {form}")
    ours, served = (
        json.loads(
            command(
                f"eval {folder} --text text.txt --reference float --window 128 --windows 8 --json"
            )
        )
        for folder in ("out", "served")
    )
    assert (
        served["kl_divergence"] == pytest.approx(ours["kl_divergence"], rel=0.05)
        and served["kl_divergence"] < 0.01
    )
    assert "14 of 15 linear layers quantized" in command("inspect served")
    assert "tokens/s" in command("generate served ferry --max-new-tokens 2")


def test_an_8_bit_head_stays_tied_to_the_embedding(command):
    command("quantize float out --head int8")
    model, exact = map(AutoModelForCausalLM.from_pretrained, ("out", "float"))
    model.tie_weights()
    assert model.lm_head.weight.scheme == "w8a8"
    assert model.model.embed_tokens.weight is model.lm_head.weight
    assert torch.allclose(model.lm_head.weight.dequantize(), exact.lm_head.weight, atol=2e-3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("quantize ./missing out", "does not exist"),
        ("quantize float float --overwrite", "being read"),
        ("quantize float .", "not empty"),
        ("quantize float text.txt", "is a file"),
        ("quantize float out --scheme w2a2", "invalid choice"),
        ("quantize float out --skip '('", "not a regular expression"),
        ("quantize float out --skip nothing", "matches no layer"),
        ("quantize float out --layer mlp", "REGEX=SCHEME"),
        ("quantize float out --device npu", "torch_npu"),
        ("quantize float out --calibration missing.txt", "does not exist"),
        ("quantize float out --average-bits 12", "average_bits"),
        ("quantize float out --tensor-parallel-size 3", "3 ranks"),
        ("generate float ' '", "empty"),
        ("eval float --text text.txt --window 513", "context is 512"),
        ("export float out --format qqq", "float model"),
        ("inspect .", "config.json"),
        ("bench --shapes 12", "4096x4096"),
        ("bench --plot missing/speed.png", "Cannot write"),
    ],
)
def test_a_mistake_gets_one_sentence_and_leaves_nothing(command, tmp_path, line, cause):
    by_parser = re.search("choice|regular|REGEX|torch_npu|4096", cause)
    message = command(line, status=2 if by_parser else 1)
    assert cause in message and len(message.splitlines()) == 1
    assert {path.name for path in tmp_path.iterdir()} == {"float", "text.txt"}


def test_an_interrupted_quantize_leaves_nothing(command, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("transformers.PreTrainedTokenizerBase.save_pretrained", interrupt)
    assert "interrupted" in command("quantize float out", status=130)
    assert {path.name for path in tmp_path.iterdir()} == {"float", "text.txt"}


def test_the_installed_command_prints_nothing_but_its_message():
    process = subprocess.run(
        [f"{sys.prefix}/bin/torchao-npu", "inspect", "./missing"], capture_output=True, text=True
    )
    assert (process.returncode, process.stderr) == (
        1,
        "torchao-npu: The folder ./missing does not exist.\n",
    )


def test_bench_saves_ratios_and_stops_at_a_wrong_result(command, tmp_path, monkeypatch):
    line = "bench --shapes 64x128 --tokens 1 5 --megabytes 0.02 --rounds 1"
    assert "over aten int4" in command(f"{line} --json times.json --plot times.png")
    times = {
        (t["name"], t["tokens"]): t
        for t in json.loads((tmp_path / "times.json").read_text())["results"]
    }
    assert (
        times["qqq", 5]["speedups"]["float32"]
        == times["float32", 5]["seconds"] / times["qqq", 5]["seconds"]
    )
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")
    printed = command(
        "bench --model float --head int8 --prompt-tokens 16 --batch-sizes 1 3 --kv-bits 4 "
        "--new-tokens 2 --rounds 1"
    )
    assert "w4a4, fused norms, int8 head" in printed
    assert re.search(r"w4a4, fused blocks, int8 head, 4-bit cache +3 +16 ", printed)
    assert "1x64" in command("bench --shapes 70x33 1x64 --tokens 1 --megabytes 0.01 --rounds 1")
    monkeypatch.setattr(
        _NativeLinear, "linear", lambda *a, real=_NativeLinear.linear: 1.1 * real(*a)
    )
    assert "w4a4 is wrong" in command(line, status=1)


def test_an_embedding_that_blocks_are_given_stays_in_memory(command):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = AutoConfig.for_model(
        "deberta-v2", **sizes, num_attention_heads=2, relative_attention=True, pos_att_type=["c2p"]
    )
    for part in (exact := AutoModel.from_config(config), tiny_tokenizer()):
        part.save_pretrained("deberta")
    assert "14 layers calibrated" in command("quantize deberta out --calibration text.txt")
    tables = (
        m.embeddings.word_embeddings.weight for m in (exact, AutoModel.from_pretrained("out"))
    )
    assert torch.equal(*tables)


@pytest.mark.parametrize(
    "line",
    [
        "quantize float out --calibration-windows 3",
        "generate float Hi --max-new-tokens 1 --scheme float --calibration text.txt",
    ],
)
def test_an_option_without_effect_is_named(command, capsys, line):
    assert cli.main(line.split()) == 0
    assert re.search(r"warning: --calibration\S* has no effect", capsys.readouterr().err)


def test_exportable_does_not_forbid_a_head_where_it_has_no_effect(command, capsys):
    line = "generate float Hi --max-new-tokens 1 --scheme float --exportable --head int8"
    assert cli.main(line.split()) == 0
    assert "--exportable has no effect" in capsys.readouterr().err
    assert "leave out --head" in command("quantize float out --exportable --head int8", status=1)
