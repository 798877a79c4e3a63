// Group scales for many tokens. As in panels.h, rows are decoded once, each lane of a vector belongs to one
// token, and four weights are broadcast against it. So a whole run is summed before it is scaled.
#pragma once

#include "group_streams.h"

namespace tn {
namespace {

constexpr int kGroupTileRows = 6, kLastGroupTileRows = kBlockRows % kGroupTileRows;
// Columns of a panel. That many codes of two vectors of tokens fill half the first-level cache.
constexpr int64_t kGroupSpan = 16384 / (2 * kFloatLanes);

struct alignas(64) PanelRow {
  uint8_t columns[2][kGroupSpan / 2];     // the even ones and the odd ones
  float scales[kGroupSpan / kUnit + 32];  // with room for the zeros that follow them
};
static_assert(kBlockRows * sizeof(PanelRow) <= sizeof Scratch::panel);

// What the tiles of one panel share.
struct GroupPass {
  int64_t bytes, run_bytes;  // of a row's even columns
  int group_bits;            // the logarithm of a group's such bytes
  int digits;
  int64_t vector_stride;
};

// Adds Rows panel rows, times Vectors vectors of tokens, to sums[vector][row].
template <int Vectors, int Rows>
__attribute__((noinline)) void add_group_tile(const GroupPass pass, const PanelRow* rows, const int8_t* tokens,
                                              Floats* sums) {
  for (int64_t first = 0; first < pass.bytes; first += pass.run_bytes) {
    for (int digit = 0; digit < pass.digits; ++digit) {
      const int8_t* const head = tokens;
      tokens += 2 * kVector;
      Partial exact[Vectors][Rows];
      TN_UNROLL for (int v = 0; v < Vectors; ++v) {
        TN_UNROLL for (int r = 0; r < Rows; ++r) exact[v][r] = load<Partial>(head + v * pass.vector_stride);
      }
      int64_t byte = first;
      do {
        TN_UNROLL for (int word = 0; word < 8; ++word, tokens += kVector) {
          Bytes codes[Vectors];
          TN_UNROLL for (int v = 0; v < Vectors; ++v) {
            codes[v] = in_register(load<Bytes>(tokens + v * pass.vector_stride));
          }
          TN_UNROLL for (int r = 0; r < Rows; ++r) {
            const Bytes weights = repeated_word(rows[r].columns[word / 4] + byte + word % 4 * 4);
            TN_UNROLL for (int v = 0; v < Vectors; ++v) exact[v][r] = dot(exact[v][r], weights, codes[v]);
          }
        }
      } while ((byte += kUnit / 2) < first + pass.run_bytes);
      TN_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats row_scale = Floats(repeated_word(rows[r].scales + (first >> pass.group_bits)));
        TN_UNROLL for (int v = 0; v < Vectors; ++v) {
          const Floats scale = row_scale * load<Floats>(head + kVector + v * pass.vector_stride);
          Floats& total = sums[v * kBlockRows + r];
          total = multiply_add(floats_of(Integers(widen(exact[v][r]))), scale, total);
        }
      }
    }
  }
}

// Decodes some columns of a row, and asks for those that the next panel has in its place.
template <Element E>
TN_INLINE void decode_group_row(const Weight& weight, const GroupScales<E>& scales, int64_t row, Range columns,
                                PanelRow& out) {
  const uint8_t* packed = static_cast<const uint8_t*>(weight.qdata) + row * weight.row_bytes + columns.begin / 2;
  const int64_t bytes = ceil_div(columns.end - columns.begin, 2);
  const bool is_last = columns.end == weight.width;
  const int64_t ahead = is_last ? kBlockRows * weight.row_bytes - columns.begin / 2 : bytes;
  for (int64_t byte = 0; byte < round_up(bytes, kTokenPadding / 2); byte += kVector) {
    prefetch<2>(packed, ahead + byte);
    const Bytes codes = byte + kVector <= bytes ? load<Bytes>(packed + byte)
                        : byte < bytes          ? load_first(packed + byte, bytes - byte)
                                                : Bytes{};
    const Pair weights = offset_levels<E>(codes);
    store(out.columns[0] + byte, weights.low);
    store(out.columns[1] + byte, weights.high);
  }
  const int group_bits = __builtin_ctz(weight.groups.size);
  const Range groups = {columns.begin >> group_bits, ((columns.end - 1) >> group_bits) + 1};
  scales.read_row(row, groups, out.scales);
  scales.prefetch_row(row + kBlockRows, groups);
}

// Adds the products of some columns to scratch.lanes, as sums[vector][row].
template <Element E>
void add_group_panel(const Product& product, Range tokens, Range rows, Range columns, Scratch& scratch) {
  const Weight weight = product.weight;
  const GroupScales<E> scales(weight);
  const int64_t vectors = ceil_div(tokens.end - tokens.begin, kFloatLanes), height = rows.end - rows.begin;
  const int64_t run = run_columns(weight, product.tokens.bits, kNarrowSums);
  const GroupPass pass = {ceil_div(columns.end - columns.begin, 2), run / 2, __builtin_ctz(weight.groups.size / 2),
                          digit_count(weight.token_groups.element), kFloatLanes * product.tokens.token_row_bytes};
  const int8_t* const first_vector = product.tokens.token_rows + tokens.begin * product.tokens.token_row_bytes +
                                     columns.begin / run * pass.digits * (2 + run / 4) * kVector;
  for (int64_t v = 0; v < vectors; v += 2) {
    for (int64_t r = 0; r < height; r += kGroupTileRows) {
      // Rows decode just before their first use, and if that is the last, in one place.
      PanelRow* const tile = reinterpret_cast<PanelRow*>(scratch.panel) + (vectors > 2 ? r : 0);
      const bool is_full = r + kLastGroupTileRows < height, is_wide = v + 1 < vectors;
      for (int i = 0; v == 0 && i < (is_full ? kGroupTileRows : kLastGroupTileRows); ++i) {
        decode_group_row(weight, scales, smaller(rows.begin + r + i, rows.end - 1), columns, tile[i]);
      }
      const auto full = is_wide ? add_group_tile<2, kGroupTileRows> : add_group_tile<1, kGroupTileRows>;
      const auto last = is_wide ? add_group_tile<2, kLastGroupTileRows> : add_group_tile<1, kLastGroupTileRows>;
      Floats* const sums = reinterpret_cast<Floats*>(scratch.lanes) + v * kBlockRows + r;
      (is_full ? full : last)(pass, tile, first_vector + v * pass.vector_stride, sums);
    }
  }
}

// From one vector's sums[row] to out[token][row].
void transpose_sums(const Floats* sums, int64_t height, float* out) {
  for (int64_t r = 0; r < height; r += 4) {
    const Pair ac = zip_floats(sums[r], sums[r + 2]), bd = zip_floats(sums[r + 1], sums[r + 3]);
    const Pair low = zip32(ac.low, bd.low), high = zip32(ac.high, bd.high);
    const Bytes quads[4] = {low.low, low.high, high.low, high.high};  // a 16-byte lane is four rows of one token
    TN_UNROLL for (int token = 0; token < kFloatLanes; ++token) {
      store(out + token * kBlockRows + r, read<FourFloats>(&quads[token % 4], token / 4));
    }
  }
}

template <Element E>
void multiply_group_panels(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  const int64_t vectors = ceil_div(tokens.end - tokens.begin, kFloatLanes), width = product.weight.width;
  const int64_t span = digit_count(product.weight.token_groups.element) > 1 ? kGroupSpan / 4 : kGroupSpan;
  static_assert(kGroupSpan / 4 % kTokenPadding == 0);
  const Floats* const lanes = reinterpret_cast<const Floats*>(scratch.lanes);
  float* const sums = reinterpret_cast<float*>(scratch.sums);
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const Range block = {first, smaller(first + kBlockRows, rows.end)};
    std::memset(scratch.lanes, 0, vectors * kBlockRows * sizeof(Floats));
    for (int64_t column = 0; column < width; column += span) {
      add_group_panel<E>(product, tokens, block, {column, smaller(column + span, width)}, scratch);
    }
    for (int64_t v = 0; v < vectors; ++v) {
      transpose_sums(lanes + v * kBlockRows, block.end - first, sums + v * kFloatLanes * kBlockRows);
    }
    write_scaled_outputs(product, tokens, block, sums, kBlockRows);
  }
}

__attribute__((noinline)) void multiply_groups(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  const Weight& weight = product.weight;
  const bool is_integer = weight.groups.element == Element::integer;
  const auto panels = is_integer ? multiply_group_panels<Element::integer> : multiply_group_panels<Element::e2m1>;
  const auto streams = is_integer ? multiply_group_streams<Element::integer, 1>
                       : weight.token_groups.element == Element::e2m1
                           ? multiply_group_streams<Element::e2m1, 1>
                           : multiply_group_streams<Element::e2m1, digit_count(Element::e4m3)>;
  (is_interleaved(product.tokens) ? panels : streams)(product, tokens, rows, scratch);
}

}  // namespace
}  // namespace tn
