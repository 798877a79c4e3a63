"""Triton kernels for the integer matmul. Weights are widened to int8 in registers.

The weight is the left operand of `tl.dot`, which Hopper may read from registers, so a tile of
sums is (rows, tokens).
"""

import triton
import triton.language as tl

from .tokens import round_half_even


@triton.jit
def _nibbles_times_16(packed, PTX: tl.constexpr):
    """The low and the high nibble of each byte, each left in the top half of an int8."""
    if PTX:  # four bytes an instruction; the interpreter runs no assembly
        low, high = tl.inline_asm_elementwise(
            "shl.b32 $0, $2, 4; and.b32 $0, $0, 0xF0F0F0F0; and.b32 $1, $2, 0xF0F0F0F0;",
            "=r,=r,r",
            [packed],
            dtype=(tl.int8, tl.int8),
            is_pure=True,
            pack=4,
        )
    else:
        low, high = packed << 4, packed & -16
    return low, high


@triton.jit
def _marlin_tile(
    qdata, group_scale, first, start, row_stride, N: tl.constexpr, K: tl.constexpr,
    GROUPED: tl.constexpr, PTX: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """int8 (ROWS, DEPTH) from the bytes of whole tiles, whose order is the tensor cores' own.

    Word (c, q, j) of a tile has columns 4q to 4q + 3 of the rows c + 16j and c + 16j + 8.
    """
    tiles: tl.constexpr = DEPTH // 16
    blocks: tl.constexpr = ROWS // 64
    line = (start // 16 + tl.arange(0, tiles))[:, None]
    byte = (first * 8 + tl.arange(0, ROWS * 8))[None, :]
    valid = (line * 16 < K) & (byte < (N + 63) // 64 * 512)
    packed = tl.load(qdata + line.to(tl.int64) * row_stride + byte, valid, 0)
    if GROUPED:
        # (tile, block, c, q, j, column % 2, second row, column // 2)
        packed = packed.reshape(tiles, blocks, 8, 4, 4, 2, 2)
        nibbles = tl.join(packed & 15, packed >> 4 & 15).permute(1, 4, 6, 2, 0, 3, 7, 5)
        n = first + tl.arange(0, ROWS)
        slot = n // 64 * 64 + n % 8 * 8 + n % 64 // 8
        group = tl.minimum(start, K - 1).to(tl.int64) // 128 * ((N + 63) // 64 * 64)
        lift = tl.load(group_scale + group + slot, n < N, 0.0).to(tl.float32)
        levels = (nibbles.reshape(ROWS, DEPTH).to(tl.int32) - 8).to(tl.float32) * lift[:, None]
        tile = round_half_even(levels).to(tl.int8)
    else:
        # (tile, block, c, q, j, column, second row)
        low, high = _nibbles_times_16(packed.reshape(tiles, blocks, 8, 4, 4, 4), PTX)
        tile = tl.join(high, low).permute(1, 4, 6, 2, 0, 3, 5).reshape(ROWS, DEPTH)
    return tile


@triton.jit
def _finish(
    sums, n, m, count, output, token_scale, scale, quant_bias, correction, bias,
    N: tl.constexpr, LAYOUT: tl.constexpr,
):  # fmt: skip
    rows = n < N
    if quant_bias is not None:
        sums += tl.load(quant_bias + n, rows, 0)[:, None]
    y = sums
    if token_scale is not None:
        slot = n
        if LAYOUT == "marlin_qqq" or LAYOUT == "marlin_qqq_g128":
            slot = n // 32 * 32 + n % 8 // 2 * 8 + n % 32 // 8 * 2 + n % 2
        factors = tl.load(scale + slot, rows, 0.0)
        if LAYOUT == "marlin_qqq":  # the format's scales are meant for 16 * code
            factors *= 16.0
        y = (
            sums.to(tl.float32)
            * factors[:, None]
            * tl.load(token_scale + m, m < count, 0.0)[None, :]
        )
        if correction is not None:
            y += tl.load(correction + n, rows, 0.0)[:, None]
        if bias is not None:
            y += tl.load(bias + n, rows, 0.0).to(tl.float32)[:, None]
    tl.store(output + m[None, :] * N + n[:, None], y, rows[:, None] & (m < count)[None, :])


@triton.jit(do_not_specialize=["count"])
def multiply(
    codes, qdata, group_scale, partial_sums, row_stride,
    count, output, token_scale, scale, quant_bias, correction, bias,
    N: tl.constexpr, K: tl.constexpr, LAYOUT: tl.constexpr, PTX: tl.constexpr, PLANAR: tl.constexpr,
    ROWS: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles, splits of K). Each split runs STEPS of DEPTH columns.

    With PLANAR, a token holds its even columns and then its odd ones.
    """
    # Neighbouring programs share eight tiles of tokens, which then stay in the L2 cache.
    band, within = (
        tl.program_id(0) // (8 * tl.cdiv(N, ROWS)),
        tl.program_id(0) % (8 * tl.cdiv(N, ROWS)),
    )
    height = tl.minimum(tl.cdiv(count, TOKENS) - 8 * band, 8)
    first = within // height * ROWS
    n = first + tl.arange(0, ROWS)
    m = (8 * band + within % height).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    lines, live = codes + m[:, None] * K, (m < count)[:, None]
    weights, rows = qdata + n.to(tl.int64)[:, None] * row_stride, (n < N)[:, None]
    sums = tl.zeros((ROWS, TOKENS), tl.int32)
    for step in range(STEPS):
        start = (tl.program_id(1) * STEPS + step) * DEPTH
        k = (start + tl.arange(0, DEPTH))[None, :]
        if LAYOUT == "int4pack":
            pair = (start // 2 + tl.arange(0, DEPTH // 2))[None, :]
            valid = pair < (K + 1) // 2
            low, high = _nibbles_times_16(tl.load(weights + pair, rows & valid, 0), PTX)
            if PLANAR:
                even = tl.load(lines + pair, live & valid, 0)
                odd = tl.load(lines + K // 2 + pair, live & valid, 0)
            else:
                both = tl.load(lines + k, live & (k < K), 0)
                even, odd = both.reshape(TOKENS, DEPTH // 2, 2).split()
            sums = tl.dot(low, even.T, sums, out_dtype=tl.int32)
            sums = tl.dot(high, odd.T, sums, out_dtype=tl.int32)
        else:
            if LAYOUT == "int8":
                tile = tl.load(weights + k, rows & (k < K), 0)
            else:
                tile = _marlin_tile(
                    qdata, group_scale, first, start, row_stride,
                    N, K, LAYOUT == "marlin_qqq_g128", PTX, ROWS, DEPTH,
                )  # fmt: skip
            sums = tl.dot(tile, tl.load(lines + k, live & (k < K), 0).T, sums, out_dtype=tl.int32)
    if LAYOUT == "int4pack" or LAYOUT == "marlin_qqq":
        sums >>= 4
    if partial_sums is None:
        _finish(
            sums, n, m, count, output, token_scale, scale, quant_bias, correction, bias, N, LAYOUT
        )
    else:
        place = (tl.program_id(1) * count + m[None, :]) * N + n[:, None]
        tl.store(partial_sums + place, sums, rows & (m < count)[None, :])


@triton.jit(do_not_specialize=["count"])
def add_splits(
    partial_sums, count, output, token_scale, scale, quant_bias, correction, bias,
    N: tl.constexpr, LAYOUT: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Grid: (tiles of rows, tokens)."""
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    m = tl.program_id(1).to(tl.int64) + tl.arange(0, 1)
    sums = tl.zeros((ROWS, 1), tl.int32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(
            partial_sums + (split * count + m[None, :]) * N + n[:, None], (n < N)[:, None], 0
        )
    _finish(sums, n, m, count, output, token_scale, scale, quant_bias, correction, bias, N, LAYOUT)


@triton.jit
def separate_columns(codes, planar, K: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: (tokens, blocks). Writes a token's even columns, then its odd ones. K is even."""
    line = tl.program_id(0).to(tl.int64) * K
    k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair = tl.program_id(1) * (BLOCK // 2) + tl.arange(0, BLOCK // 2)
    even, odd = tl.load(codes + line + k, k < K, 0).reshape(BLOCK // 2, 2).split()
    tl.store(planar + line + pair, even, pair < K // 2)
    tl.store(planar + line + K // 2 + pair, odd, pair < K // 2)
