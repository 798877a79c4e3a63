from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import CONFIGS, tiny_model, token_ids

import torchao_npu as tn
from torchao_npu.calibration.capture import block_pair
from torchao_npu.calibration.capture.attention_cache import AttentionCache

pytestmark = pytest.mark.usefixtures("no_grad")


def calibrated():
    """The weights, and how often attention was computed."""
    model = tiny_model()
    with torch.profiler.profile() as profile:
        tn.calibrate_(model, CONFIGS["w4a4"], [token_ids(12, 32)])
    calls = Counter(event.name for event in profile.events())
    return model.state_dict().values(), calls["aten::scaled_dot_product_attention"]


def test_it_saves_attention_calls_and_changes_no_weight(monkeypatch):
    ours, fewer = calibrated()
    monkeypatch.setattr(block_pair, "AttentionCache", nullcontext)
    theirs, more = calibrated()
    assert all(map(torch.equal, ours, theirs)) and 0 < fewer < 0.8 * more


@pytest.mark.parametrize("changed", range(4))
@pytest.mark.parametrize(
    "change",
    [lambda t: t * 2, torch.neg, lambda t: t.flip(-1), lambda t: t.flip(-2)],
    ids=["doubled", "negated", "columns reversed", "rows reversed"],
)
def test_any_changed_operand_is_seen(changed, change):
    operands, cache = [*torch.randn(3, 1, 4, 16, 32), torch.randn(16, 16)], AttentionCache()
    with cache:
        F.scaled_dot_product_attention(*operands[:3], attn_mask=operands[3])
    operands[changed] = change(operands[changed])
    for _ in range(2):
        with cache:
            found = F.scaled_dot_product_attention(*operands[:3], attn_mask=operands[3])
        assert torch.equal(found, F.scaled_dot_product_attention(*operands))
        found.zero_()
