// All the kernels, over the vector layer that was included before this file.
#pragma once

#include "arrange.h"
#include "attention.h"
#include "epilogue.h"
#include "group_panels.h"
#include "marlin.h"
#include "panels.h"
#include "quantize.h"
#include "tiles.h"

namespace tn {
namespace {

void multiply_marlin_token(const Product& product, int64_t token, Range rows, Scratch& scratch) {
  static_assert(kStreamBlocks * kBlockRows * sizeof(Sums) <= sizeof scratch.panel);
  const Weight& weight = product.weight;
  const Tokens& tokens = product.tokens;
  const int8_t* token_rows = tokens.token_rows + token * tokens.parts * tokens.token_row_bytes;
  const auto stream = weight.layout == Layout::marlin ? stream_blocks<false, 1>
                      : tokens.parts == 1             ? stream_blocks<true, 1>
                                                      : stream_blocks<true, kNarrowSums ? 2 : 1>;
  const int64_t end = ceil_div(rows.end, kBlockRows);
  for (int64_t first = rows.begin / kBlockRows; first < end; first += kStreamBlocks) {
    const Range blocks = {first, smaller(first + kStreamBlocks, end)};
    Sums* lanes = reinterpret_cast<Sums*>(scratch.panel);
    stream(weight, blocks, token_rows, tokens.token_row_bytes, lanes);
    for (int64_t row = first * kBlockRows; row < blocks.end * kBlockRows; row += kBlockRows) {
      for (int r = 0; r < kBlockRows; r += 4, lanes += 4) {
        store(scratch.sums + r, lane_totals(lanes[0], lanes[1], lanes[2], lanes[3]));
      }
      write_outputs(product, {token, token + 1}, {row, smaller(row + kBlockRows, rows.end)},
                    scratch.sums, kBlockRows, 1);
    }
  }
}

// Adds the products of some columns to scratch.sums.
void add_columns(const Product& product, Range tokens, Range rows, Range columns, Scratch& scratch) {
  const Weight& weight = product.weight;
  const int64_t parts = product.tokens.parts, width = columns.end - columns.begin;
  Block block;
  block.rows = rows.end - rows.begin;
  block.token_row_stride = product.tokens.token_row_bytes;
  block.token_rows = product.tokens.token_rows + tokens.begin * parts * block.token_row_stride + columns.begin;
  block.token_row_count = (tokens.end - tokens.begin) * parts;
  block.narrow_steps = steps_before_widening(weight.layout, product.tokens.bits);
  block.sums = scratch.sums;
  if (is_marlin(weight.layout)) {
    const auto decode = weight.layout == Layout::marlin ? decode_panel<false, false> : decode_panel<true, false>;
    decode(weight, rows.begin / kBlockRows, {columns.begin / kGroup, ceil_div(columns.end, kGroup)},
           scratch.panel);
    block.weights = scratch.panel;
    block.row_stride = kPanelStride;
    block.row_bytes = round_up(width, kStep);
    return multiply_block<ByteRows<0>>(block);
  }
  const int per_byte = weight.layout == Layout::int4pack ? 2 : 1;
  block.weights = static_cast<const uint8_t*>(weight.qdata) + rows.begin * weight.row_bytes +
                  columns.begin / per_byte;
  block.row_stride = weight.row_bytes;
  block.row_bytes = ceil_div(width, per_byte);
  if (per_byte == 2) return multiply_block<NibbleRows>(block);
  multiply_block<ByteRows<kByteOffset>>(block);
}

void multiply(const Product& product, Range tokens, Range rows, Scratch& scratch) {
  if (has_groups(product.weight)) return multiply_groups(product, tokens, rows, scratch);
  const int64_t count = tokens.end - tokens.begin, width = product.weight.width;
  const int parts = product.tokens.parts;
  if (is_interleaved(product.tokens)) {
    for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
      const Range block = {first, smaller(first + kBlockRows, rows.end)};
      multiply_panel(product, tokens, block, scratch);
      write_outputs(product, tokens, block, scratch.sums, kBlockRows, 1);
    }
    return;
  }
  if (is_marlin(product.weight.layout) && count == 1) {
    return multiply_marlin_token(product, tokens.begin, rows, scratch);
  }
  // One tile of token rows meets each weight once, so there is nothing to keep in cache: long blocks
  // of whole rows stream best.
  const bool streams = count * parts <= 4 && !is_marlin(product.weight.layout);
  const int64_t height = streams ? kBlockRows * kBlockTokenRows / 4 : kBlockRows;
  const int64_t span = streams ? width : kBlockColumns;
  for (int64_t first = rows.begin; first < rows.end; first += height) {
    const int64_t end = smaller(first + height, rows.end);
    std::memset(scratch.sums, 0, count * parts * (end - first) * sizeof scratch.sums[0]);
    for (int64_t column = 0; column < width; column += span) {
      add_columns(product, tokens, {first, end}, {column, smaller(column + span, width)}, scratch);
    }
    for (int64_t row = first; row < end; row += kBlockRows) {
      write_outputs(product, tokens, {row, smaller(row + kBlockRows, end)},
                    scratch.sums + (row - first), end - first, parts);
    }
  }
}

constexpr IsaKernels kernels_named(const char* name, bool winograd = false, Multiply multiply_strips = nullptr) {
  return {name, kNarrowSums, kFloatLanes, winograd, read_floats, quantize_token, arrange_token, transpose_square,
          multiply, multiply_strips, normalize, add_scaled, activate, score_experts, prepare_heads, append_to_cache,
          attend, merge_attention};
}

}  // namespace
}  // namespace tn
