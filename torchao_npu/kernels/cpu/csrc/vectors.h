// Vector types of TN_VECTOR_BYTES bytes. Their operators come from the compiler; each simd_*.h
// adds the few things that have no operator:
//
//   kNarrowSums            whether Partial has int16 lanes, or int32
//   kByteOffset            what dot() needs added to an int8 weight: 128 if it wants them unsigned
//   kTileRows              weight rows that fit the registers beside four token rows
//   dot(partial, w, x)     adds products of bytes to the lane that holds them
//   dot_pairs(sums, w, x)  the same, but into int32 lanes at once
//   dot_shorts(sums, w, x) the same for operands of 16 bits
//   widen(partial)         the same sums in int32 lanes
//   lane_totals(a,b,c,d)   the sum of each vector's lanes
//   load_first(p, n)       n bytes, touching none beyond them
//   table_of(p)            sixteen bytes, repeated in each 16-byte lane
//   look_up(table, index)  picks bytes within each 16-byte lane
//   zip16, zip32           interleave two vectors within each 16-byte lane
//   multiply_add(a, b, c)  a * b + c, where a is a float or a vector
//   widen_bytes(p)         one signed byte for each 32-bit lane
#pragma once

#include "isa_kernels.h"

namespace tn {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "packed words are read as bytes");

constexpr int kVector = TN_VECTOR_BYTES;
constexpr int kFloatLanes = kVector / 4;
constexpr int kLanes = kVector / 16;
constexpr int kStep = 2 * kVector;  // the columns in one vector of nibbles

typedef uint8_t Bytes __attribute__((vector_size(kVector)));
typedef uint16_t Shorts __attribute__((vector_size(kVector)));
typedef int16_t SignedShorts __attribute__((vector_size(kVector)));
typedef float Floats __attribute__((vector_size(kVector)));
typedef int32_t Integers __attribute__((vector_size(kVector)));
// Unsigned, so that sums may wrap on the way to a total that fits int32.
typedef uint32_t Sums __attribute__((vector_size(kVector)));
typedef uint32_t FourSums __attribute__((vector_size(16)));
typedef float FourFloats __attribute__((vector_size(16)));

struct Pair {
  Bytes low, high;
};

template <class Vector>
TN_INLINE Vector load(const void* address) {
  typedef Vector Unaligned __attribute__((aligned(1), may_alias));
  return *static_cast<const Unaligned*>(address);
}

template <class Vector>
TN_INLINE void store(void* address, Vector value) {
  typedef Vector Unaligned __attribute__((aligned(1), may_alias));
  *static_cast<Unaligned*>(address) = value;
}

// Makes the compiler hold a value here and now. Otherwise GCC loads it again for each use, or
// regroups a chain of additions until all its terms are alive at once and spill.
template <class Vector>
TN_INLINE Vector in_register(Vector value) {
#if defined(__x86_64__) && !defined(TN_INTRINSICS_HEADER)
  asm("" : "+v"(value));
#endif
  return value;
}

// Four bytes in every lane. They pass as a float, since Zen broadcasts those in the load unit alone.
TN_INLINE Bytes repeated_word(const void* address) {
#if defined(__AVX2__) && !defined(TN_INTRINSICS_HEADER) && !defined(__SANITIZE_ADDRESS__)  // which skips assembly
  Bytes words;
  asm("vbroadcastss %1, %0" : "=v"(words) : "m"(*static_cast<const char(*)[4]>(address)));
  return words;
#else
  return Bytes(Sums{} + read<uint32_t>(address));
#endif
}

TN_INLINE Floats floats_of(Integers values) { return __builtin_convertvector(values, Floats); }

TN_INLINE bool any(Bytes bytes) {
  uint64_t all = 0;
  TN_UNROLL for (int i = 0; i < kVector / 8; ++i) all |= read<uint64_t>(&bytes, i);
  return all;
}

TN_INLINE Pair nibbles(Bytes packed) { return {packed & 15, Bytes(Shorts(packed) >> 4) & 15}; }

// Flipping its top bit turns a two's-complement nibble into code + 8.
TN_INLINE Pair offset_nibbles(Bytes packed) { return nibbles(packed ^ 0x88); }

TN_INLINE Bytes copy_first(const void* address, int64_t count) {
  Bytes bytes = {};
  std::memcpy(&bytes, address, count);
  return bytes;
}

}  // namespace
}  // namespace tn
