// Arranges a token's codes and scales for a weight with group scales.
#pragma once

#include "group_rounding.h"
#include "group_weights.h"

namespace tn {
namespace {

// One digit of kStep columns. Each 32-bit lane stands for eight of them.
struct TokenStep {
  Bytes even, odd;
  Partial start;  // takes the weights' offset out again; int16 sums may wrap until it has
  Floats scale;
};

// A code's value is an integer times this.
constexpr float token_level_size(Element element) { return element == Element::e4m3 ? 0x1p-9f : level_size(element); }

// One digit of that integer, with its sign.
template <Element E>
TN_INLINE int8_t digit_of(int8_t code, int digit) {
  if constexpr (E == Element::integer) return code;
  constexpr Minifloat kFormat = minifloat(E);
  constexpr int32_t kLeadingOne = 1 << kFormat.mantissa_bits;
  const int32_t magnitude = code & ((1 << (kFormat.bits - 1)) - 1), exponent = magnitude >> kFormat.mantissa_bits;
  const int32_t level = exponent ? (kLeadingOne + magnitude % kLeadingOne) << exponent >> 1 : magnitude;
  const int32_t part = level >> (kDigitBits * digit) & ((1 << kDigitBits) - 1);
  return int8_t(code < 0 ? -part : part);
}

// Writes (steps, digits) of them. False if a code is outside -8..7.
template <Element E>
bool write_steps(const int8_t* codes, const char* scales, const Weight& weight, TokenStep* out) {
  const int64_t width = weight.width, size = weight.token_groups.size;
  const int group_bits = size ? __builtin_ctz(size) : 62;
  const Bytes offset = Bytes{} + level_offset(weight.groups.element);
  Bytes used_bits = {};
  for (int64_t first = 0; first < round_up(width, kTokenPadding); first += kStep) {
    int8_t last[kStep];
    const int8_t* own = last;
    if (first + kStep <= width) {
      own = codes + first;
    } else {
      std::memset(last, 0, kStep);
      if (first < width) std::memcpy(last, codes + first, width - first);
    }
    used_bits |= (load<Bytes>(own) + 8) | (load<Bytes>(own + kVector) + 8);
    float factor = -level_size(weight.groups.element) * token_level_size(E);
    for (int digit = 0; digit < digit_count(E); ++digit, ++out, factor *= 1 << kDigitBits) {
      int8_t even[kVector], odd[kVector];
      for (int i = 0; i < kVector; ++i) {
        even[i] = digit_of<E>(own[2 * i], digit);
        odd[i] = digit_of<E>(own[2 * i + 1], digit);
      }
      out->even = load<Bytes>(even);
      out->odd = load<Bytes>(odd);
      out->start = -dot(dot(Partial{}, offset, out->even), offset, out->odd);
      const Bytes either = out->even | out->odd;
      for (int unit = 0; unit < kStep / kUnit; ++unit) {
        const int64_t column = first + unit * kUnit;
        const float scale = column < width ? read<float>(scales, column >> group_bits) : 0;
        // An MX group of zeros has a subnormal scale, which would slow every product that it meets.
        const uint64_t any_code = read<uint64_t>(&either, 2 * unit) | read<uint64_t>(&either, 2 * unit + 1);
        const bool idle = E != Element::integer && !any_code;
        write(&out->scale, unit, FourFloats{} + scale * (idle ? 0 : factor));
      }
    }
  }
  return !any(used_bits & 0xF0);
}

// The sum of two 32-bit lanes of a Partial.
TN_INLINE uint32_t add_lanes(uint32_t a, uint32_t b) {
  return kNarrowSums ? ((a + b) & 0xFFFF) | ((a & 0xFFFF0000) + (b & 0xFFFF0000)) : a + b;
}

// Fills the token's lane of these vectors, for each run and each digit: the start, the scale, and for each
// unit its even columns and then its odd ones.
void interleave_steps(const TokenStep* steps, const Weight& weight, const Tokens& tokens, int64_t token) {
  const int64_t lane = token % kFloatLanes, run = run_columns(weight, tokens.bits, kNarrowSums);
  const int digits = digit_count(weight.token_groups.element);
  int8_t* word = tokens.token_rows + (token - lane) * tokens.token_row_bytes + 4 * lane;
  for (int64_t first = 0; first < weight.width; first += run) {
    for (int digit = 0; digit < digits; ++digit) {
      int8_t* const head = word;
      uint32_t start = 0;
      word += 2 * kVector;
      for (uint64_t column = first; column < uint64_t(first + run); column += kUnit, word += 8 * kVector) {
        const TokenStep& step = steps[column / kStep * digits + digit];
        const int64_t place = column % kStep / 8;
        TN_UNROLL for (int i = 0; i < 4; ++i) {
          write(word + i * kVector, 0, read<uint32_t>(&step.even, place + i));
          write(word + (4 + i) * kVector, 0, read<uint32_t>(&step.odd, place + i));
          start = add_lanes(start, read<uint32_t>(&step.start, place + i));
        }
      }
      write(head, 0, start);
      write(head + kVector, 0, read<float>(&steps[first / kStep * digits + digit].scale, first % kStep / 8));
    }
  }
}

// `spare` has room for two float tokens, which is more than three digits take.
__attribute__((noinline)) bool arrange_groups(const int8_t* codes, const Weight& weight, const Tokens& tokens,
                                              int64_t token, int8_t* spare) {
  const Groups groups = weight.token_groups;
  const char* scales = static_cast<const char*>(tokens.scales) + 4 * token * scale_count(groups, weight.width);
  int8_t* const row = is_interleaved(tokens) ? spare : tokens.token_rows + token * tokens.token_row_bytes;
  TokenStep* const steps = reinterpret_cast<TokenStep*>(row);
  const auto write_all = groups.element == Element::integer ? write_steps<Element::integer>
                         : groups.element == Element::e2m1  ? write_steps<Element::e2m1>
                                                            : write_steps<Element::e4m3>;
  const bool are_nibbles = write_all(codes, scales, weight, steps);
  if (is_interleaved(tokens)) interleave_steps(steps, weight, tokens, token);
  return tokens.bits == 8 || are_nibbles;
}

}  // namespace
}  // namespace tn
