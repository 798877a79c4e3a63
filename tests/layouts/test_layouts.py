import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import quantized_linear

import torchao_npu as tn
from torchao_npu.layouts import LAYOUTS
from torchao_npu.quantize import quantize_weight


def random_plain(layout, *shape):
    limit = 2 ** (layout.bits - 1)
    codes = torch.randint(-limit, limit, shape, dtype=torch.int8)
    groups = (torch.rand(*shape[:-1], -(-shape[-1] // 128)) * 15).half() if layout.grouped else None
    return codes, torch.rand(*shape[:-1], 1), groups


@given(
    st.sampled_from(list(LAYOUTS.values())), st.integers(1, 140), st.integers(1, 300), st.booleans()
)
def test_unpack_is_the_inverse_of_pack(layout, n, k, experts):
    plain = random_plain(layout, *(2,) * experts, n, k)
    torch.testing.assert_close(
        tuple(layout.unpack(*layout.pack(*plain), shape=(n, k))), plain, rtol=0, atol=0
    )


def test_int4pack_is_low_nibble_first():
    packed = tn.NPUInt4PackLayout().pack(
        torch.tensor([[1, 2, 3, 4, 5, 6, 7, -8]]), torch.ones(1, 1)
    )
    assert packed.qdata.item() == 0x87654321 - 2**32


@pytest.mark.parametrize("grouped", [False, True])
def test_marlin_follows_the_index_formulas(grouped):
    layout, (n, k) = tn.MarlinQQQLayout(128 if grouped else None), (128, 256)
    codes, scale, groups = random_plain(layout, n, k)
    packed = layout.pack(codes, scale, groups)
    stored, words = (codes + 8 * grouped).tolist(), packed.qdata.tolist()
    interleave = (0, 2, 4, 6, 1, 3, 5, 7) if grouped else (4, 0, 5, 1, 6, 2, 7, 3)
    for r, b, i, j, t in itertools.product(*map(range, (k // 16, n // 64, 32, 4, 8))):
        e = interleave[t]
        code = stored[64 * b + 16 * j + 8 * (e // 4) + i // 4][16 * r + 4 * (i % 4) + e % 4]
        assert words[r][128 * b + 4 * i + j] >> 4 * t & 15 == code & 15
    for b, i, j in itertools.product(range(n // 32), range(4), range(8)):
        row = 32 * b + 2 * i + 8 * (j // 2) + j % 2
        assert packed.scale[0, 32 * b + 8 * i + j] == scale[row, 0] / (1 if grouped else 16)
    for b, i, j in itertools.product(range(n // 64 * grouped), range(8), range(8)):
        assert torch.equal(packed.group_scale[:, 64 * b + 8 * i + j], groups[64 * b + i + 8 * j])
    for forward, reverse in zip(layout.permutations(), layout.reverse_permutations(), strict=True):
        assert torch.equal(forward[reverse], torch.arange(len(forward)))


@pytest.mark.parametrize("group_size", [None, 128])
def test_absmax_follows_the_float16_steps_of_qqq(group_size):
    half, single = np.float16, np.float32
    weight = (torch.randn(64, 512) * torch.logspace(-2, 0, 64)[:, None]).half()
    config = tn.MarlinQQQConfig(group_size, rotation=None, weight_scale="absmax")
    codes, scale, groups = quantize_weight(weight, config).get_plain()
    w = weight.numpy()
    if group_size is None:
        step = abs(w).max(1, keepdims=True) / half(7)
        assert np.array_equal(codes, np.rint(w / step).clip(-7, 7))
        assert np.array_equal(scale, 16 * single(step / half(16)))
        return
    w = w.reshape(64, 4, 128)
    step = half(single(abs(w).max(2, keepdims=True)) * single(2 / 15))
    levels = np.rint(w / step).clip(-8, 7)
    channel = single(abs(levels * step).max((1, 2)) / half(127))[:, None]
    assert np.array_equal(codes, levels.reshape(64, 512)) and np.array_equal(scale, channel)
    assert np.array_equal(groups, half(single(step[..., 0]) / channel))


@pytest.mark.parametrize("target", LAYOUTS.values(), ids=str)
def test_to_layout_keeps_the_numbers_or_refuses(config, target):
    weight, x = quantized_linear(config)[0].weight, torch.randn(3, 256)
    wide = weight.layout.bits == 8 or (weight.layout.grouped and not target.grouped)
    if wide and target.bits == 4:
        with pytest.raises(ValueError, match="without loss"):
            weight.to_layout(target)
        return
    moved = weight.to_layout(target)
    assert moved.layout == target and torch.equal(moved.dequantize(), weight.dequantize())
    assert torch.equal(torch.nn.functional.linear(x, moved), torch.nn.functional.linear(x, weight))


def test_codes_out_of_range_are_refused():
    with pytest.raises(ValueError, match="codes from -8 to 7, but these range from 0 to 8"):
        tn.NPUInt4PackLayout().pack(torch.tensor([[0, 8]]), torch.ones(1, 1))
