// Runs whole blocks, on every kind of cache. The portable path is the reference here, and the tests
// in tests/decoder hold that one to transformers' own blocks.
#pragma once

#include <deque>

#include "support.h"

namespace {

struct Shape {
  int heads, kv_heads, size, window, experts, cache_bits;
  Dtype cache_dtype;
  Layout layout;
  const GroupScheme* groups = nullptr;
};

constexpr int kWidth = 44, kInner = 37, kBatch = 2, kCapacity = 192;

// Owns all that a block points to.
class RandomBlock {
 public:
  DecoderBlock block = {};
  std::vector<float> rotation;

  explicit RandomBlock(const Shape& shape) : layout_(shape.layout), groups_(shape.groups) {
    const int queries = shape.heads * shape.size, keys = shape.kv_heads * shape.size;
    block.attention_norm = norm(kWidth);
    block.mlp_norm = norm(kWidth);
    if (shape.window) block.attention_output_norm = block.mlp_output_norm = norm(kWidth);
    block.qkv = {{layer(queries, kWidth), layer(keys, kWidth), layer(keys, kWidth)}, 3};
    block.qkv.at[2].rule.shift = floats(kWidth);  // so that v takes tokens of its own
    block.output = {{layer(kWidth, queries)}, 1};
    block.gate_up = {{layer(kInner, kWidth), layer(kInner, kWidth)}, 2};
    block.down = {{layer(kWidth, kInner)}, 1};
    if (shape.experts) {
      block.gate_up = {{stack(shape.experts, 2 * kInner, kWidth)}, 1};
      block.down = {{stack(shape.experts, kWidth, kInner)}, 1};
      block.router = {floats(shape.experts * kWidth), Dtype::float32, shape.experts, 2, true};
    }
    const Norm head_norm = shape.window ? norm(shape.size) : Norm{};
    block.attention = {shape.heads, shape.kv_heads,          shape.size,  head_norm, head_norm,
                       0.5f,        shape.window ? 3.0f : 0, shape.window};
    block.activation = Activation(draw(0, 3));
    block.branch_scale = 0.7f;
    // Reversing a head is orthogonal, and its own transpose.
    rotation.resize(2 * shape.size * shape.size);
    for (int row = 0; row < 2 * shape.size; ++row) rotation[(row + 1) * shape.size - 1 - row % shape.size] = 1;
  }

 private:
  const float* floats(int count) { return arrays_.emplace_back(noise(count)).data(); }
  Norm norm(int width) { return {floats(width), nullptr, 1e-5f, Dtype::float32, 1}; }

  Layer layer(int n, int k, Layout layout) {
    Packed& packed =
        groups_ ? grouped_.emplace_back(*groups_, n, k, false).packed : weights_.emplace_back(layout, n, k, false);
    for (float& scale : packed.scales) scale /= (has_byte_weights(layout) ? 70 : 4) * std::sqrt(float(k));
    return {{k, 1, k, groups_ ? groups_->bits : 8, 1, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
             packed.weight.token_groups},
            packed.weight,
            floats(n),
            Dtype::float32,
            {}};
  }

  Layer layer(int n, int k) { return layer(n, k, layout_); }

  Layer stack(int experts, int n, int k) {
    Layer all = layer(experts * n, k, Layout::int4pack);
    all.weight.out_features = n;
    all.strides = {n * all.weight.row_bytes, 4 * n, n * all.weight.group_row_bytes, 0, 0};
    return all;
  }

  Layout layout_;
  const GroupScheme* groups_;
  std::deque<std::vector<float>> arrays_;
  std::deque<Packed> weights_;
  std::deque<GroupedWeight> grouped_;
};

// The hidden states of all tokens, after passes of several lengths over one cache.
std::vector<float> run_passes(const Context& context, const Shape& shape, const RandomBlock& random) {
  const int heads = kBatch * shape.kv_heads, slots = heads * kCapacity;
  const int bits = shape.cache_bits ? shape.cache_bits : shape.cache_dtype == Dtype::float32 ? 32 : 16;
  std::vector<uint8_t> keys(slots * shape.size * bits / 8), values(keys), mask(kBatch * kCapacity, 1);
  std::vector<float> key_scales(slots), value_scales(slots), centres(slots / kKeyTile * shape.size), all;
  std::fill_n(mask.begin(), 67, 0);
  BlockState state = {};
  state.cache = {{keys.data(), nullptr, nullptr}, {values.data(), nullptr, nullptr}, nullptr,
                 shape.cache_bits, int64_t(shape.cache_dtype), kCapacity, 0, 0};
  if (shape.cache_bits) {
    state.cache.keys = {keys.data(), key_scales.data(), centres.data()};
    state.cache.values.scales = value_scales.data();
    state.cache.rotation = random.rotation.data();
  }
  generator.seed(1);
  for (int tokens : {70, 1, 2, 9, 109, 1}) {  // they fill the cache
    const int turned = shape.size / 4 * 2;
    const auto cos = noise(kBatch * tokens * turned), sin = noise(kBatch * tokens * turned);
    auto hidden = noise(kBatch * tokens * kWidth);
    state.rotary = {cos.data(), sin.data(), turned, tokens * turned};
    const Sequences sequences = {hidden.data(), kBatch, tokens, mask.data(), kCapacity};
    require(run_blocks(context, sequences, &random.block, &state, 1) == Status::ok, context, "status of a block");
    state.cache.length += tokens;
    all.insert(all.end(), hidden.begin(), hidden.end());
  }
  return all;
}

void check_decoder(const Context& context) {
  const Shape shapes[] = {
      {4, 1, 32, 0, 0, 0, Dtype::float32, Layout::int4pack},
      {2, 2, 16, 50, 0, 0, Dtype::bfloat16, Layout::marlin},
      {2, 1, 64, 0, 3, 8, Dtype::float32, Layout::int8},
      {3, 1, 32, 9, 3, 4, Dtype::float32, Layout::marlin_grouped},
      {2, 1, 6, 0, 0, 4, Dtype::float32, Layout::int8},
      {2, 1, 16, 0, 3, 0, Dtype::float32, Layout::int4pack, &kGroupSchemes[1]},
      {2, 1, 16, 0, 0, 0, Dtype::float32, Layout::int4pack, &kGroupSchemes[2]},
  };
  for (const Shape& shape : shapes) {
    generator.seed(0);
    const RandomBlock random(shape);
    const auto found = run_passes(context, shape, random), wanted = run_passes({kPortable, {}, 1}, shape, random);
    int equal = 0;
    for (size_t token = 0; token < found.size(); token += kWidth) {
      double error = 0, size = 0;
      for (size_t k = token; k < token + kWidth; ++k) {
        error += std::pow(found[k] - wanted[k], 2);
        size += std::pow(wanted[k], 2);
      }
      require(error < 1e-2 * size, context, "block");  // a flipped code stays under this
      equal += error < 1e-10 * size;
    }
    require(equal > 0.8 * kBatch * kCapacity, context, "share of equal tokens");
  }
}

}  // namespace
