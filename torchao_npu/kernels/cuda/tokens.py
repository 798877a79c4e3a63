"""Triton kernels that turn one token each into codes: norm, shift, scales, transform, rounding."""

import triton
import triton.language as tl


@triton.jit
def round_half_even(x):
    """To int32, for magnitudes under 2^22: adding 1.5 * 2^23 leaves no fraction bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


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
def _magnitude(x):
    """NaN counts as infinite, since a maximum would drop it."""
    return tl.where(x == x, tl.abs(x), float("inf"))


@triton.jit
def _token_scale(peak, clip_ratio, static_scale, BITS: tl.constexpr):
    if static_scale is not None:
        scale = tl.load(static_scale)
    else:
        scale = tl.div_rn(peak * clip_ratio, 7.0 if BITS == 4 else 127.0)
    return tl.where(peak < float("inf"), scale, float("nan"))


@triton.jit
def _codes(z, scale, static_offset, BITS: tl.constexpr):
    steps = tl.div_rn(z, tl.where(scale > 0, scale, 1.0))
    if static_offset is not None:
        steps = tl.minimum(tl.maximum(steps + tl.load(static_offset), -128.0), 127.0)
    elif BITS == 4:
        steps = tl.minimum(tl.maximum(steps, -8.0), 7.0)
    else:
        steps = tl.minimum(tl.maximum(steps, -127.0), 127.0)
    return round_half_even(tl.where(scale > 0, steps, 0.0)).to(tl.int8)


@triton.jit
def _product(a, b, PRECISE: tl.constexpr):
    """Of float32 matrices near unit size, on float16 tensor cores. PRECISE adds what they lose."""
    a_high, b_high = a.to(tl.float16), b.to(tl.float16)
    result = tl.dot(a_high, b_high)
    if PRECISE:
        result = tl.dot((a - a_high.to(tl.float32)).to(tl.float16), b_high, result)
        result = tl.dot(a_high, (b - b_high.to(tl.float32)).to(tl.float16), result)
    return result


@triton.jit
def _factor(pointer, size, BLOCK: tl.constexpr, TRANSPOSED: tl.constexpr):
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets = column * size + row if TRANSPOSED else row * size + column
    return tl.load(pointer + offsets, (row < size) & (column < size), 0.0)


@triton.jit
def mix_and_quantize(
    tokens, codes, scales, gain, beta, shift, pre_scale, static_scale, static_offset,
    width, eps, clip_ratio, left, right, rows, columns,
    BITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISE: tl.constexpr,
):  # fmt: skip
    """The token stays in registers as a (ROWS, COLUMNS) matrix, padded with zeros."""
    token = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    k, inside = row * columns + column, (row < rows) & (column < columns)
    valid = inside & (k < width)
    x = tl.load(tokens + token * width + k, valid, 0.0).to(tl.float32)
    inverse_rms = 1.0
    if gain is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x) / width + eps)
    x = _prepared(x, k, valid, inverse_rms, gain, beta, shift, pre_scale)
    size = tl.max(_magnitude(x))
    z = tl.where((size > 0) & (size < float("inf")), x / size, 0.0)
    if left is not None:
        z = _product(_factor(left, rows, ROWS, True), z, PRECISE)
    if right is not None:
        z = _product(z, _factor(right, columns, COLUMNS, False), PRECISE)
    z *= size
    scale = _token_scale(tl.max(_magnitude(z)), clip_ratio, static_scale, BITS)
    tl.store(scales + token, scale)
    tl.store(codes + token * rows * columns + k, _codes(z, scale, static_offset, BITS), inside)


@triton.jit
def quantize_unmixed(
    tokens, codes, scales, gain, beta, shift, pre_scale, static_scale, static_offset,
    width, eps, clip_ratio,
    BITS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """A token of any width, read once for its norm, once for its peak and once to round it."""
    token = tl.program_id(0).to(tl.int64)
    tokens += token * width
    lanes = tl.arange(0, BLOCK)
    inverse_rms = 1.0
    if gain is not None:
        squares = tl.zeros((BLOCK,), tl.float32)
        for block in range(BLOCKS):
            k = block * BLOCK + lanes
            x = tl.load(tokens + k, k < width, 0.0).to(tl.float32)
            squares += x * x
        inverse_rms = tl.rsqrt(tl.sum(squares) / width + eps)
    peaks = tl.zeros((BLOCK,), tl.float32)
    for block in range(BLOCKS):
        k = block * BLOCK + lanes
        x = tl.load(tokens + k, k < width, 0.0).to(tl.float32)
        z = _prepared(x, k, k < width, inverse_rms, gain, beta, shift, pre_scale)
        peaks = tl.maximum(peaks, _magnitude(z))
    scale = _token_scale(tl.max(peaks), clip_ratio, static_scale, BITS)
    tl.store(scales + token, scale)
    for block in range(BLOCKS):
        k = block * BLOCK + lanes
        x = tl.load(tokens + k, k < width, 0.0).to(tl.float32)
        z = _prepared(x, k, k < width, inverse_rms, gain, beta, shift, pre_scale)
        tl.store(codes + token * width + k, _codes(z, scale, static_offset, BITS), k < width)
