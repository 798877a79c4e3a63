// From a block's raw sums to outputs: offsets out, scales and biases in, one rounding.
#pragma once

#include "floats.h"
#include "vectors.h"

namespace tn {
namespace {

// Where Marlin keeps a row's scale.
constexpr int64_t marlin_scale_index(int64_t row) {
  return row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
}

void read_scales(const Weight& weight, int64_t first, int64_t count, float* scales) {
  if (!is_marlin(weight.layout)) return read_floats(weight.scale, Dtype::float32, first, count, scales);
  // The format's per-channel scales are meant for 16 * code.
  const float factor = weight.layout == Layout::marlin ? 16 : 1;
  for (uint32_t r = 0; r < count; ++r) {
    scales[r] = factor * read<float>(weight.scale, first + marlin_scale_index(r));
  }
}

// From one token's scaled sums `y`, which it spoils, to its outputs.
TN_INLINE void finish_outputs(const Weight& weight, const Output& output, int64_t token, Range rows,
                              const float* biases, float* y) {
  const int64_t count = rows.end - rows.begin, first = token * (weight.out_features + output.gap) + rows.begin;
  if (weight.bias_correction) {
    for (int64_t r = 0; r < count; ++r) y[r] += read<float>(weight.bias_correction, rows.begin + r);
  }
  if (output.bias) {
    for (int64_t r = 0; r < count; ++r) y[r] += biases[r];
  }
  if (output.adds) {
    for (int64_t r = 0; r < count; ++r) y[r] = read<float>(output.data, first + r) + output.factor * y[r];
  }
  write_floats(y, count, output.data, output.dtype, first);
}

TN_INLINE void write_rows(const Product& product, Range tokens, Range rows, const uint32_t* sums, int64_t stride,
                          int parts) {
  const Weight weight = product.weight;
  const Output output = product.output;
  const int64_t count = rows.end - rows.begin;
  float scales[kBlockRows], biases[kBlockRows];
  if (output.dtype != Dtype::int32) read_scales(weight, rows.begin, count, scales);
  if (output.bias) read_floats(output.bias, output.bias_dtype, rows.begin, count, biases);

  for (int64_t token = tokens.begin; token < tokens.end; ++token, sums += parts * stride) {
    const int64_t first = token * (weight.out_features + output.gap) + rows.begin;
    const uint32_t excess = product.tokens.excesses[token];
    uint32_t exact[kBlockRows];
    for (int64_t r = 0; r < count; ++r) exact[r] = sums[r] - excess;
    if (parts == 2) {
      for (int64_t r = 0; r < count; ++r) exact[r] += 16 * sums[stride + r];
    }
    if (weight.quant_bias) {
      for (int64_t r = 0; r < count; ++r) exact[r] += read<uint32_t>(weight.quant_bias, rows.begin + r);
    }
    if (output.dtype == Dtype::int32) {
      std::memcpy(static_cast<char*>(output.data) + 4 * first, exact, 4 * count);
      continue;
    }
    const float token_scale = read<float>(product.tokens.scales, token);
    float y[kBlockRows];
    for (int64_t r = 0; r < count; ++r) y[r] = float(int32_t(exact[r])) * scales[r] * token_scale;
    finish_outputs(weight, output, token, rows, biases, y);
  }
}

// For at most kBlockRows rows. `sums` has `parts` token rows for each token, `stride` apart.
__attribute__((noinline, flatten)) void write_outputs(const Product& product, Range tokens, Range rows,
                                                      const uint32_t* sums, int64_t stride, int parts) {
  // For a count that it knows, the compiler keeps a token's outputs in registers.
  const Range whole_block = {rows.begin, rows.begin + kBlockRows};
  if (rows.end == whole_block.end) return write_rows(product, tokens, whole_block, sums, stride, parts);
  write_rows(product, tokens, rows, sums, stride, parts);
}

}  // namespace
}  // namespace tn
