import pytest
import torch
from support import CONFIGS, tiny_model, token_ids

import torchao_npu as tn
from torchao_npu.calibration import Source
from torchao_npu.calibration.data import mixing, sampling
from torchao_npu.calibration.options import CalibrationOptions

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(sampling, "TOKENS", 1024)
    monkeypatch.setattr(sampling, "_LENGTH", 32)


@pytest.mark.parametrize(
    ("rows", "real", "effort", "written"),
    [
        (80, 64, "fast", 2560),
        (80, 56, "fast", 2240),
        (80, 40, "fast", 0),
        (4, 64, "best", 1024),
        (40, 64, "best", 2560),
    ],
)
def test_samples_are_in_proportion_to_the_real_tokens(rows, real, effort, written):
    mask = (torch.arange(64) < real).long().expand(rows, 64)
    given = [{"input_ids": token_ids(rows, 64), "attention_mask": mask}]
    source, cpu = Source(tiny_model(num_hidden_layers=1)), torch.device("cpu")
    first, *samples = mixing.with_own_samples(source, given, effort, cpu, 0, CalibrationOptions())
    assert first is given[0]
    assert sum(each["input_ids"].numel() for each in samples) == written


def test_a_model_that_cannot_write_is_calibrated_on_the_data_alone(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(sampling, "_draw", fail)
    model = tiny_model(num_hidden_layers=1)
    with pytest.warns(UserWarning, match="could not write samples.*out of memory"):
        report = tn.calibrate_(model, CONFIGS["w4a8"], [token_ids(80, 64)])
    assert {layer.scheme for layer in report} == {"w4a8"} and not report.unreached
    assert type(model.lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize(("end", "from_the_start"), [(0, 2), ([1, 0], 2), (1, 4)])
def test_first_tokens_vary_where_prompts_have_no_start_token(monkeypatch, end, from_the_start):
    monkeypatch.setattr(sampling, "_LENGTH", 80)
    source = Source(tiny_model(num_hidden_layers=1, bos_token_id=0, eos_token_id=end))
    rows = [
        row for each in sampling.sample_text(source, torch.device("cpu"), 0, 320) for row in each
    ]
    assert len(rows) == 4 and sum(row[0] == 0 for row in rows) == from_the_start
