// Exact sums of bytes times bytes in three instructions, where those would saturate: the few codes
// that could cause it leave their token rows, and each is multiplied with a column of weights.
#pragma once

#include "marlin.h"
#include "vectors.h"

namespace tn {
namespace {

static_assert(kOutlierColumns % kStep == 0);

TN_INLINE int64_t outlier_list(const Outliers& outliers, int64_t token, int64_t column) {
  return token / kBlockTokenRows * outliers.lists_per_batch + column / kOutlierColumns;
}

// Where transpose_even_columns leaves a pair's first column: lane l of vector i has the pair 8 * l + i.
constexpr uint8_t transposed_place(int64_t pair) {
  const int64_t within = pair % (8 * kLanes);
  return uint8_t(pair - within + within % 8 * kLanes + within / 8);
}

// Two neighbouring products fit 16 bits if their codes add up to at most 128 either way. Of any
// other pair, the first code is taken.
void take_outliers(int8_t* token_row, int64_t count, const Tokens& tokens, int64_t token) {
  const Outliers& outliers = tokens.outliers;
  for (int64_t start = 0; start < count; start += kVector) {
    const Partial pairs = dot(Partial{}, Bytes{} + 1, load<Bytes>(token_row + start));
    const Bytes too_large = Bytes(pairs + 128 > 256);
    if (!any(too_large)) continue;
    const int64_t list = outlier_list(outliers, token, start);
    for (int word = 0; word < kVector / 8; ++word) {
      // The lowest bit of each pair's flag.
      for (uint64_t flags = read<uint64_t>(&too_large, word) & 0x0001000100010001; flags; flags &= flags - 1) {
        const int64_t k = start + 8 * word + __builtin_ctzll(flags) / 8;
        // Other threads add their tokens' to the same list. Exact sums do not depend on the order.
        const int32_t place = __atomic_fetch_add(outliers.counts + list, 1, __ATOMIC_RELAXED);
        if (place >= outliers.capacity) return;
        const uint8_t pair = k % kOutlierColumns / 2;
        const uint8_t column = tokens.order == TokenOrder::strips ? pair : transposed_place(pair);
        outliers.codes[list * outliers.capacity + place] = {token_row[k], column, uint8_t(token % kBlockTokenRows)};
        token_row[k] = 0;
      }
    }
  }
}

constexpr int kColumnRows = 16;
using EvenColumns = uint8_t[kOutlierColumns / 2][kColumnRows];

// Transposes the even columns of kColumnRows panel rows, Stride apart.
template <int64_t Stride>
TN_INLINE void transpose_even_columns(const uint8_t* rows, int64_t width, EvenColumns& columns) {
  for (int64_t k = 0; k < width; k += kVector) {
    Bytes two_rows[kColumnRows / 2];
    TN_UNROLL for (int i = 0; i < kColumnRows / 2; ++i) {
      const uint8_t* first = rows + 2 * i * Stride + k;
      two_rows[i] = Bytes((load<Shorts>(first) & 255) | load<Shorts>(first + Stride) << 8);
    }
    transpose<8>(two_rows);
    TN_UNROLL for (int i = 0; i < 8; ++i) store(columns[k / 2 + i * kLanes], two_rows[i]);
  }
}

// Adds the outliers' products with a panel of kBlockRows rows to sums[token][row].
template <int64_t Stride>
void add_outliers(const Outliers& outliers, int64_t first_token, Range columns, const uint8_t* panel, uint32_t* sums) {
  alignas(64) EvenColumns transposed;
  for (int64_t column = columns.begin; column < columns.end; column += kOutlierColumns, panel += kOutlierColumns) {
    const int64_t list = outlier_list(outliers, first_token, column);
    const OutlierCode* const first = outliers.codes + list * outliers.capacity;
    const OutlierCode* const last = first + outliers.counts[list];
    for (int row = 0; row < kBlockRows && first != last; row += kColumnRows) {
      transpose_even_columns<Stride>(panel + row * Stride, smaller(kOutlierColumns, columns.end - column), transposed);
      for (const OutlierCode* outlier = first; outlier != last; ++outlier) {
        const Bytes code = repeated_word(outlier);  // the weights' high halves are zero, and hide the rest
        const uint8_t* weights = transposed[outlier->column];
        uint32_t* token_sums = sums + outlier->token * kBlockRows + row;
        TN_UNROLL for (int r = 0; r < kColumnRows; r += kFloatLanes) {
          store(token_sums + r, dot_shorts(load<Sums>(token_sums + r), Bytes(widen_bytes(weights + r) & 255), code));
        }
      }
    }
  }
}

}  // namespace
}  // namespace tn
