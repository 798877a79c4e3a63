import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_calls import cpu, reference

from torchao_npu.formats import FLOAT_DTYPES, MAX_WIDTH
from torchao_npu.layouts import LAYOUTS, Packed


def random_codes(m, k, bits):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (m, k), dtype=torch.int8)


def assert_exact(codes, bits, weight, integers):
    sums = cpu.accumulate(codes, bits, weight)
    assert sums.dtype == torch.int32
    assert torch.equal(sums.long(), codes.long() @ integers.T)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 45), st.integers(1, 150), st.integers(1, 700), st.sampled_from([4, 8]))
def test_sums_are_exact_at_any_size(path, layout, make_weight, m, n, k, bits):
    weight, integers, _ = make_weight(layout, n, k)
    assert_exact(random_codes(m, k, bits), bits, weight, integers)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(4, 33), st.integers(1, 90), st.integers(1, 70), st.sampled_from([4, 8]))
def test_sums_are_exact_for_a_batch_and_a_models_widths(
    path, layout, make_weight, m, n, steps, bits
):
    """Multiples of 64, which AVX2 multiplies in strips. Rotated tokens are about Gaussian."""
    weight, integers, _ = make_weight(layout, n, 64 * steps)
    limit = 2 ** (bits - 1)
    codes = (torch.randn(m, 64 * steps) * limit / 3.5).round().clamp(-limit, limit - 1)
    assert_exact(codes.to(torch.int8), bits, weight, integers)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "shape", [(1, 1100, 130), (129, 70, 96), (3, 66, 4296), (65, 66, 4296)], ids=str
)
def test_sums_are_exact_across_blocks(path, layout, make_weight, bits, shape):
    m, n, k = shape
    weight, integers, _ = make_weight(layout, n, k)
    assert_exact(random_codes(m, k, bits), bits, weight, integers)


def test_extreme_codes_do_not_saturate(path, layout, make_weight):
    k = 65536
    ends = [[-128], [127], [127]] if layout == "int8" else [[-8], [7], [7]]
    group_scale = torch.tensor([[16.0], [18.14], [-18.28]])  # weights -128, 127 and -128
    weight, integers, _ = make_weight(
        layout, 3, k, fill=torch.tensor(ends), group_scale=group_scale
    )
    for bits, values in ((4, [-8, 7]), (8, [-128, 127, 120, -120, 119, -8, 8])):
        codes = torch.tensor(values, dtype=torch.int8)[:, None].expand(-1, k)
        for tokens in (codes, codes.repeat(2, 1), codes.repeat(32, 1)[:64], *codes.split(1)):
            assert_exact(tokens, bits, weight, integers)


@pytest.mark.parametrize(("m", "k"), [(5, 2240), (16, 2240), (16, 2202), (40, 2202), (137, 2202)])
@pytest.mark.parametrize("crowded", [0, 1, 3])
def test_a_few_large_neighbours_among_small_codes(path, layout, make_weight, m, k, crowded):
    """As in real tokens. A pair that adds up past 128 saturates 16 bits against large weights.

    Three crowded tokens of 16 overflow one list of such pairs, although there are few in all.
    """
    weight, integers, _ = make_weight(layout, 70, k)
    pairs = (random_codes(m, k, 8) // 2).view(m, -1, 2)
    edges = torch.tensor([[64, 64], [64, 65], [-128, 0], [-1, -128], [127, 127], [-128, -128]])
    for token in pairs:
        token[torch.randint(k // 2, (6,))] = edges.to(torch.int8)
    pairs[0, 0] = pairs[-1, -1] = 127
    pairs[m // 2 : m // 2 + crowded, :130] = 127
    assert_exact(pairs.flatten(1), 8, weight, integers)


def test_the_widest_weight_is_exact_and_a_wider_one_is_refused(make_weight):
    weight, integers, _ = make_weight("int8", 1, MAX_WIDTH, fill=torch.tensor(-128))
    assert_exact(integers.to(torch.int8), 8, weight, integers)
    weight, integers, _ = make_weight("int8", 1, MAX_WIDTH + 1, fill=torch.tensor(-128))
    with pytest.raises(ValueError, match="widths from 1 to 131071"):
        cpu.accumulate(integers.to(torch.int8), 8, weight)


def test_every_group_scale_rounds_as_the_format_says(path, make_weight):
    scales = torch.arange(0x4C01, dtype=torch.int16).view(torch.float16)[:, None]  # 0 to 16
    weight, integers, _ = make_weight(
        "marlin_qqq_g128", len(scales), 16, fill=torch.arange(-8, 8), group_scale=scales
    )
    assert_exact(torch.eye(16, dtype=torch.int8), 4, weight, integers)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_the_epilogue_equals_the_reference(path, layout, make_weight, dtype):
    weight, integers, scale = make_weight(layout, 77, 200, extras=True)
    for m, bits, bias_dtype in zip((1, 5, 2), (8, 8, 4), FLOAT_DTYPES, strict=True):
        codes, token_scale = random_codes(m, 200, bits), torch.rand(m)
        bias = torch.randn(77).to(bias_dtype)
        y = cpu.matmul(codes, token_scale, bits, weight, bias, dtype)
        assert torch.equal(y, reference.matmul(codes, token_scale, bits, weight, bias, dtype))
        sums = codes.long() @ integers.T + weight.quant_bias
        assert torch.equal(cpu.accumulate(codes, bits, weight).long(), sums)
        exact = sums * scale * token_scale[:, None] + weight.bias_correction + bias
        torch.testing.assert_close(y, exact.to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_floats_convert_as_torch_does(path, make_weight, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    weight, _, _ = make_weight("int8", len(every), 1)
    zero, one = torch.zeros(1, 1, dtype=torch.int8), torch.ones(1)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    widened = cpu.matmul(zero, one, 8, weight, every, torch.float32)[0]
    torch.testing.assert_close(widened, every.float(), **exactly)
    ties = ((every.double() + every.roll(1).double()) / 2).float()
    edges = torch.tensor([65519.99, 65520, 1e30, 2**-25, 3e-8, 3.4e38, 1e-45, -65520]).repeat(8192)
    for values in (widened, ties, ties.nextafter(one), ties.nextafter(-one), edges):
        rounded = cpu.matmul(zero, one, 8, weight, values, dtype)[0]
        torch.testing.assert_close(rounded, values.to(dtype), **exactly)


@pytest.mark.parametrize("code", [8, -9, 127, -128])
def test_a_code_past_four_bits_is_refused(path, layout, make_weight, code):
    codes = random_codes(3, 131, 4)
    codes[2, 130] = code
    with pytest.raises(ValueError, match=r"4-bit codes must lie in -8\.\.7"):
        cpu.accumulate(codes, 4, make_weight(layout, 5, 131)[0])


@pytest.mark.parametrize("m", [1, 6])
def test_slices_of_a_weight_are_read_in_place(path, layout, make_weight, m):
    whole, integers, _ = make_weight(layout, 192, 512)
    stored = LAYOUTS[layout].cut(LAYOUTS[layout].cut(Packed(*whole[3:6]), 0, 64, 192), 1, 128, 384)
    weight = whole._replace(out_features=128, width=256, **stored._asdict())
    codes, token_scale = random_codes(m, 256, 8), torch.rand(m)
    assert_exact(codes, 8, weight, integers[64:, 128:384])
    with_few_outliers = codes // 2
    with_few_outliers[:, 6:8] = 127
    assert_exact(with_few_outliers, 8, weight, integers[64:, 128:384])
    arguments = (codes, token_scale, 8, weight, None, torch.float32)
    assert torch.equal(cpu.matmul(*arguments), reference.matmul(*arguments))
    by_columns = weight._replace(qdata=weight.qdata.T.contiguous().T)
    assert_exact(codes, 8, by_columns, integers[64:, 128:384])


def test_rows_more_than_2_to_the_32_bytes_apart(layout, make_weight):
    weight, integers, _ = make_weight(layout, 2, 32)
    stride = 2**32 // weight.qdata.element_size() + 3
    # Only the pages that are written take up memory.
    apart = torch.empty_strided(weight.qdata.shape, (stride, 1), dtype=weight.qdata.dtype)
    weight = weight._replace(qdata=apart.copy_(weight.qdata))
    for m in (1, 4):
        assert_exact(random_codes(m, 32, 8), 8, weight, integers)
