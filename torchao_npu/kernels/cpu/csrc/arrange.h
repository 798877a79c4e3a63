// Puts a token's codes in the order in which weights unpack, so that no kernel has to sort the
// far more numerous weights.
#pragma once

#include "group_tokens.h"
#include "marlin.h"
#include "nibble_tiles.h"
#include "outliers.h"
#include "vectors.h"

namespace tn {
namespace {

// Reorders the kStep columns of one step. marlin.h explains the Marlin orders.
template <Layout L>
TN_INLINE void arrange_step(const int8_t* __restrict codes, int8_t* __restrict token_row) {
  if constexpr (L == Layout::int4pack) {
    for (int i = 0; i < kVector; ++i) {
      token_row[i] = codes[2 * i];
      token_row[kVector + i] = codes[2 * i + 1];
    }
  } else if constexpr (L == Layout::int8) {
    std::memcpy(token_row, codes, kStep);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int source = 0; source < 8; ++source) {
        const int8_t* quad = codes + 4 * (source * kLanes + lane);
        if constexpr (L == Layout::marlin) {
          std::memcpy(token_row + source / 4 * kVector + 16 * lane + source % 4 * 4, quad, 4);
        } else {
          std::memcpy(token_row + 16 * lane + 2 * source, quad, 2);
          std::memcpy(token_row + kVector + 16 * lane + 2 * source, quad + 2, 2);
        }
      }
    }
  }
}

template <Layout L>
void arrange_token_row(const int8_t* codes, int64_t width, int8_t* token_row) {
  int64_t k = 0;
  for (; k + kStep <= width; k += kStep) arrange_step<L>(codes + k, token_row + k);
  if (k < width) {
    int8_t last[kStep] = {};
    std::memcpy(last, codes + k, width - k);
    arrange_step<L>(last, token_row + k);
    k += kStep;
  }
  std::memset(token_row + k, 0, round_up(width, kTokenPadding) - k);
}

// code = low + 16 * high, both within -8..8: as small as a 4-bit token's codes.
void split_token_row(int8_t* __restrict low, int8_t* __restrict high, int64_t count) {
  for (int64_t k = 0; k < count; ++k) {
    high[k] = int8_t((low[k] >> 4) + ((low[k] >> 3) & 1));
    low[k] = int8_t(((low[k] + 8) & 15) - 8);
  }
}

// Writes whole vectors, each a row of a square that its vector of tokens shares. Scattering the words at once
// would pass every cache line back and forth between the threads.
void write_into_squares(const int8_t* token_row, int64_t count, const Tokens& tokens, int64_t token) {
  const int64_t lane = token % kFloatLanes;
  int8_t* place = tokens.token_rows + (token - lane) * tokens.token_row_bytes + lane * kVector;
  const auto put = [&](auto vector) {
    store(place, vector);
    place += kFloatLanes * kVector;
  };
  for (int64_t k = 0; k < count; k += kVector) {
    const Shorts pairs = load<Shorts>(token_row + k);
    if (tokens.summing == Summing::widened) {
      put(SignedShorts(pairs << 8) >> 8);  // the even codes and then the odd, in the order of store_weights
      put(SignedShorts(pairs) >> 8);
    } else {
      put(pairs);
    }
  }
}

void transpose_square(int8_t* square) {
  Bytes rows[kFloatLanes];
  TN_UNROLL for (int i = 0; i < kFloatLanes; ++i) rows[i] = load<Bytes>(square + i * kVector);
  TN_UNROLL for (int quad = 0; quad < kLanes; ++quad) {
    transpose<4>(rows + 4 * quad);
    TN_UNROLL for (int word = 0; word < kFloatLanes; ++word) {
      store(square + word * kVector + 16 * quad, read<FourSums>(&rows[4 * quad + word % 4], word / 4));
    }
  }
}

bool arrange_token(const int8_t* codes, const Weight& weight, const Tokens& tokens, int64_t token,
                   int8_t* spare) {
  if (has_groups(weight)) return arrange_groups(codes, weight, tokens, token, spare);
  const int64_t width = weight.width;
  int8_t* const own_rows = tokens.token_rows + token * tokens.parts * tokens.token_row_bytes;
  int8_t* const token_row = is_interleaved(tokens) ? spare : own_rows;
  switch (weight.layout) {
    case Layout::int4pack: arrange_token_row<Layout::int4pack>(codes, width, token_row); break;
    case Layout::int8: arrange_token_row<Layout::int8>(codes, width, token_row); break;
    case Layout::marlin: arrange_token_row<Layout::marlin>(codes, width, token_row); break;
    case Layout::marlin_grouped: arrange_token_row<Layout::marlin_grouped>(codes, width, token_row); break;
  }
  Sums totals = {};
  Bytes used_bits = {};
  for (int64_t k = 0; k < round_up(width, kStep); k += kVector) {
    totals += widen(dot(Partial{}, Bytes{} + 1, load<Bytes>(token_row + k)));
    used_bits |= load<Bytes>(token_row + k) + 8;
  }
  const uint32_t weight_offset = has_byte_weights(weight.layout) ? kByteOffset : 8;
  tokens.excesses[token] = weight_offset * lane_totals(totals, totals, totals, totals)[0];
  if (tokens.summing == Summing::winograd) tokens.excesses[token] += winograd_token_term(token_row, width);
  if (tokens.summing == Summing::split)
    split_token_row(token_row, token_row + tokens.token_row_bytes, round_up(width, kTokenPadding));
  if (tokens.summing == Summing::paired) take_outliers(token_row, round_up(width, kStep), tokens, token);
  if (is_interleaved(tokens)) write_into_squares(token_row, round_up(width, kStep), tokens, token);
  return tokens.bits == 8 || !any(used_bits & 0xF0);
}

}  // namespace
}  // namespace tn
