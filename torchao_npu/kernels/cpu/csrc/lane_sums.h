// Panels and strips add up a block in scratch.lanes, as sums[vector][row] with a lane for each token.
#pragma once

#include "marlin.h"
#include "nibble_tiles.h"

namespace tn {
namespace {

// Also clears what this way of summing keeps apart: Winograd's row terms, or the outliers' products.
TN_INLINE void clear_lane_sums(Summing summing, int64_t vectors, Scratch& scratch) {
  std::memset(scratch.lanes, 0, vectors * kBlockRows * sizeof(Sums));
  if (summing == Summing::winograd) std::memset(scratch.row_terms, 0, kBlockRows * sizeof(Sums));
  if (summing == Summing::paired) std::memset(scratch.sums, 0, vectors * kBlockRows * sizeof(Sums));
}

// Leaves the totals of `height` rows in scratch.sums, with kBlockRows between tokens.
TN_INLINE void transpose_lane_sums(Summing summing, int64_t vectors, int64_t height, Scratch& scratch) {
  const bool has_row_terms = kHasNibbleTiles && summing == Summing::winograd;
  const bool has_outliers = kNarrowSums && summing == Summing::paired;
  const Sums* const row_terms = reinterpret_cast<Sums*>(scratch.row_terms);
  const Sums* const sums = reinterpret_cast<Sums*>(scratch.lanes);
  for (int64_t r = 0; r < height; r += 4) {
    const FourSums terms =
        has_row_terms ? lane_totals(row_terms[r], row_terms[r + 1], row_terms[r + 2], row_terms[r + 3]) : FourSums{};
    for (int64_t v = 0; v < vectors; ++v) {
      Bytes quad[4];  // each 16-byte lane becomes four rows of one token
      TN_UNROLL for (int i = 0; i < 4; ++i) quad[i] = Bytes(sums[v * kBlockRows + r + i] - terms[i]);
      transpose<4>(quad);
      TN_UNROLL for (int token = 0; token < kFloatLanes; ++token) {
        uint32_t* const place = scratch.sums + (v * kFloatLanes + token) * kBlockRows + r;
        const FourSums four_rows = read<FourSums>(&quad[token % 4], token / 4);
        store(place, has_outliers ? four_rows + load<FourSums>(place) : four_rows);
      }
    }
  }
}

}  // namespace
}  // namespace tn
