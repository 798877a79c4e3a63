// The integer matmul for many tokens. A block of weight rows is decoded once into a panel. Each
// lane of a vector then belongs to one token, and four bytes of a row are broadcast against it,
// so the inner loop neither unpacks nibbles nor adds across lanes.
#pragma once

#include "lane_sums.h"
#include "marlin.h"
#include "nibble_tiles.h"
#include "outliers.h"
#include "tiles.h"

namespace tn {
namespace {

// By two vectors of tokens: twelve sums in sixteen registers. With more registers, one vector of tokens needs
// eight sums to hide VNNI's latency.
constexpr int kPanelTileRows = kHasNibbleTiles ? kNibbleTileRows : 6;
constexpr int kLastTileRows = (kBlockRows - 1) % kPanelTileRows + 1;
constexpr int kRoundBytes = 16;  // of a row, in one round of a tile's loop
// Bytes of a panel row. That much of two vectors of tokens fills half the first-level cache. The larger tiles
// read their tokens seldom enough to take them from the second level, and gain from long runs of each row.
constexpr int64_t kSpan = kHasNibbleTiles ? 2048 : 16384 / (2 * kFloatLanes), kSpanStride = kSpan + 64;
// Marlin rows decode a block at a time. For few tokens, the whole block has to stay in that cache.
constexpr int64_t kShortSpan = smaller(256, kSpan);

static_assert(kShortSpan % kOutlierColumns == 0);

template <class Format, bool Widened>
void decode_rows(const uint8_t* weights, int64_t stride, int64_t rows, int64_t bytes, uint8_t* panel) {
  for (int64_t r = 0; r < rows; ++r, weights += stride, panel += kSpanStride) {
    int64_t byte = 0, column = 0;
    const auto put = [&](Pair step) {
      store_weights<Widened>(panel, column, step.low);
      store_weights<Widened>(panel, column + kVector, step.high);
    };
    for (; byte + Format::kStepBytes <= bytes; byte += Format::kStepBytes, column += kStep) {
      prefetch(weights, kPanelTileRows * stride + byte);
      put(Format::unpack(weights + byte));
    }
    if (byte < bytes) put(Format::unpack_first(weights + byte, bytes - byte));
  }
}

template <bool Widened>
void decode_block(const Weight& weight, Range rows, Range columns, uint8_t* panel) {
  const int64_t count = rows.end - rows.begin, width = columns.end - columns.begin;
  const uint8_t* qdata = static_cast<const uint8_t*>(weight.qdata);
  const int64_t stride = weight.row_bytes, first = rows.begin * stride;
  const Range groups = {columns.begin / kGroup, ceil_div(columns.end, kGroup)};
  switch (weight.layout) {
    case Layout::int4pack:
      return decode_rows<NibbleRows, false>(qdata + first + columns.begin / 2, stride, count, ceil_div(width, 2),
                                            panel);
    case Layout::int8:
      return decode_rows<ByteRows<kByteOffset>, Widened>(qdata + first + columns.begin, stride, count, width, panel);
    case Layout::marlin:
      return decode_panel<false, false, kSpanStride>(weight, rows.begin / kBlockRows, groups, panel);
    case Layout::marlin_grouped:
      return decode_panel<true, Widened, kSpanStride>(weight, rows.begin / kBlockRows, groups, panel);
  }
}

// Walks over weights that are needed soon, so that memory works while the tiles multiply. They lie
// in runs of kTileBytes.
struct Lookahead {
  const void* qdata;
  int64_t start, run_stride;
  uint64_t pace, done = 0;  // bytes

  TN_INLINE void advance() {
    prefetch<2>(qdata, start + done / kTileBytes * run_stride + done % kTileBytes);
    done += pace;
  }
};

// Covers as many bytes as these columns of a block take, while `visits` tiles run along them.
Lookahead look_beyond(const Weight& weight, Range rows, Range columns, int64_t visits) {
  const int64_t column_bytes = weight.layout == Layout::int8 ? kBlockRows : kBlockRows / 2;
  const uint64_t pace = ceil_div(kRoundBytes * column_bytes, visits);
  if (!is_marlin(weight.layout)) {
    return {weight.qdata, rows.end * weight.row_bytes + columns.begin * column_bytes, kTileBytes, pace};
  }
  const bool wraps = columns.end == weight.width;
  const int64_t row = wraps ? rows.end : rows.begin, column = wraps ? 0 : columns.end;
  for (int64_t k = 0; weight.group_scale && k < columns.end - columns.begin; k += kGroup) {
    const int64_t scale = (column + k) / kGroup * round_up(weight.out_features, kBlockRows) + row;
    for (int byte = 0; byte < 2 * kBlockRows; byte += kCacheLine) prefetch(weight.group_scale, 2 * scale + byte);
  }
  return {weight.qdata, column / kTileColumns * weight.row_bytes + row / kBlockRows * kTileBytes, weight.row_bytes,
          pace};
}

// What the tiles of one panel share.
struct Pass {
  int64_t bytes, bytes_before_widening, token_row_stride;
  int64_t nibble_pairs;  // in a row of int4pack, or else 0
  Lookahead lookahead;
};

// Adds Rows panel rows, times Vectors vectors of tokens, to sums[vector][row].
template <Summing How, int Vectors, int Rows>
__attribute__((noinline)) void add_panel_tile(Pass& pass, const uint8_t* rows, const int8_t* token_rows, Sums* sums) {
  Pass own = pass;
  for (const uint8_t* const end = rows + own.bytes; rows < end;) {
    const uint8_t* const pause = rows + smaller(own.bytes_before_widening, end - rows);
    Partial narrow[Vectors][Rows] = {};
    Sums wide[Vectors][Rows] = {};
    do {
      own.lookahead.advance();
      TN_UNROLL for (int word = 0; word < kRoundBytes / 4; ++word, rows += 4, token_rows += kVector) {
        Bytes codes[Vectors];
        TN_UNROLL for (int v = 0; v < Vectors; ++v) {
          codes[v] = in_register(load<Bytes>(token_rows + v * own.token_row_stride));
        }
        TN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Bytes weights = repeated_word(rows + r * kSpanStride);
          TN_UNROLL for (int v = 0; v < Vectors; ++v) {
            if constexpr (How == Summing::plain) narrow[v][r] = dot(narrow[v][r], weights, codes[v]);
            if constexpr (How == Summing::paired) wide[v][r] = dot_pairs(wide[v][r], weights, codes[v]);
            if constexpr (How == Summing::widened) wide[v][r] = dot_shorts(wide[v][r], weights, codes[v]);
          }
        }
      }
    } while (rows < pause);
    TN_UNROLL for (int v = 0; v < Vectors; ++v) {
      TN_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[v * kBlockRows + r] += How == Summing::plain ? widen(narrow[v][r]) : wide[v][r];
      }
    }
  }
  pass.lookahead.done = own.lookahead.done;
}

// The same on the tiles of nibble_tiles.h.
template <bool Winograd, int Vectors>
__attribute__((noinline)) void add_nibble_tile(Pass& pass, const uint8_t* rows, const int8_t* token_rows, Sums* sums) {
  Pass own = pass;
  Partial tile[Vectors][kNibbleTileRows] = {};
  for (int64_t left = own.nibble_pairs; left > 0; left -= kVector, rows += kStep, token_rows += kStep * kFloatLanes) {
    for (int64_t pair = 0; pair < smaller(left, kVector); pair += kRoundBytes / 2) {
      own.lookahead.advance();
      TN_UNROLL for (int64_t byte = pair; byte < pair + kRoundBytes / 2; byte += 4) {
        add_nibble_word<Winograd>(tile, rows + byte, kSpanStride, token_rows + byte * kFloatLanes, own.token_row_stride);
      }
    }
  }
  TN_UNROLL for (int v = 0; v < Vectors; ++v) {
    TN_UNROLL for (int r = 0; r < kNibbleTileRows; ++r) sums[v * kBlockRows + r] += widen(tile[v][r]);
  }
  pass.lookahead.done = own.lookahead.done;
}

template <Summing How, int Rows>
TN_INLINE void add_tile(Pass& pass, const uint8_t* rows, const int8_t* token_rows, bool two_vectors, Sums* sums) {
  if constexpr (kHasNibbleTiles) {
    constexpr bool kWinograd = How == Summing::winograd;
    const auto add = two_vectors ? add_nibble_tile<kWinograd, 2> : add_nibble_tile<kWinograd, 1>;
    if (pass.nibble_pairs) return add(pass, rows, token_rows, sums);
  }
  if constexpr (How != Summing::winograd) {
    (two_vectors ? add_panel_tile<How, 2, Rows> : add_panel_tile<How, 1, Rows>)(pass, rows, token_rows, sums);
  }
}

// Adds the products of some columns to scratch.lanes, as sums[vector][row], and those of outliers to
// scratch.sums.
template <Summing How>
void add_panel(const Product& product, Range tokens, Range rows, Range columns, Scratch& scratch) {
  constexpr bool kWidened = How == Summing::widened;
  constexpr int64_t kCodeBytes = kWidened ? 2 : 1;
  const Weight& weight = product.weight;
  const int64_t vectors = ceil_div(tokens.end - tokens.begin, kFloatLanes), height = rows.end - rows.begin;
  const int64_t width = round_up(columns.end - columns.begin, kStep), token_row_bytes = product.tokens.token_row_bytes;
  // A lane gains as many products from eight bytes here as from one step of a row-wise tile.
  const int64_t narrow_bytes =
      How == Summing::plain ? 8 * int64_t{steps_before_widening(weight.layout, product.tokens.bits)} : kSpan;
  const int64_t visits = kCodeBytes * ceil_div(vectors, 2) * ceil_div(kBlockRows, kPanelTileRows);
  const int64_t nibble_pairs = weight.layout == Layout::int4pack ? ceil_div(columns.end - columns.begin, 2) : 0;
  Pass pass = {width * kCodeBytes, narrow_bytes, kFloatLanes * token_row_bytes, nibble_pairs,
               look_beyond(weight, rows, columns, visits)};
  const bool tiled = is_marlin(weight.layout);
  const bool is_read_again = tiled || vectors > 2 || How == Summing::paired;
  if (tiled) decode_block<kWidened>(weight, rows, columns, scratch.panel);
  for (int64_t v = 0; v < vectors; v += 2) {
    const int64_t token = tokens.begin + v * kFloatLanes;
    const int8_t* token_rows =
        product.tokens.token_rows + token * token_row_bytes + columns.begin * kCodeBytes * kFloatLanes;
    for (int64_t r = 0; r < height; r += kPanelTileRows) {
      // Other rows decode just before their first use, and if that is the last, in one place.
      uint8_t* const tile = scratch.panel + (is_read_again ? r : 0) * kSpanStride;
      const Range tile_rows = {rows.begin + r, smaller(rows.begin + r + kPanelTileRows, rows.end)};
      if (How == Summing::winograd && v == 0) {
        const uint8_t* row = static_cast<const uint8_t*>(weight.qdata) + tile_rows.begin * weight.row_bytes;
        decode_for_winograd(row + columns.begin / 2, weight.row_bytes, tile_rows.end - tile_rows.begin, nibble_pairs,
                            tile, kSpanStride, reinterpret_cast<Sums*>(scratch.row_terms) + r);
      } else if (!tiled && v == 0) {
        decode_block<kWidened>(weight, tile_rows, columns, tile);
      }
      Sums* const sums = reinterpret_cast<Sums*>(scratch.lanes) + v * kBlockRows + r;
      if (r + kLastTileRows < height) {
        add_tile<How, kPanelTileRows>(pass, tile, token_rows, v + 1 < vectors, sums);
      } else {
        add_tile<How, kLastTileRows>(pass, tile, token_rows, v + 1 < vectors, sums);
      }
    }
  }
  if constexpr (How == Summing::paired) {
    add_outliers<kSpanStride>(product.tokens.outliers, tokens.begin, {columns.begin, columns.begin + width},
                              scratch.panel, scratch.sums);
  }
}

// Leaves the sums of at most kBlockRows rows in scratch.sums, with kBlockRows between tokens.
void multiply_panel(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  const int64_t vectors = ceil_div(tokens.end - tokens.begin, kFloatLanes), height = rows.end - rows.begin;
  const int64_t width = product.weight.width;
  int64_t span = is_marlin(product.weight.layout) && vectors <= 2 ? kShortSpan : kSpan;
  auto add = add_panel<Summing::plain>;
  if constexpr (kNarrowSums) {
    if (product.tokens.summing == Summing::paired) add = add_panel<Summing::paired>;
    if (product.tokens.summing == Summing::widened) add = add_panel<Summing::widened>, span /= 2;
  }
  if constexpr (kHasNibbleTiles) {
    if (product.tokens.summing == Summing::winograd) add = add_panel<Summing::winograd>;
  }
  clear_lane_sums(product.tokens.summing, vectors, scratch);
  for (int64_t column = 0; column < width; column += span) {
    add(product, tokens, rows, {column, smaller(column + span, width)}, scratch);
  }
  transpose_lane_sums(product.tokens.summing, vectors, height, scratch);
}

}  // namespace
}  // namespace tn
