// The integer matmul for many tokens. A block of weight rows is decoded once into a panel. Each
// lane of a vector then belongs to one token, and four bytes of a row are broadcast against it,
// so the inner loop neither unpacks nibbles nor adds across lanes.
#pragma once

#include "marlin.h"
#include "tiles.h"

namespace tn {
namespace {

constexpr int kPanelTileRows = 6;  // by two vectors of tokens: twelve sums in sixteen registers
constexpr int64_t kLineCacheBytes = 16384;  // of tokens, kept in the first-level cache

template <class Format, bool Widened>
void decode_rows(const uint8_t* weights, int64_t stride, int64_t rows, int64_t bytes, uint8_t* panel) {
  for (int64_t r = 0; r < rows; ++r, weights += stride, panel += kPanelStride) {
    for (int64_t byte = 0, column = 0; byte < bytes; byte += Format::kStepBytes, column += kStep) {
      TN_UNROLL for (int i = 0; i < Format::kStepBytes; i += 64) prefetch(weights, stride + byte + i);
      const Pair step = byte + Format::kStepBytes <= bytes ? Format::unpack(weights + byte)
                                                           : Format::unpack_first(weights + byte, bytes - byte);
      store_weights<Widened>(panel, column, step.low);
      store_weights<Widened>(panel, column + kVector, step.high);
    }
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
      return decode_rows<NibbleRows, false>(qdata + first + columns.begin / 2, stride, count, ceil_div(width, 2), panel);
    case Layout::int8:
      return decode_rows<ByteRows<kByteOffset>, Widened>(qdata + first + columns.begin, stride, count, width, panel);
    case Layout::marlin:
      return decode_panel<false, false>(weight, rows.begin / kBlockRows, groups, panel);
    case Layout::marlin_grouped:
      return decode_panel<true, Widened>(weight, rows.begin / kBlockRows, groups, panel);
  }
}

// Adds `bytes` of Rows panel rows, times Vectors vectors of tokens, to sums[vector][row].
template <bool Widened, int Vectors, int Rows>
__attribute__((noinline)) void add_panel_tile(const uint8_t* rows, const int8_t* lines, int64_t line_stride,
                                              int64_t bytes, int64_t burst_bytes, Sums* sums) {
  for (const uint8_t* const end = rows + bytes; rows < end;) {
    const uint8_t* const pause = rows + smaller(burst_bytes, end - rows);
    Partial narrow[Vectors][Rows] = {};
    Sums wide[Vectors][Rows] = {};
    do {
      TN_UNROLL for (int word = 0; word < 4; ++word, rows += 4, lines += kVector) {
        Bytes codes[Vectors];
        TN_UNROLL for (int v = 0; v < Vectors; ++v) codes[v] = in_register(load<Bytes>(lines + v * line_stride));
        TN_UNROLL for (int r = 0; r < Rows; ++r) {
          const Bytes weights = in_register(Bytes(Sums{} + read<uint32_t>(rows + r * kPanelStride)));
          TN_UNROLL for (int v = 0; v < Vectors; ++v) {
            if constexpr (Widened) {
              wide[v][r] = in_register(wide[v][r] + dot_shorts(Shorts(weights), Shorts(codes[v])));
            } else {
              narrow[v][r] = dot(narrow[v][r], weights, codes[v]);
            }
          }
        }
      }
    } while (rows < pause);
    TN_UNROLL for (int v = 0; v < Vectors; ++v) {
      TN_UNROLL for (int r = 0; r < Rows; ++r) sums[v * kBlockRows + r] += Widened ? wide[v][r] : widen(narrow[v][r]);
    }
  }
}

template <bool Widened, int Vectors>
void add_panel(const uint8_t* panel, int64_t rows, const int8_t* lines, int64_t line_stride, int64_t bytes,
               int64_t burst_bytes, Sums* sums) {
  constexpr int kLastRows = kBlockRows % kPanelTileRows;
  constexpr int64_t kSpan = kLineCacheBytes / (2 * kFloatLanes);
  for (int64_t byte = 0; byte < bytes; byte += kSpan) {
    for (int64_t r = 0; r < rows; r += kPanelTileRows) {
      const auto add = r + kLastRows < rows ? add_panel_tile<Widened, Vectors, kPanelTileRows>
                                            : add_panel_tile<Widened, Vectors, kLastRows>;
      add(panel + r * kPanelStride + byte, lines + byte * kFloatLanes, line_stride,
          smaller(kSpan, bytes - byte), burst_bytes, sums + r);
    }
  }
}

// Leaves the sums of at most kBlockRows rows in scratch.sums, with kBlockRows between tokens.
template <bool Widened>
void multiply_panel(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  constexpr int64_t kCodeBytes = Widened ? 2 : 1, kColumns = kBlockColumns / kCodeBytes;
  const Weight& weight = product.weight;
  const int64_t count = tokens.end - tokens.begin, vectors = ceil_div(count, kFloatLanes);
  const int64_t height = rows.end - rows.begin, stride = kFloatLanes * product.tokens.line_bytes;
  // A lane gains as many products from eight bytes here as from one step of a row-wise tile.
  const int64_t steps = Widened ? kBlockColumns : steps_per_burst(weight.layout, product.tokens.bits);
  Sums* const sums = reinterpret_cast<Sums*>(scratch.lanes);
  std::memset(sums, 0, vectors * kBlockRows * sizeof(Sums));
  for (int64_t column = 0; column < weight.width; column += kColumns) {
    const int64_t end = smaller(column + kColumns, weight.width);
    decode_block<Widened>(weight, rows, {column, end}, scratch.panel);
    const int8_t* lines = product.tokens.lines + tokens.begin * product.tokens.line_bytes + column * kCodeBytes * kFloatLanes;
    for (int64_t v = 0; v < vectors; v += 2) {
      const auto add = v + 1 < vectors ? add_panel<Widened, 2> : add_panel<Widened, 1>;
      add(scratch.panel, height, lines + v * stride, stride, round_up(end - column, kStep) * kCodeBytes,
          8 * steps, sums + v * kBlockRows);
    }
  }
  for (int64_t v = 0; v < vectors; ++v) {
    for (int64_t r = 0; r < height; r += 4) {
      Bytes quad[4];  // each 16-byte lane becomes four rows of one token
      TN_UNROLL for (int i = 0; i < 4; ++i) quad[i] = Bytes(sums[v * kBlockRows + r + i]);
      transpose<4>(quad);
      TN_UNROLL for (int token = 0; token < kFloatLanes; ++token) {
        std::memcpy(scratch.sums + (v * kFloatLanes + token) * kBlockRows + r,
                    reinterpret_cast<const char*>(&quad[token % 4]) + token / 4 * 16, 16);
      }
    }
  }
}

}  // namespace
}  // namespace tn
