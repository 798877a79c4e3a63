// The tiles of a panel of int4pack rows, for 32 registers and 32-bit sums. They skip the padding of a row's last
// step, and can halve the multiplications by Winograd's identity of 1968:
//
//   x * w + y * v = (x + v) * (y + w) - x * y - v * w
//
// Here w and v are a byte's low and high weights, and x and y their codes. Sums of 4-bit numbers fit a byte. The
// last two terms belong to a token or a row alone, so they cost little. The two additions are free only on a
// processor with more adders than multipliers.
#pragma once

#include "vectors.h"

namespace tn {
namespace {

constexpr bool kHasNibbleTiles = !kNarrowSums && kVector == 64;
constexpr int kNibbleTileRows = 8;
// Added to v, so that x + v is unsigned, as dot() needs.
constexpr uint8_t kWinogradLift = 8;

// What the identity leaves in each sum of an arranged token: x * y, and y times the lift.
TN_INLINE uint32_t winograd_token_term(const int8_t* token_row, int64_t width) {
  Sums terms = {};
  for (int64_t k = 0; k < width; k += kStep) {
    terms += widen(dot(Partial{}, load<Bytes>(token_row + k) + kWinogradLift, load<Bytes>(token_row + k + kVector)));
  }
  return lane_totals(terms, terms, terms, terms)[0];
}

// Decodes `bytes` of each row with the lift, and adds its v * w to the lanes of row_terms[row].
void decode_for_winograd(const uint8_t* weights, int64_t stride, int64_t rows, int64_t bytes, uint8_t* panel,
                         int64_t panel_stride, Sums* row_terms) {
  for (int64_t r = 0; r < rows; ++r, weights += stride, panel += panel_stride) {
    Partial terms = {};
    const auto put = [&](int64_t byte, Bytes low, Bytes high) {
      store(panel + 2 * byte, low);
      store(panel + 2 * byte + kVector, high + kWinogradLift);
      terms = dot(terms, high + kWinogradLift, low);
    };
    int64_t byte = 0;
    for (; byte + kVector <= bytes; byte += kVector) {
      prefetch(weights, kNibbleTileRows * stride + byte);
      const Pair step = offset_nibbles(load<Bytes>(weights + byte));
      put(byte, step.low, step.high);
    }
    if (byte < bytes) {  // beyond the row, w is zero, and so is v * w
      const Bytes all_ones = ~Bytes{};
      const Pair step = offset_nibbles(load_first(weights + byte, bytes - byte));
      put(byte, step.low & load_first(&all_ones, bytes - byte), step.high);
    }
    row_terms[r] += widen(terms);
  }
}

// Adds a word of x * w + y * v for each row and vector of tokens, or what the identity has in its place.
template <bool Winograd, int Vectors>
TN_INLINE void add_nibble_word(Partial (&sums)[Vectors][kNibbleTileRows], const uint8_t* rows, int64_t row_stride,
                               const int8_t* tokens, int64_t vector_stride) {
  Bytes x[Vectors], y[Vectors];
  TN_UNROLL for (int i = 0; i < Vectors; ++i) {
    x[i] = in_register(load<Bytes>(tokens + i * vector_stride));
    y[i] = in_register(load<Bytes>(tokens + i * vector_stride + kFloatLanes * kVector));
  }
  TN_UNROLL for (int r = 0; r < kNibbleTileRows; ++r) {
    const Bytes w = repeated_word(rows + r * row_stride), v = repeated_word(rows + r * row_stride + kVector);
    TN_UNROLL for (int i = 0; i < Vectors; ++i) {
      Partial& sum = sums[i][r];
      sum = in_register(Winograd ? dot(sum, x[i] + v, y[i] + w) : dot(dot(sum, w, x[i]), v, y[i]));
    }
  }
}

}  // namespace
}  // namespace tn
