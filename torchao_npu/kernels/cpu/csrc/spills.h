// Exact sums of bytes times bytes in three instructions, where those would saturate: the few codes
// that could cause it leave their lines, and are multiplied one by one.
#pragma once

#include "vectors.h"

namespace tn {
namespace {

// Two neighbouring products fit 16 bits if their codes add up to at most 128 either way.
void spill_line(int8_t* line, int64_t count, const Tokens& tokens, int64_t token) {
  Spill* spills = tokens.spills + token * tokens.most_spills;
  const uint16_t sum = token / kFloatLanes % 2 * kBlockRows * kFloatLanes + token % kFloatLanes;
  int32_t found = 0;
  for (int64_t start = 0; start < count; start += kVector) {
    const Partial pairs = dot(Partial{}, Bytes{} + 1, load<Bytes>(line + start));
    if (!any(Bytes(pairs + 128 > 256))) continue;
    for (int64_t k = start; k < start + kVector; k += 2) {
      if (unsigned(line[k] + line[k + 1] + 128) <= 256) continue;
      if (found < tokens.most_spills) spills[found] = {int32_t(k), line[k], sum};
      ++found;
      line[k] = 0;
    }
  }
  tokens.spill_counts[token] = found;
}

// Copies the spills of some tokens that lie in `columns`, with places counted from their start.
int64_t gather_spills(const Tokens& tokens, Range which, Range columns, Spill* found) {
  int64_t count = 0;
  for (int64_t token = which.begin; token < which.end; ++token) {
    for (int64_t i = 0; i < tokens.spill_counts[token]; ++i) {
      Spill& spill = found[count] = tokens.spills[token * tokens.most_spills + i];
      spill.place -= int32_t(columns.begin);
      count += uint64_t(spill.place) < uint64_t(columns.end - columns.begin);
    }
  }
  return count;
}

// Adds their products with Rows panel rows, Stride apart, to sums[vector][row].
template <int Rows, int64_t Stride>
TN_INLINE void add_spills(const Spill* spills, int64_t count, const uint8_t* rows, Sums* sums) {
  for (int64_t i = 0; i < count; ++i) {
    const Spill spill = spills[i];
    uint32_t* const sum = reinterpret_cast<uint32_t*>(sums) + spill.sum;
    const uint8_t* const weights = rows + spill.place;
    TN_UNROLL for (int r = 0; r < Rows; ++r) sum[r * kFloatLanes] += weights[r * Stride] * spill.code;
  }
}

}  // namespace
}  // namespace tn
