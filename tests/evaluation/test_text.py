import json
import math

import pytest
import torch
from support import TEXT, tiny_model, tiny_tokenizer, token_ids

from torchao_npu.evaluation.perplexity import evaluate
from torchao_npu.evaluation.text import read_windows

TOKENIZER, RECORDS = tiny_tokenizer(), (json.dumps({"text": TEXT}) + "\n") * 3


def windows(path, content, count=None):
    path.write_bytes(content)
    return read_windows(path, TOKENIZER, 16, count)


@pytest.mark.parametrize(("name", "clean"), [("a.txt", TEXT * 3), ("A.JSONL", RECORDS)])
def test_line_ends_and_a_byte_order_mark_change_nothing(tmp_path, name, clean):
    variants = [clean.replace("\n", "\r\n").encode(), clean.encode("utf-8-sig")]
    variants += [clean.replace("}\n", "}\n \n\n").encode()]
    wanted = windows(tmp_path / name, clean.encode())
    assert all(torch.equal(windows(tmp_path / name, content), wanted) for content in variants)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", (RECORDS + "\n{oops\n").encode(), "Line 5 .* not valid JSON"),
        ("a.jsonl", b'{"body": "x"}', 'Line 1 .* "text" field'),
        ("a.jsonl", rb'{"text": "cut \ud83d"}', "Line 1 .* surrogate"),
        ("a.jsonl", RECORDS.encode("utf-16-le"), "not UTF-8"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", b" \n\n", "too little text"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        windows(tmp_path / name, content)


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    start = windows(tmp_path / "a.txt", (TEXT * 5000).encode() + b"\xff", count=4)
    assert start.flatten().tolist() == TOKENIZER(TEXT * 3).input_ids[:64]


def test_scores_equal_the_models_own_loss():
    model, other, ids = tiny_model(), tiny_model(seed=1), token_ids(3, 20)
    scores = evaluate(model, ids, other)
    ours, theirs = (each(ids, labels=ids) for each in (model, other))
    assert scores["perplexity"] == pytest.approx(math.exp(ours.loss.item()), rel=1e-4)
    assert scores["perplexity_ratio"] == pytest.approx(
        math.exp((ours.loss - theirs.loss).item()), rel=1e-4
    )
    predictions = (
        torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (theirs, ours)
    )
    assert scores["kl_divergence"] == pytest.approx(
        torch.distributions.kl_divergence(*predictions).mean().item(), rel=1e-3
    )
    assert evaluate(model, ids, model)["top1_agreement"] == 1
