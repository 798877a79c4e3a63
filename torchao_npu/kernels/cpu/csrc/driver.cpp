// Memory and threads for one call. No arithmetic depends on how the work is divided.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>

#include "path.h"

namespace tn {
namespace {

// Below these sizes, waking a team costs more than it saves.
constexpr int64_t kParallelProducts = 1 << 16;
constexpr int64_t kParallelCodes = 1 << 13;
// With more spills than this, widened operands are faster.
constexpr int64_t kCodesPerSpill = 160;

// Uninitialized memory for `count` items, each on a cache line of its own.
class Buffer {
 public:
  Buffer(int64_t count, int64_t item_bytes)
      : stride_(round_up(item_bytes, 64)), memory_(std::malloc(count * stride_ + 64)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { std::free(memory_); }

  explicit operator bool() const { return memory_; }

  template <class T>
  T* item(int64_t index = 0) const {
    char* start = static_cast<char*>(memory_);
    return reinterpret_cast<T*>(start + -reinterpret_cast<uintptr_t>(start) % 64 + index * stride_);
  }

 private:
  int64_t stride_;
  void* memory_;
};

// All the threads or one: libgomp destroys the threads that a smaller team leaves idle.
int team_size(const Context& context, bool worthwhile) {
  return context.run_team && worthwhile ? std::max(context.threads, 1) : 1;
}

// Calls work(range, thread) on ranges that cover 0..count. They start long, so that weights
// stream, and get shorter, so that a slow or late thread holds nobody up.
template <class Work>
void share(const Context& context, int threads, int64_t count, int64_t shortest, Work work) {
  if (threads == 1) return work(Range{0, count}, 0);
  std::atomic<int64_t> next{0};
  std::atomic<int> arrivals{0};
  auto member = [&] {
    const int thread = arrivals++;
    for (int64_t begin = next; begin < count;) {
      const int64_t end = std::min(count, begin + std::max(shortest, (count - begin) / (2 * threads)));
      if (!next.compare_exchange_weak(begin, end)) continue;
      work(Range{begin, end}, thread);
      begin = next;
    }
  };
  context.run_team([](void* body) { (*static_cast<decltype(member)*>(body))(); }, &member, threads, 0);
}

// Calls work(token, floats, codes) for each token, with buffers for `width` columns.
template <class Work>
Status for_each_token(const Context& context, int64_t tokens, int64_t width, Work work) {
  const int threads = team_size(context, tokens > 1 && tokens * width >= kParallelCodes);
  const Buffer floats(threads, 2 * round_up(width, kGroup) * sizeof(float)), codes(threads, width);
  if (!floats || !codes) return Status::out_of_memory;
  share(context, threads, tokens, 1, [&](Range range, int thread) {
    for (int64_t token = range.begin; token < range.end; ++token) {
      work(token, floats.item<float>(thread), codes.item<int8_t>(thread));
    }
  });
  return Status::ok;
}

Status multiply(const Context& context, const Product& product) {
  const int64_t tokens = product.tokens.count, rows = product.weight.out_features;
  const int threads = team_size(context, tokens * rows >= kParallelProducts / product.weight.width);
  const Buffer scratch(threads, sizeof(Scratch));
  if (!scratch) return Status::out_of_memory;
  // A unit of work is a band of rows by a batch of tokens; neighbours share their tokens.
  const bool whole_blocks = is_marlin(product.weight.layout) || product.tokens.interleaved;
  const int64_t band = whole_blocks ? kBlockRows : 16, bands = ceil_div(rows, band);
  const int64_t batch = kBlockLines / product.tokens.parts, units = bands * ceil_div(tokens, batch);
  // A few tokens are bound by memory, which delivers long runs of rows fastest.
  const int64_t preferred = (tokens <= 4 ? 1024 : kBlockRows) / band;
  const int64_t shortest = std::min(preferred, ceil_div(units, threads));
  share(context, threads, units, shortest, [&](Range range, int thread) {
    for (int64_t unit = range.begin; unit < range.end;) {
      const int64_t token = unit / bands * batch, first = unit % bands;
      const int64_t count = std::min(range.end - unit, bands - first);
      context.path->multiply(product, {token, std::min(token + batch, tokens)},
                             {first * band, std::min((first + count) * band, rows)},
                             *scratch.item<Scratch>(thread));
      unit += count;
    }
  });
  return Status::ok;
}

bool panels_pay(const Weight& weight, int64_t tokens, int lanes) {
  // Row-wise tiles spend long adding up the lanes of short rows.
  if (weight.width <= 2048) return tokens >= lanes;
  // Otherwise the gain is small, and idle lanes would undo it.
  return tokens >= 4 * lanes || (tokens % lanes == 0 && (tokens > lanes || is_marlin(weight.layout)));
}

Summing first_choice(const Path& path, const Weight& weight, int bits, bool interleaved) {
  if (!path.narrow_sums || bits == 4 || !has_byte_weights(weight.layout)) return Summing::plain;
  if (!interleaved) return Summing::split;
  // The codes of a short token lie closer to its largest, so too many of them would spill.
  return weight.width >= 2048 ? Summing::paired : Summing::widened;
}

bool few_spills(const Tokens& tokens, int64_t width) {
  const int32_t *first = tokens.spill_counts, *last = first + tokens.count;
  return *std::max_element(first, last) <= tokens.most_spills &&
         std::accumulate(first, last, int64_t{0}) <= tokens.count * width / kCodesPerSpill;
}

// codes_of(token, floats, buffer) returns one token's codes, and sees that its scale is set.
template <class CodesOf>
Status arrange_and_multiply(const Context& context, int64_t count, int bits, void* scales,
                            const Weight& weight, const Output& output, CodesOf codes_of) {
  if (count == 0 || weight.out_features == 0) return Status::ok;
  const int lanes = context.path->lanes;
  const bool interleaved = panels_pay(weight, count, lanes);
  const int64_t idle = interleaved ? round_up(count, lanes) - count : 0;
  for (Summing summing = first_choice(*context.path, weight, bits, interleaved);; summing = Summing::widened) {
    const int parts = summing == Summing::split ? 2 : 1;
    // An odd number of cache lines keeps the lines of a tile out of each other's cache sets.
    const int64_t line_bytes = round_up(weight.width, kGroup) * (summing == Summing::widened ? 2 : 1) + 64;
    const int64_t most_spills = summing == Summing::paired ? 8 * weight.width / kCodesPerSpill : 0;
    const Buffer lines(count * parts + idle, line_bytes), numbers(2, count * sizeof(int32_t));
    const Buffer spills(1, count * most_spills * sizeof(Spill));
    if (!lines || !numbers || !spills) return Status::out_of_memory;
    if (idle) std::memset(lines.item<int8_t>(count + idle - lanes), 0, lanes * line_bytes);
    const Tokens tokens = {lines.item<int8_t>(), line_bytes, numbers.item<int32_t>(0), scales, count, bits, summing,
                           parts, interleaved, spills.item<Spill>(), numbers.item<int32_t>(1), most_spills};
    std::atomic<bool> in_range{true};
    const Status status =
        for_each_token(context, count, weight.width, [&](int64_t token, float* floats, int8_t* buffer) {
          const int8_t* codes = codes_of(token, floats, buffer);
          if (!context.path->arrange(codes, weight, tokens, token, reinterpret_cast<int8_t*>(floats))) in_range = false;
        });
    if (status != Status::ok) return status;
    if (!in_range) return Status::code_out_of_range;
    if (summing != Summing::paired || few_spills(tokens, weight.width)) return multiply(context, {tokens, weight, output});
  }
}

}  // namespace

Status quantize(const Context& context, const Input& input, const Rule& rule, const Norm& norm,
                const Codes& codes) {
  const int64_t width = rule.rows * rule.columns;
  return for_each_token(context, input.tokens, width, [&](int64_t token, float* floats, int8_t*) {
    write(codes.scale, token,
          context.path->quantize(input, token, rule, norm, floats, codes.data + token * width));
  });
}

Status matmul(const Context& context, const Codes& codes, const Weight& weight, const Output& output) {
  return arrange_and_multiply(
      context, codes.tokens, codes.bits, codes.scale, weight, output,
      [&](int64_t token, float*, int8_t*) { return codes.data + token * weight.width; });
}

Status linear(const Context& context, const Input& input, const Rule& rule, const Weight& weight,
              const Output& output) {
  const Buffer buffer(1, input.tokens * sizeof(float));
  if (!buffer) return Status::out_of_memory;
  float* scales = buffer.item<float>();
  return arrange_and_multiply(context, input.tokens, rule.bits, scales, weight, output,
                              [&](int64_t token, float* floats, int8_t* codes) {
                                scales[token] = context.path->quantize(input, token, rule, Norm{}, floats, codes);
                                return codes;
                              });
}

}  // namespace tn
