"""Triton kernels that turn tokens into codes: norm, shift, channel scales, transform, rounding.

With PLANAR, a token's even columns are written first and its odd ones after them, which is the
order in which int4pack's bytes unpack.
"""

import triton
import triton.language as tl

from .overlap import wait_for_previous

# Adding 1.5 * 2^23 leaves an integer, rounded half to even, in the low bits of a float32.
ROUNDER = tl.constexpr(12582912.0)


@triton.jit
def low_byte(x):
    return x.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _prepared(x, k, valid, inverse_rms, gain, beta, shift, pre_scale):
    if gain is not None:
        x = x * inverse_rms * tl.load(gain + k, valid, 0.0)
    if beta is not None:
        x += tl.load(beta + k, valid, 0.0)
    if shift is not None:
        x -= tl.load(shift + k, valid, 0.0)
    if pre_scale is not None:
        x *= tl.load(pre_scale + k, valid, 0.0)
    return x


@triton.jit
def _magnitude_bits(x):
    """These sort as magnitudes do, with NaN on top, which a float maximum would drop."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _peak(magnitude_bits):
    return tl.max(magnitude_bits).to(tl.float32, bitcast=True)


@triton.jit
def _unit_of(peak):
    """A power of two near `peak`, and its inverse. Dividing by it is exact, and fits float16."""
    exponent = peak.to(tl.int32, bitcast=True) & 0x7F800000
    exponent = tl.minimum(tl.maximum(exponent, 0x00800000), 0x7E800000)
    return (
        exponent.to(tl.float32, bitcast=True),
        (0x7F000000 - exponent).to(tl.float32, bitcast=True),
    )


@triton.jit
def _token_scale(peak, clip_ratio, static_scale, BITS: tl.constexpr):
    if static_scale is not None:
        scale = tl.load(static_scale)
    else:
        scale = tl.div_rn(peak * clip_ratio, 7.0 if BITS == 4 else 127.0)
    return tl.where(peak < float("inf"), scale, float("nan"))


@triton.jit
def _codes(z, unit, scale, static_offset, BITS: tl.constexpr):
    """The codes of `z * unit`. A token whose scale is zero or NaN gets zeros."""
    usable = scale > 0
    steps_a_unit = tl.div_rn(unit, tl.where(usable, scale, 1.0))
    low = -8.0 if BITS == 4 else -127.0
    high = 7.0 if BITS == 4 else 127.0
    if static_offset is None:
        rounded = tl.fma(z, steps_a_unit, ROUNDER)
    else:
        rounded = tl.fma(z, steps_a_unit, tl.load(static_offset)) + ROUNDER
        low = -128.0
    rounded = tl.maximum(rounded, ROUNDER + tl.where(usable, low, 0.0))
    return low_byte(tl.minimum(rounded, ROUNDER + tl.where(usable, high, 0.0)))


@triton.jit
def _store_run(line, start, codes, WIDTH: tl.constexpr, PLANAR: tl.constexpr):
    """Writes a 1-D block of codes, which begins at column `start` of the token at `line`."""
    if PLANAR:
        pair = start // 2 + tl.arange(0, codes.shape[0] // 2)
        even, odd = codes.reshape(codes.shape[0] // 2, 2).split()
        tl.store(line + pair, even, pair < WIDTH // 2)
        tl.store(line + WIDTH // 2 + pair, odd, pair < WIDTH // 2)
    else:
        k = start + tl.arange(0, codes.shape[0])
        tl.store(line + k, codes, k < WIDTH)


@triton.jit
def _store_matrix(line, codes, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PLANAR: tl.constexpr):
    """Writes the top left (ROWS, COLUMNS) of a tile of codes."""
    if PLANAR:
        even, odd = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).split()
        _store_corner(line, even, ROWS, COLUMNS // 2)
        _store_corner(line + ROWS * COLUMNS // 2, odd, ROWS, COLUMNS // 2)
    else:
        _store_corner(line, codes, ROWS, COLUMNS)


@triton.jit
def _store_corner(pointer, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(pointer + row * COLUMNS + column, tile, (row < ROWS) & (column < COLUMNS))


@triton.jit
def _product(a, b, total, PRECISE: tl.constexpr):
    """`total + a @ b` near unit size, on float16 tensor cores. PRECISE adds what they lose."""
    a_high, b_high = a.to(tl.float16), b.to(tl.float16)
    total = tl.dot(a_high, b_high, total)
    if PRECISE:
        total = tl.dot((a - a_high.to(tl.float32)).to(tl.float16), b_high, total)
        total = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.float16), total)
    return total


@triton.jit
def _factor(pointer, row, column, SIDE: tl.constexpr):
    """Some rows and columns of a square factor, with zeros past its edge."""
    row, column = row[:, None], column[None, :]
    return tl.load(pointer + row * SIDE + column, (row < SIDE) & (column < SIDE), 0.0)


@triton.jit
def _places(row, column, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Where in a token some rows and columns of its matrix lie, and which of them exist."""
    k = row[:, None] * COLUMNS + column[None, :]
    return k, (column < COLUMNS)[None, :] & (k < WIDTH)


@triton.jit(do_not_specialize=["count"])
def mix_and_quantize(
    tokens, codes, scales, count, gain, beta, eps, shift, pre_scale, left, right,
    clip_ratio, static_scale, static_offset,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BITS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
    PRECISE: tl.constexpr, PLANAR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A token stays in registers as a matrix. A program loads the factors once for its tokens."""
    wait_for_previous(OVERLAP)
    row, column = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_COLUMNS)
    k, valid = _places(row, column, WIDTH, COLUMNS)
    upcoming = tl.load(tokens + tl.program_id(0).to(tl.int64) * WIDTH + k, valid, 0.0)
    kept: tl.constexpr = tl.float32 if PRECISE else tl.float16
    if left is not None:
        left_factor = _factor(left, row, row, ROWS).to(kept).T
    if right is not None:
        right_factor = _factor(right, column, column, COLUMNS).to(kept)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), num_stages=1):
        token = tl.cast(index, tl.int64)
        x = upcoming.to(tl.float32)
        following = token + tl.num_programs(0)  # read while this token is worked on
        wanted = valid & (tl.broadcast_to(following, k.shape) < count)
        upcoming = tl.load(tokens + following * WIDTH + k, wanted, 0.0)
        inverse_rms = 1.0
        if gain is not None:
            inverse_rms = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x = _prepared(x, k, valid, inverse_rms, gain, beta, shift, pre_scale)
        unit, inverse_unit = _unit_of(tl.max(tl.abs(x)))
        z = x * inverse_unit
        if left is not None:
            z = _product(left_factor, z, tl.zeros_like(z), PRECISE)
        if right is not None:
            z = _product(z, right_factor, tl.zeros_like(z), PRECISE)
        scale = _token_scale(_peak(_magnitude_bits(z)) * unit, clip_ratio, static_scale, BITS)
        tl.store(scales + token, scale)
        tile = _codes(z, unit, scale, static_offset, BITS)
        _store_matrix(codes + token * (ROWS * COLUMNS), tile, ROWS, COLUMNS, PLANAR)


@triton.jit
def _measure(
    token, gain, beta, eps, shift, pre_scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    """The inverse RMS and the prepared peak of a token that is too long for the registers."""
    inverse_rms = 1.0
    if gain is not None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            k = start + tl.arange(0, BLOCK)
            x = tl.load(token + k, k < WIDTH, 0.0).to(tl.float32)
            squares += x * x
        inverse_rms = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    peaks = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, WIDTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(token + k, k < WIDTH, 0.0).to(tl.float32)
        x = _prepared(x, k, k < WIDTH, inverse_rms, gain, beta, shift, pre_scale)
        peaks = tl.maximum(peaks, _magnitude_bits(x))
    return inverse_rms, _peak(peaks)


@triton.jit
def mix_band(
    tokens, mixed, gain, beta, eps, shift, pre_scale, left, right,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    BAND: tl.constexpr, TILE_COLUMNS: tl.constexpr, STEP: tl.constexpr,
    PRECISE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens, bands). Writes BAND rows of a large token's transformed matrix, in float32."""
    wait_for_previous(OVERLAP)
    token = tokens + tl.program_id(0).to(tl.int64) * WIDTH
    mixed += tl.program_id(0).to(tl.int64) * (ROWS * COLUMNS)
    band, column = tl.program_id(1) * BAND + tl.arange(0, BAND), tl.arange(0, TILE_COLUMNS)
    inverse_rms, peak = _measure(token, gain, beta, eps, shift, pre_scale, WIDTH, 8192)
    unit, inverse_unit = _unit_of(peak)
    if left is None:
        k, valid = _places(band, column, WIDTH, COLUMNS)
        x = tl.load(token + k, valid, 0.0).to(tl.float32)
        z = _prepared(x, k, valid, inverse_rms, gain, beta, shift, pre_scale) * inverse_unit
    else:
        z = tl.zeros((BAND, TILE_COLUMNS), tl.float32)
        for start in range(0, ROWS, STEP):
            row = start + tl.arange(0, STEP)
            k, valid = _places(row, column, WIDTH, COLUMNS)
            x = tl.load(token + k, valid, 0.0).to(tl.float32)
            x = _prepared(x, k, valid, inverse_rms, gain, beta, shift, pre_scale)
            z = _product(_factor(left, row, band, ROWS).T, x * inverse_unit, z, PRECISE)
    if right is None:
        k, valid = _places(band, column, ROWS * COLUMNS, COLUMNS)
        tl.store(mixed + k, z * unit, valid)
    else:
        for start in range(0, COLUMNS, STEP):
            some = start + tl.arange(0, STEP)
            factor = _factor(right, column, some, COLUMNS)
            part = _product(z, factor, tl.zeros((BAND, STEP), tl.float32), PRECISE)
            places, inside = _places(band, some, ROWS * COLUMNS, COLUMNS)
            tl.store(mixed + places, part * unit, inside)


@triton.jit
def quantize_unmixed(
    tokens, codes, scales, gain, beta, eps, shift, pre_scale,
    clip_ratio, static_scale, static_offset,
    WIDTH: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr,
    PLANAR: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Grid: (tokens,). A token of any width. One longer than BLOCK is read again for each step."""
    wait_for_previous(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    token = tokens + index * WIDTH
    inverse_rms, peak = _measure(token, gain, beta, eps, shift, pre_scale, WIDTH, BLOCK)
    unit, inverse_unit = _unit_of(peak)
    scale = _token_scale(peak, clip_ratio, static_scale, BITS)
    tl.store(scales + index, scale)
    for start in range(0, WIDTH, BLOCK):
        k = start + tl.arange(0, BLOCK)
        x = tl.load(token + k, k < WIDTH, 0.0).to(tl.float32)
        z = _prepared(x, k, k < WIDTH, inverse_rms, gain, beta, shift, pre_scale) * inverse_unit
        run = _codes(z, unit, scale, static_offset, BITS)
        _store_run(codes + index * WIDTH, start, run, WIDTH, PLANAR)


@triton.jit
def separate_columns(
    codes, planar, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    """Grid: (tokens, blocks). Puts codes that are in their natural order into the planar one."""
    wait_for_previous(OVERLAP)
    line, start = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK
    k = start + tl.arange(0, BLOCK)
    _store_run(planar + line, start, tl.load(codes + line + k, k < WIDTH, 0), WIDTH, True)
