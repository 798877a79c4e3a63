// The integer matmul for a batch of decoding sequences, on AVX2 alone. A weight row is unpacked in registers and
// meets a strip of eight tokens, so the multipliers do not stand idle while a panel is decoded.
#pragma once

#include "epilogue.h"
#include "lane_sums.h"
#include "outliers.h"
#include "simd_x86.h"
#include "tiles.h"

namespace tn {
namespace {

constexpr int kStripTokens = kFloatLanes;
constexpr int64_t kStripColumns = 16384 / kStripTokens;  // that fill half the first-level cache
constexpr int64_t kStripRows = 16;                       // multiplied while as many more are fetched

static_assert(kNarrowSums && kVector == 32);
static_assert(kStripColumns % kOutlierColumns == 0 && kStripColumns / kStep <= kNibbleSteps);

// A place in a weight row, the same columns of a strip, and a place in the rows that come next.
struct StripCursor {
  const uint8_t* weights;
  const int8_t* codes;
  uintptr_t ahead, pace;

  // Calls add(token, weights, codes) for both halves of a step.
  template <class Format, int Count, class Add>
  TN_INLINE void step(Add add) {
    prefetch<2>(nullptr, ahead);
    const Pair halves = Format::unpack(weights);
    TN_UNROLL for (int half = 0; half < 2; ++half) {
      TN_UNROLL for (int token = 0; token < Count; ++token) {
        add(token, half ? halves.high : halves.low, load<Bytes>(codes + (half * kStripTokens + token) * kVector));
      }
    }
    weights += Format::kStepBytes;
    codes += kStep * kStripTokens;
    ahead += pace;
  }
};

// These two add some steps of a row to wide[token], for a strip's first Count tokens.
template <int Count>
TN_INLINE void add_nibble_steps(StripCursor& cursor, int64_t steps, Sums* wide) {
  Partial narrow[Count] = {};
  const auto add = [&](int token, Bytes weights, Bytes codes) { narrow[token] = dot(narrow[token], weights, codes); };
  do cursor.step<NibbleRows, Count>(add);
  while (--steps);
  TN_UNROLL for (int token = 0; token < Count; ++token) wide[token] += widen(narrow[token]);
}

template <int Count>
TN_INLINE void add_byte_steps(StripCursor& cursor, int64_t steps, Sums* wide) {
  const auto add = [&](int token, Bytes weights, Bytes codes) {
    // dot_pairs() would load its constant each time, and the codes already keep the load units busy.
    const Partial pairs = Partial(_mm256_maddubs_epi16(Register(weights), Register(codes)));
    wide[token] = in_register(wide[token] + widen(pairs));
  };
  do cursor.step<ByteRows<kByteOffset>, Count>(add);
  while (--steps);
}

// Adds the products of some rows, `stride` apart, to lanes[row], which has a lane for each token.
template <int WeightBits, int CodeBits, int Count>
__attribute__((noinline, flatten)) void add_strip(StripCursor& start, int64_t rows, int64_t stride, int64_t steps,
                                                  Sums* lanes) {
  const StripCursor first = start;
  StripCursor cursor = first;
  for (int64_t r = 0; r < rows; ++r) {
    cursor.weights = first.weights + r * stride;
    cursor.codes = first.codes;
    Sums wide[kStripTokens] = {};
    if constexpr (WeightBits == 8) {
      add_byte_steps<Count>(cursor, steps, wide);
    } else {
      int64_t left = steps;
      for (; CodeBits == 8 && left > kByteSteps; left -= kByteSteps) add_nibble_steps<Count>(cursor, kByteSteps, wide);
      add_nibble_steps<Count>(cursor, left, wide);
    }
    TN_UNROLL for (int t = 0; t < Count; t += 4) {
      uint32_t* const place = reinterpret_cast<uint32_t*>(lanes + r) + t;
      store(place, load<FourSums>(place) + lane_totals(wide[t], wide[t + 1], wide[t + 2], wide[t + 3]));
    }
  }
  start.ahead = cursor.ahead;
}

// A word from each of eight rows. The gather instruction is slow on Zen.
TN_INLINE Bytes gather_words(const uint8_t* const* rows, int64_t offset) {
  const auto word = [&](int r) { return Register(repeated_word(rows[r] + offset)); };
  const auto two = [&](int r) { return _mm256_blend_epi32(word(r), word(r + 1), 0b10101010); };
  const auto four = [&](int r) { return _mm256_blend_epi32(two(r), two(r + 2), 0b11001100); };
  return Bytes(_mm256_blend_epi32(four(0), four(4), 0b11110000));
}

// Adds the products of the outliers in some columns to sums[token][row]. A small batch has outliers in few columns,
// so these are gathered, where outliers.h transposes all columns.
__attribute__((noinline, flatten)) void add_strip_outliers(const Product& product, Range tokens, Range rows,
                                                           Range columns, uint32_t* sums) {
  const Outliers outliers = product.tokens.outliers;
  const uint8_t* const qdata = static_cast<const uint8_t*>(product.weight.qdata);
  for (int64_t row = rows.begin; row < rows.end; row += kFloatLanes, sums += kFloatLanes) {
    const uint8_t* starts[kFloatLanes];  // past the end, the last row stands in, and nothing reads its sums
    TN_UNROLL for (int r = 0; r < kFloatLanes; ++r) {
      starts[r] = qdata + smaller(row + r, rows.end - 1) * product.weight.row_bytes;
    }
    for (int64_t column = columns.begin; column < columns.end; column += kOutlierColumns) {
      const int64_t list = outlier_list(outliers, tokens.begin, column);
      const OutlierCode* const first = outliers.codes + list * outliers.capacity;
      const OutlierCode* const last = first + outliers.counts[list];
      for (const OutlierCode* outlier = first; outlier != last; ++outlier) {
        // A word holds two even columns. The code is shifted to meet its own, so the other is multiplied by zero.
        const Bytes words = gather_words(starts, column + outlier->column / 2 * 4) ^ kByteOffset;
        const Sums code = Sums{} + (uint32_t{uint16_t(outlier->code)} << (outlier->column % 2 * 16));
        uint32_t* const token_sums = sums + outlier->token * kBlockRows;
        store(token_sums, dot_shorts(load<Sums>(token_sums), Bytes(Shorts(words) & 255), Bytes(code)));
      }
    }
  }
}

// Adds the products of at most kStripRows rows to lanes[strip][row], and those of outliers to sums[token][row].
template <int WeightBits, int CodeBits>
void add_strips(const Product& product, Range tokens, Range rows, Sums* lanes, uint32_t* sums) {
  const int64_t width = product.weight.width, stride = product.weight.row_bytes;
  const int64_t strips = ceil_div(tokens.end - tokens.begin, kStripTokens);
  const uint8_t* const first_row = static_cast<const uint8_t*>(product.weight.qdata) + rows.begin * stride;
  StripCursor cursor = {};
  cursor.ahead = reinterpret_cast<uintptr_t>(first_row) + kStripRows * stride;
  cursor.pace = ceil_div(kStep * WeightBits / 8, strips);
  for (int64_t column = 0; column < width; column += kStripColumns) {
    const int64_t end = smaller(column + kStripColumns, width);
    cursor.weights = first_row + column * WeightBits / 8;
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t token = tokens.begin + strip * kStripTokens, left = tokens.end - token;
      const auto add = left > 6   ? add_strip<WeightBits, CodeBits, 8>
                       : left > 4 ? add_strip<WeightBits, CodeBits, 6>
                       : left > 2 ? add_strip<WeightBits, CodeBits, 4>
                                  : add_strip<WeightBits, CodeBits, 2>;
      cursor.codes = product.tokens.token_rows + token * product.tokens.token_row_bytes + column * kStripTokens;
      add(cursor, rows.end - rows.begin, stride, (end - column) / kStep, lanes + strip * kBlockRows);
    }
    if constexpr (WeightBits == 8) add_strip_outliers(product, tokens, rows, {column, end}, sums);
  }
}

// For int4pack and int8 rows of whole steps, without groups.
void multiply_strips(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  const auto add = product.weight.layout == Layout::int8 ? add_strips<8, 8>
                   : product.tokens.bits == 8            ? add_strips<4, 8>
                                                         : add_strips<4, 4>;
  const int64_t strips = ceil_div(tokens.end - tokens.begin, kStripTokens);
  Sums* const lanes = reinterpret_cast<Sums*>(scratch.lanes);
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const Range block = {first, smaller(first + kBlockRows, rows.end)};
    clear_lane_sums(product.tokens.summing, strips, scratch);
    for (int64_t row = first; row < block.end; row += kStripRows) {
      const Range some = {row, smaller(row + kStripRows, block.end)};
      add(product, tokens, some, lanes + (row - first), scratch.sums + (row - first));
    }
    transpose_lane_sums(product.tokens.summing, strips, block.end - block.begin, scratch);
    write_outputs(product, tokens, block, scratch.sums, kBlockRows, 1);
  }
}

}  // namespace
}  // namespace tn
