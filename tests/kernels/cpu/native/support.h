// Random operands and a thread runtime, for the checks that run without Python.
#pragma once

#include <pthread.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>
#include <vector>

#include "stages.h"

using namespace tn;

namespace {

std::mt19937 generator(0);
int draw(int low, int high) { return low + int(generator() % unsigned(high - low + 1)); }

void require(bool condition, const Context& context, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "%s: wrong %s\n", context.kernels->name, what);
  std::exit(1);
}

pthread_barrier_t barrier;

void wait_for_team() { pthread_barrier_wait(&barrier); }

// Starts one thread fewer than it is asked for, as OpenMP may.
void run_team(void (*body)(void*), void* argument, unsigned threads, unsigned) {
  pthread_barrier_init(&barrier, nullptr, --threads);
  std::vector<std::thread> team;
  for (unsigned i = 0; i < threads; ++i) team.emplace_back(body, argument);
  for (auto& thread : team) thread.join();
  pthread_barrier_destroy(&barrier);
}

// A weight, packed by the formats' index formulas. `extreme` picks the lowest and the highest code, row by row.
struct Packed {
  std::vector<uint8_t> bytes;
  std::vector<uint16_t> groups;
  std::vector<float> scales;
  std::vector<int> integers;
  Weight weight;

  Packed(Layout layout, int n, int k, bool extreme) : integers(size_t(n) * k) {
    const bool grouped = layout == Layout::marlin_grouped;
    const int padded = is_marlin(layout) ? int(round_up(n, 64)) : n;
    const int64_t row_bytes = is_marlin(layout)       ? 8 * padded
                              : layout == Layout::int8 ? k
                                                       : ceil_div(k, 8) * 4;
    bytes.assign(row_bytes * (is_marlin(layout) ? ceil_div(k, 16) : n), grouped ? 0x88 : 0);
    scales.assign(padded, layout == Layout::marlin ? 1 / 16.0f : 1);
    groups.resize(grouped ? ceil_div(k, 128) * padded : 0);
    for (auto& bits : groups) bits = extreme ? 0x4C00 : uint16_t(draw(0x3C00, 0x4BFF));  // 1 to 16
    for (int row = 0; row < n; ++row) {
      for (int column = 0; column < k; ++column) {
        const int limit = layout == Layout::int8 ? 128 : 8;
        const int code = !extreme ? draw(-limit, limit - 1) : row % 2 ? limit - 1 : -limit;
        int& integer = integers[size_t(row) * k + column] = code;
        if (layout == Layout::int8) {
          bytes[row * row_bytes + column] = uint8_t(code);
        } else if (layout == Layout::int4pack) {
          set_nibble(2 * row * row_bytes + column, code);
        } else {
          static const int order[2][8] = {{4, 0, 5, 1, 6, 2, 7, 3}, {0, 2, 4, 6, 1, 3, 5, 7}};
          int t = 0;
          while (order[grouped][t] != row / 8 % 2 * 4 + column % 4) ++t;
          const int word = row / 64 * 128 + 4 * (row % 8 * 4 + column % 16 / 4) + row % 64 / 16;
          set_nibble(2 * (column / 16) * row_bytes + 8 * word + t, code + 8 * grouped);
        }
        if (grouped) {
          const int bits = groups[column / 128 * padded + row / 64 * 64 + row % 8 * 8 + row % 64 / 8];
          integer = int(std::nearbyint(code * std::ldexp(1024 + bits % 1024, bits / 1024 - 25)));
        }
      }
    }
    weight = {layout, n, k, row_bytes, bytes.data(), scales.data(),
              grouped ? groups.data() : nullptr, nullptr, nullptr};
  }

  void set_nibble(int64_t index, int value) {
    const int shift = index % 2 * 4;
    bytes[index / 2] = uint8_t((bytes[index / 2] & ~(15 << shift)) | (value & 15) << shift);
  }
};

struct GroupScheme {
  Groups weights, tokens;
  int bits;  // of a token's code
};

constexpr GroupScheme kGroupSchemes[] = {
    {{32, Element::e2m1}, {32, Element::e2m1}, 4},
    {{32, Element::e2m1}, {32, Element::e4m3}, 8},
    {{128}, {}, 8},
    {{32}, {32}, 4},
    {{32}, {}, 8},
    {{64}, {}, 8},
    {{64}, {64}, 4},
    {{128}, {128}, 4},
};

double value_of(Element element, int code) {
  if (element == Element::integer) return code;
  static const double fp4[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const int exponent = (code & 127) / 8, mantissa = code & 7;
  const double fp8 = exponent ? (1 + mantissa / 8.0) * (1 << exponent) / 128 : mantissa / 512.0;
  return (code < 0 ? -1 : 1) * (element == Element::e2m1 ? fp4[code & 7] : fp8);
}

// An int4pack weight with group scales from 1/4 to 2.
struct GroupedWeight {
  Packed packed;
  std::vector<uint8_t> scale_bytes;
  std::vector<double> values;

  GroupedWeight(const GroupScheme& scheme, int n, int k, bool extreme)
      : packed(Layout::int4pack, n, k, extreme), values(size_t(n) * k) {
    const auto [size, element] = scheme.weights;
    const int groups = ceil_div(k, size), bytes = element == Element::integer ? 2 : 1;
    scale_bytes.resize(n * groups * bytes);
    for (int group = 0; group < n * groups; ++group) {
      const int bits = bytes == 2 ? draw(0x3400, 0x4000) : draw(125, 128), first = group % groups * size;
      const double scale = bytes == 2 ? std::ldexp(1024 + bits % 1024, bits / 1024 - 25) : std::ldexp(1, bits - 127);
      std::memcpy(&scale_bytes[group * bytes], &bits, bytes);
      for (int column = first; column < std::min(k, first + size); ++column) {
        const size_t place = size_t(group / groups) * k + column;
        values[place] = value_of(element, packed.integers[place]) * scale;
      }
    }
    Weight& weight = packed.weight;
    weight.group_scale = scale_bytes.data();
    weight.groups = scheme.weights;
    weight.token_groups = scheme.tokens;
    weight.group_row_bytes = groups * bytes;
  }
};

std::vector<float> noise(int count) {
  std::vector<float> values(count);
  for (float& value : values) value = draw(-1000, 1000) / 1000.0f;
  return values;
}

}  // namespace
