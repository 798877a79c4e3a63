// One token, from floats to codes: norm, shift, scale, Kronecker transform and rounding.
#pragma once

#include "floats.h"
#include "vectors.h"

namespace tn {
namespace {

// out = a @ b, all float32. b is (depth, columns) and out (rows, columns), both contiguous.
struct FloatProduct {
  const void* a;
  int64_t a_row_stride, a_depth_stride;
  const void* b;
  float* out;
  int64_t rows, depth, columns;
};

// All rows of Vectors vectors of columns, four rows at a time.
template <int Vectors>
void multiply_columns(const FloatProduct p, int64_t column) {
  constexpr int kRows = 4;
  for (int64_t first = 0; first < p.rows; first += kRows) {
    int64_t row[kRows];
    TN_UNROLL for (int r = 0; r < kRows; ++r) row[r] = smaller(first + r, p.rows - 1);
    Floats sums[kRows][Vectors] = {};
    for (int64_t k = 0; k < p.depth; ++k) {
      const char* b_row = static_cast<const char*>(p.b) + 4 * (k * p.columns + column);
      Floats b[Vectors];
      TN_UNROLL for (int v = 0; v < Vectors; ++v) b[v] = load<Floats>(b_row + v * kVector);
      TN_UNROLL for (int r = 0; r < kRows; ++r) {
        const float a = read<float>(p.a, row[r] * p.a_row_stride + k * p.a_depth_stride);
        TN_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(a, b[v], sums[r][v]);
      }
    }
    TN_UNROLL for (int r = 0; r < kRows; ++r) {
      TN_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(p.out + row[r] * p.columns + column + v * kFloatLanes, sums[r][v]);
      }
    }
  }
}

void multiply_narrow(const FloatProduct p) {
  for (int64_t row = 0; row < p.rows; ++row) {
    for (int64_t column = 0; column < p.columns; ++column) {
      float sum = 0;
      for (int64_t k = 0; k < p.depth; ++k) {
        sum += read<float>(p.a, row * p.a_row_stride + k * p.a_depth_stride) *
               read<float>(p.b, k * p.columns + column);
      }
      p.out[row * p.columns + column] = sum;
    }
  }
}

void multiply_floats(const FloatProduct& p) {
  if (p.columns < kFloatLanes) return multiply_narrow(p);
  for (int64_t done = 0; done < p.columns;) {
    const int64_t left = smaller(ceil_div(p.columns - done, kFloatLanes), p.columns / kFloatLanes);
    const int64_t vectors = left == 4 ? 2 : smaller(left, 3);
    // The last vectors step back to end with the row, and compute a few values again.
    const int64_t column = smaller(done, p.columns - vectors * kFloatLanes);
    if (vectors == 3) multiply_columns<3>(p, column);
    if (vectors == 2) multiply_columns<2>(p, column);
    if (vectors == 1) multiply_columns<1>(p, column);
    done = column + vectors * kFloatLanes;
  }
}

void normalize(float* __restrict x, int64_t width, const Norm norm) {
  Floats squares = {};
  int64_t k = 0;
  for (; k + kFloatLanes <= width; k += kFloatLanes) {
    squares += load<Floats>(x + k) * load<Floats>(x + k);
  }
  float total = 0;
  for (int lane = 0; lane < kFloatLanes; ++lane) total += squares[lane];
  for (; k < width; ++k) total += x[k] * x[k];
  const float factor = 1 / __builtin_sqrtf(total / float(width) + norm.eps);
  for (k = 0; k < width; ++k) x[k] = x[k] * factor * read<float>(norm.weight, k);
  if (norm.bias) {
    for (k = 0; k < width; ++k) x[k] += read<float>(norm.bias, k);
  }
}

// Compared as integers, so that NaN counts as largest.
uint32_t largest_magnitude_bits(const float* z, int64_t count) {
  int32_t largest = 0;
  for (int64_t k = 0; k < count; ++k) {
    const int32_t magnitude = read<int32_t>(z, k) & 0x7FFFFFFF;
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

float round_token(const float* __restrict z, const Rule& rule, int8_t* __restrict codes) {
  const int64_t count = rule.rows * rule.columns;
  const uint32_t largest = largest_magnitude_bits(z, count);
  const float highest = rule.bits == 4 ? 7 : 127;
  const float lowest = rule.bits == 4 ? -8 : rule.static_scale ? -128 : -127;
  const float offset = rule.static_offset ? read<float>(rule.static_offset) : 0;
  const float scale = rule.static_scale ? read<float>(rule.static_scale)
                                        : rule.clip_ratio * float_of(largest) / highest;
  const bool finite = largest < kInfinityBits;
  if (!finite || !(scale > 0)) {
    std::memset(codes, 0, count);
    return finite ? scale : __builtin_nanf("");
  }
  for (int64_t k = 0; k < count; ++k) {
    float level = z[k] / scale + offset;
    level = level > lowest ? level : lowest;
    level = level < highest ? level : highest;
    codes[k] = int8_t(round_to_int(level));
  }
  return scale;
}

float quantize_token(const Input& input, int64_t token, const Rule& rule, const Norm& norm,
                     float* floats, int8_t* codes) {
  const int64_t width = rule.width, rows = rule.rows, columns = rule.columns;
  float *z = floats, *spare = floats + rows * columns;
  read_floats(input.data, input.dtype, token * width, width, z);
  if (norm.weight) normalize(z, width, norm);
  if (const void* shift = rule.shift) {
    for (int64_t k = 0; k < width; ++k) z[k] -= read<float>(shift, k);
  }
  if (const void* pre_scale = rule.pre_scale) {
    for (int64_t k = 0; k < width; ++k) z[k] *= read<float>(pre_scale, k);
  }
  for (int64_t k = width; k < rows * columns; ++k) z[k] = 0;
  if (rule.left) {
    multiply_floats({rule.left, 1, rows, z, spare, rows, rows, columns});
    z = spare;
    spare = floats;
  }
  if (rule.right) {
    multiply_floats({z, columns, 1, rule.right, spare, rows, columns, columns});
    z = spare;
  }
  return round_token(z, rule, codes);
}

}  // namespace
}  // namespace tn
