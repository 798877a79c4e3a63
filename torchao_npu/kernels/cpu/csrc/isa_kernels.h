// What the driver asks of each instruction set, and the buffers that pass between them.
#pragma once

#include <cstring>

#include "attention_task.h"

namespace tn {

constexpr int64_t kGroup = 128;  // columns that share a group scale in grouped QQQ
// Arranged tokens are padded to whole steps of the widest vectors, and to whole groups.
constexpr int64_t kTokenPadding = 128;
static_assert(kTokenPadding % kGroup == 0);
constexpr int64_t kBlockRows = 64;    // weight rows multiplied together: one Marlin block
constexpr int64_t kBlockTokenRows = 128;  // token rows multiplied together
constexpr int64_t kBlockColumns = 4096;  // so that a tile's token rows stay in the first-level cache

// How products of a weight and a code are summed. Where an instruction set adds in 16 bits, those of two full
// bytes can overflow, and need one of the last three ways.
enum class Summing {
  plain,
  winograd,  // 4-bit operands are added in pairs before they are multiplied: see nibble_tiles.h
  split,    // a token has two rows, code = low + 16 * high
  paired,   // in 32 bits after every two; a code too large beside its neighbour becomes an OutlierCode
  widened,  // operands take 16 bits
};

// In the last two orders, the token rows of each vector's worth of tokens are interleaved.
enum class TokenOrder {
  rows,    // one after another, for tiles.h
  strips,  // they alternate every vector, for strips.h
  lanes,   // they alternate every four bytes, for panels.h
};

// A code that was taken out of its token row.
struct OutlierCode {
  int16_t code;
  uint8_t column;  // among the even ones of its list; for panels, in the order of their transpose
  uint8_t token;   // in its batch
};

// They are listed for each batch of kBlockTokenRows tokens and each kOutlierColumns columns.
constexpr int64_t kOutlierColumns = 256;
static_assert(kOutlierColumns / 2 <= 256 && kBlockTokenRows <= 256, "both are counted in a byte");

struct Outliers {
  OutlierCode* codes;  // (lists, capacity)
  int32_t* counts;     // (lists,); if one is past the capacity, the token rows are of no use
  int64_t lists, lists_per_batch, capacity;
};

// Codes in the order in which an instruction set unpacks one layout, zero-padded.
struct Tokens {
  int8_t* token_rows;  // (count * parts, token_row_bytes)
  int64_t token_row_bytes;
  uint32_t* excesses;  // (count,): what each of a token's sums holds beside the products, as weights are offset
  const void* scales;  // float32 (count, groups)
  int64_t count;
  int bits;
  Summing summing;
  int parts;  // rows a token
  TokenOrder order;
  Outliers outliers;
};

struct Product {
  Tokens tokens;
  Weight weight;
  Output output;
};

// One thread's memory during a product.
struct alignas(64) Scratch {
  uint32_t sums[kBlockTokenRows * kBlockRows];
  uint32_t lanes[kBlockTokenRows * kBlockRows];  // sums of interleaved tokens
  uint32_t row_terms[kBlockRows * 16];          // a vector for each row, with Summing::winograd
  uint8_t panel[kBlockRows * (kBlockColumns + 64)];  // decoded rows
};

// Writes outputs for at most kBlockTokenRows token rows. Marlin rows begin on a block.
using Multiply = void (*)(const Product&, Range tokens, Range rows, Scratch&);

struct IsaKernels {
  const char* name;
  bool narrow_sums;  // products are added in int16, which 8-bit by 8-bit codes would overflow
  int lanes;         // of 32 bits in a vector
  bool winograd;     // whether that way of summing is to be used

  // A layer.
  void (*read_floats)(const void* array, Dtype, int64_t first, int64_t count, float* out);
  // Writes the codes and the scales of the token in `floats`, which has room for two.
  void (*quantize)(float* floats, const Rule&, const Norm&, int8_t* codes, void* scales);
  // Fills one token's rows and excess. False if a 4-bit code is out of range.
  bool (*arrange)(const int8_t* codes, const Weight&, const Tokens&, int64_t token, int8_t* spare);
  // Turns strips into lanes: transposes `lanes` by `lanes` words in place.
  void (*transpose_square)(int8_t* square);
  Multiply multiply;
  Multiply multiply_strips;  // for tokens in that order, or null

  // The rest of a decoder. Each `spare` has room for as many floats as the row beside it.
  void (*normalize)(float* x, int64_t width, const Norm&, float* spare);
  void (*add_scaled)(float* total, const float* addend, float factor, int64_t count);
  void (*activate)(Activation, const float* gate_up, int64_t count, float* out);
  void (*score_experts)(const Router&, const float* x, int64_t width, float* spare, float* logits);
  // Norms, RoPE and the cache's rotation, on one token's queries, keys and values.
  void (*prepare_heads)(const Attention&, const Rotary&, const float* rotation, float* heads, float* spare);
  // Stores one head of `count` tokens, `stride` apart, and spoils them. `tile` has room for kKeyTile heads.
  void (*append_to_cache)(const Cache&, const CacheSide&, int64_t head, int64_t head_size, float* incoming,
                          int64_t stride, int64_t count, float* tile);
  void (*attend)(const AttentionTask&, const AttentionBuffers&);
  // From one token's (heads, splits) partial results to its heads, with the cache's rotation undone.
  void (*merge_attention)(const Attention&, float* results, int64_t splits, const float* rotation, float* out,
                          float* spare);
};

// Null where the compiler could not target the instruction set.
extern const IsaKernels *const kPortable, *const kAvx2, *const kAvxVnni, *const kAvx512,
    *const kAvx512Vnni, *const kAvx512Winograd, *const kNeonDot;

// round((nibble - 8) * scale) for one group scale.
struct alignas(16) Levels {
  int8_t of_nibble[16];
};

// Indexed by the bits of a float16 scale.
const Levels* group_levels();

// Each file gets its own copy of the helpers, and of all the kernels: were one shared, the linker
// could pick the AVX-512 build of it for every processor. For that reason too, the kernels use
// no templates from the standard library.
namespace {

#define TN_INLINE inline __attribute__((always_inline))
#ifdef TN_NO_UNROLL  // unrolled, instrumented and emulated builds take minutes to compile
#define TN_UNROLL
#else
#define TN_UNROLL _Pragma("GCC unroll 16")
#endif

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

constexpr bool is_interleaved(const Tokens& tokens) { return tokens.order != TokenOrder::rows; }

constexpr bool is_marlin(Layout layout) {
  return layout == Layout::marlin || layout == Layout::marlin_grouped;
}

constexpr bool has_byte_weights(Layout layout) {
  return layout == Layout::int8 || layout == Layout::marlin_grouped;
}

template <class T>
TN_INLINE T read(const void* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

template <class T>
TN_INLINE void write(void* array, int64_t index, T value) {
  std::memcpy(static_cast<char*>(array) + index * int64_t{sizeof(T)}, &value, sizeof(T));
}

// The address may lie outside the array, so it is formed as an integer.
template <int CacheLevel = 1>
TN_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 4 - CacheLevel);
}

}  // namespace
}  // namespace tn
