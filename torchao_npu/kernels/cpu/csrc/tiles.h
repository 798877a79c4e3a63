// The integer matmul over weights stored row by row: a tile of rows by token lines stays in
// registers while it runs along the columns.
#pragma once

#include "vectors.h"

namespace tn {
namespace {

// The ways a row holds one step of kStep columns, and how it becomes operands of dot().
struct NibbleRows {
  static constexpr int kStepBytes = kVector;
  static TN_INLINE Pair unpack(const uint8_t* step) { return offset_nibbles(load<Bytes>(step)); }
  static TN_INLINE Pair unpack_first(const uint8_t* step, int64_t bytes) {
    return offset_nibbles(load_first(step, bytes));
  }
};

template <uint8_t Offset>
struct ByteRows {
  static constexpr int kStepBytes = kStep;
  static TN_INLINE Pair unpack(const uint8_t* step) {
    return {load<Bytes>(step) ^ Offset, load<Bytes>(step + kVector) ^ Offset};
  }
  static TN_INLINE Pair unpack_first(const uint8_t* step, int64_t bytes) {
    if (bytes < kVector) return {load_first(step, bytes) ^ Offset, Bytes{}};
    return {load<Bytes>(step) ^ Offset, load_first(step + kVector, bytes - kVector) ^ Offset};
  }
};

// Up to kBlockRows rows by kBlockColumns columns of weights, and the lines that meet them.
struct Block {
  const uint8_t* weights;
  int64_t rows, row_stride, row_bytes;
  const int8_t* lines;
  int64_t line_count, line_stride;
  int64_t burst;  // steps that a Partial can take without overflow
  bool cold;      // the weights come from memory, and are worth prefetching
};

// An int16 lane gains two products a dot() and two dots a step, and holds 32767. A weight is at
// most 15 or 255 once offset; a code is at most 8 against a byte weight, since it is split.
inline int64_t steps_per_burst(Layout layout, int bits) {
  if (!kNarrowSums) return kBlockColumns / kStep;
  const int largest_product = has_byte_weights(layout) ? 255 * 8 : bits == 4 ? 15 * 8 : 15 * 128;
  return 32767 / (4 * largest_product);
}

template <int Rows, int Lines>
TN_INLINE void add_step(Partial (&partial)[Lines][Rows], int row, Pair weights,
                        const int8_t* codes, int64_t line_stride) {
  TN_UNROLL for (int l = 0; l < Lines; ++l) {
    Partial& sums = partial[l][row];
    sums = dot(sums, weights.low, load<Bytes>(codes + l * line_stride));
    sums = dot(sums, weights.high, load<Bytes>(codes + l * line_stride + kVector));
  }
}

// Adds the products of Lines lines with every row of the block to sums[line][row].
template <class Format, int Rows, int Lines>
__attribute__((noinline)) void multiply_lines(const Block block, const int8_t* lines,
                                              uint32_t* sums) {
  constexpr int64_t kPrefetchBytes = 4096;
  const int64_t steps = block.row_bytes / Format::kStepBytes;
  const int64_t tail_bytes = block.row_bytes % Format::kStepBytes;
  const int64_t ahead =
      block.cold ? round_up(ceil_div(kPrefetchBytes, block.row_bytes), Rows) * block.row_stride : 0;
  for (int64_t first = 0; first < block.rows; first += Rows) {
    const uint8_t* row[Rows];
    TN_UNROLL for (int r = 0; r < Rows; ++r) {
      row[r] = block.weights + smaller(first + r, block.rows - 1) * block.row_stride;
    }
    Sums wide[Lines * Rows] = {};
    for (int64_t step = 0; step < steps;) {
      Partial partial[Lines][Rows] = {};
      const int64_t end = smaller(step + block.burst, steps);
      do {
        TN_UNROLL for (int r = 0; r < Rows; ++r) {
          const uint8_t* weights = row[r] + step * Format::kStepBytes;
          TN_UNROLL for (int i = 0; i < Format::kStepBytes; i += 64) prefetch(weights, ahead + i);
          add_step(partial, r, Format::unpack(weights), lines + step * kStep, block.line_stride);
        }
      } while (++step < end);
      TN_UNROLL for (int i = 0; i < Lines * Rows; ++i) wide[i] += widen(partial[i / Rows][i % Rows]);
    }
    if (tail_bytes) {
      Partial partial[Lines][Rows] = {};
      TN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Pair weights = Format::unpack_first(row[r] + steps * Format::kStepBytes, tail_bytes);
        add_step(partial, r, weights, lines + steps * kStep, block.line_stride);
      }
      TN_UNROLL for (int i = 0; i < Lines * Rows; ++i) wide[i] += widen(partial[i / Rows][i % Rows]);
    }
    TN_UNROLL for (int i = 0; i < Lines * Rows; i += 4) {
      const FourSums totals = lane_totals(wide[i], wide[i + 1], wide[i + 2], wide[i + 3]);
      TN_UNROLL for (int j = 0; j < 4; ++j) {
        sums[(i + j) / Rows * kBlockRows + first + (i + j) % Rows] += totals[j];
      }
    }
  }
}

// Adds the block's products to sums[line][row], whose lines are kBlockRows apart.
template <class Format>
void multiply_block(Block block, uint32_t* sums) {
  for (int64_t line = 0; line < block.line_count; block.cold = false) {
    const int64_t left = block.line_count - line, count = left >= 4 ? 4 : smaller(left, 2);
    const int8_t* lines = block.lines + line * block.line_stride;
    uint32_t* line_sums = sums + line * kBlockRows;
    if (count == 4) multiply_lines<Format, kTileRows, 4>(block, lines, line_sums);
    if (count == 2) multiply_lines<Format, 4, 2>(block, lines, line_sums);
    if (count == 1) multiply_lines<Format, 4, 1>(block, lines, line_sums);
    line += count;
  }
}

}  // namespace
}  // namespace tn
