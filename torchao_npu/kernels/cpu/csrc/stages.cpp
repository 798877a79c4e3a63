#include "stages.h"

#include <numeric>

namespace tn {
namespace {

constexpr int64_t kParallelProducts = 1 << 16;
constexpr int64_t kParallelCodes = 1 << 13;
// With more outliers than this, widened operands are faster.
constexpr int64_t kCodesPerOutlier = 48;

// Each member's room for one token.
struct TokenBuffers {
  Items floats, codes;

  TokenBuffers(Workspace& workspace, int team_size, int64_t width)
      : floats(workspace.take(team_size, 2 * round_up(width, kTokenPadding) * sizeof(float))),
        codes(workspace.take(team_size, width)) {}
};

// What a product needs besides its arranged tokens.
struct MatmulBuffers {
  TokenBuffers token;
  Items scratch;
  int64_t groups;  // of a token
  float* scales;   // of tokens that are quantized on the way

  MatmulBuffers(Workspace& workspace, int team_size, int64_t tokens, const Weight& weight)
      : token(workspace, team_size, weight.width),
        scratch(workspace.take(team_size, sizeof(Scratch))),
        groups(scale_count(weight.token_groups, weight.width)),
        scales(workspace.take(1, tokens * groups * sizeof(float)).at<float>()) {}
};

// Calls work(token, floats, codes) for this member's tokens, with its buffers.
template <class Work>
void for_each_token(Team& team, const TokenBuffers& buffers, int64_t tokens, int64_t width, Work work) {
  const int64_t shortest = quantizing_pays_a_team(tokens, width) ? 1 : tokens;
  team.share(tokens, shortest, [&](Range range) {
    for (int64_t token = range.begin; token < range.end; ++token) {
      work(token, buffers.floats.at<float>(team.member()), buffers.codes.at<int8_t>(team.member()));
    }
  });
}

// The weights that meet the same tokens.
struct Projections {
  const Projection* at;
  int count;
};

void multiply(Team& team, const Tokens& tokens, Projections projections, Scratch& scratch) {
  const IsaKernels& kernels = team.kernels();
  const Multiply kernel = tokens.order == TokenOrder::strips ? kernels.multiply_strips : kernels.multiply;
  // A unit of work is a band of rows by a batch of tokens; neighbours share their tokens.
  const bool whole_blocks = is_marlin(projections.at->weight.layout) || is_interleaved(tokens);
  const int64_t band = whole_blocks ? kBlockRows : 16;
  int64_t starts[kMostJoined + 1] = {};  // of each weight's bands
  for (int i = 0; i < projections.count; ++i) {
    starts[i + 1] = starts[i] + ceil_div(projections.at[i].weight.out_features, band);
  }
  const int64_t bands = starts[projections.count];
  const int64_t batch = kBlockTokenRows / tokens.parts, units = bands * ceil_div(tokens.count, batch);
  // A few tokens are bound by memory, which delivers long runs of rows fastest.
  const int64_t preferred = (tokens.count <= 4 ? 1024 : kBlockRows) / band;
  const int64_t shortest = std::min(preferred, ceil_div(units, team.size()));
  team.share(units, shortest, [&](Range range) {
    for (int64_t unit = range.begin; unit < range.end;) {
      const int64_t token = unit / bands * batch, place = unit % bands;
      int which = 0;
      while (place >= starts[which + 1]) ++which;
      const Projection& projection = projections.at[which];
      const int64_t first = place - starts[which], count = std::min(range.end - unit, starts[which + 1] - place);
      const Range rows = {first * band, std::min((first + count) * band, projection.weight.out_features)};
      for (int64_t row = rows.begin; row < std::min(rows.end, rows.begin + 2048); row += 16) {
        prefetch<2>(projection.weight.scale, 4 * row);
        if (projection.weight.bias_correction) prefetch<2>(projection.weight.bias_correction, 4 * row);
      }
      kernel({tokens, projection.weight, projection.output}, {token, std::min(token + batch, tokens.count)}, rows,
             scratch);
      unit += count;
    }
  });
}

bool panels_pay(const Weight& weight, int64_t tokens, const IsaKernels& kernels) {
  const int lanes = kernels.lanes;
  if (has_groups(weight)) return group_panels_pay(tokens, lanes);
  // Row-wise tiles spend long adding up the lanes of short rows.
  if (weight.width <= 2048) return tokens >= lanes;
  // Otherwise the gain is small, and idle lanes would undo it.
  if (tokens != lanes) return tokens >= 4 * lanes || tokens % lanes == 0;
  // One vector of tokens pays only for rows that are slow to read in place.
  return is_marlin(weight.layout) || (has_byte_weights(weight.layout) && kernels.narrow_sums);
}

bool strips_pay(const Weight& weight, int64_t tokens, const IsaKernels& kernels) {
  if (!kernels.multiply_strips || is_marlin(weight.layout) || has_groups(weight)) return false;
  const int64_t step = 8 * kernels.lanes;
  if (weight.width % step != 0) return false;
  // Row-wise tiles are faster for fewer tokens, and panels for more. Against int8 weights, the tiles split each token
  // in two, so strips win sooner.
  return tokens >= (has_byte_weights(weight.layout) ? 4 : 6) && tokens < 4 * kernels.lanes;
}

TokenOrder best_order(const IsaKernels& kernels, const Weight& weight, int64_t tokens, Summing summing) {
  const Summing of_strips = has_byte_weights(weight.layout) ? Summing::paired : Summing::plain;
  if (summing == of_strips && strips_pay(weight, tokens, kernels)) return TokenOrder::strips;
  return panels_pay(weight, tokens, kernels) ? TokenOrder::lanes : TokenOrder::rows;
}

Summing first_choice(const IsaKernels& kernels, const Weight& weight, int bits, int64_t tokens) {
  // One vector of tokens is bound by its loads, not by its multiplications.
  const bool has_nibbles = bits == 4 && weight.layout == Layout::int4pack && !has_groups(weight);
  if (kernels.winograd && has_nibbles && tokens > kernels.lanes && panels_pay(weight, tokens, kernels)) {
    return Summing::winograd;
  }
  if (!kernels.narrow_sums || bits == 4 || !has_byte_weights(weight.layout)) return Summing::plain;
  const bool is_interleaving = strips_pay(weight, tokens, kernels) || panels_pay(weight, tokens, kernels);
  return is_interleaving ? Summing::paired : Summing::split;
}

// For tokens that have too many outliers to be paired.
Summing second_choice(const IsaKernels& kernels, const Weight& weight, int64_t tokens) {
  return panels_pay(weight, tokens, kernels) ? Summing::widened : Summing::split;
}

bool few_outliers(const Tokens& tokens, int64_t width) {
  const int32_t *first = tokens.outliers.counts, *last = first + tokens.outliers.lists;
  return *std::max_element(first, last) <= tokens.outliers.capacity &&
         std::accumulate(first, last, int64_t{0}) <= tokens.count * width / kCodesPerOutlier;
}

Outliers take_outlier_lists(Workspace& workspace, int64_t tokens, int64_t width) {
  Outliers outliers = {};
  outliers.lists_per_batch = ceil_div(width, kOutlierColumns);
  outliers.lists = ceil_div(tokens, kBlockTokenRows) * outliers.lists_per_batch;
  // Some columns have more than their share.
  outliers.capacity = 3 * std::min(tokens, kBlockTokenRows) * kOutlierColumns / kCodesPerOutlier;
  outliers.counts = workspace.take(1, outliers.lists * sizeof(int32_t)).at<int32_t>();
  outliers.codes = workspace.take(1, outliers.lists * outliers.capacity * sizeof(OutlierCode)).at<OutlierCode>();
  return outliers;
}

// Room for `count` tokens that are summed in this way. Their scales are still to be named.
Tokens take_tokens(Workspace& workspace, const IsaKernels& kernels, const Weight& weight, int64_t count, int bits,
                   Summing summing, TokenOrder order) {
  Tokens tokens = {};
  tokens.count = count;
  tokens.bits = bits;
  tokens.summing = summing;
  tokens.parts = summing == Summing::split ? 2 : 1;
  tokens.order = order;
  // An odd number of cache lines keeps the token rows of a tile out of each other's cache sets.
  const int64_t code_bytes = summing == Summing::widened ? 2 : 1;
  tokens.token_row_bytes = round_up(weight.width, kTokenPadding) * code_bytes + kCacheLine;
  if (has_groups(weight)) {
    const int64_t bytes = grouped_token_bytes(weight, bits, kernels.narrow_sums, is_interleaved(tokens));
    tokens.token_row_bytes = bytes + kCacheLine;
  }
  const int64_t token_rows = is_interleaved(tokens) ? round_up(count, kernels.lanes) : count * tokens.parts;
  tokens.token_rows = workspace.take(token_rows, tokens.token_row_bytes).at<int8_t>();
  tokens.excesses = workspace.take(1, count * sizeof(uint32_t)).at<uint32_t>();
  if (summing == Summing::paired) tokens.outliers = take_outlier_lists(workspace, count, weight.width);
  return tokens;
}

// Empties the lists of outliers, and the lanes of interleaved tokens' last vector that no token fills.
void clear_tokens(Team& team, const Tokens& tokens) {
  const int lanes = team.kernels().lanes;
  const bool has_idle_lanes = is_interleaved(tokens) && tokens.count % lanes != 0;
  if (!has_idle_lanes && !tokens.outliers.lists) return;
  team.share(1, 1, [&](Range) {
    std::fill_n(tokens.outliers.counts, tokens.outliers.lists, 0);
    if (!has_idle_lanes) return;
    int8_t* last_vector = tokens.token_rows + tokens.count / lanes * lanes * tokens.token_row_bytes;
    std::memset(last_vector, 0, lanes * tokens.token_row_bytes);
  });
  team.wait();
}

// The last step of interleaving, which needs all tokens of a vector.
void transpose_tokens(Team& team, const Tokens& tokens, int64_t width) {
  const int64_t lanes = team.kernels().lanes, vector_bytes = 4 * lanes;
  const int64_t code_bytes = tokens.summing == Summing::widened ? 2 : 1;
  const int64_t squares = round_up(width, 2 * vector_bytes) * code_bytes / vector_bytes;  // of a vector of tokens
  const int64_t all = squares * ceil_div(tokens.count, lanes);
  team.share(all, std::min(squares, ceil_div(all, team.size())), [&](Range range) {
    for (int64_t square = range.begin; square < range.end; ++square) {
      const int64_t row_offset = square / squares * tokens.token_row_bytes + square % squares * vector_bytes;
      team.kernels().transpose_square(tokens.token_rows + lanes * row_offset);
    }
  });
  team.wait();
}

// codes_of(token, floats, buffer) returns one token's codes, and sees that its scales are set.
template <class CodesOf>
void arrange_and_multiply(Team& team, const Workspace& workspace, const MatmulBuffers& buffers, int64_t count,
                          int bits, const void* scales, Projections projections, CodesOf codes_of) {
  const Weight& weight = projections.at->weight;  // the others take their tokens in the same order
  if (count == 0 || weight.out_features == 0) return;
  const IsaKernels& kernels = team.kernels();
  expect_weight(team, weight);
  const auto arranged = [&](Summing summing) {
    Workspace rest = workspace;
    const TokenOrder order = best_order(kernels, weight, count, summing);
    Tokens tokens = take_tokens(rest, kernels, weight, count, bits, summing, order);
    tokens.scales = scales;
    clear_tokens(team, tokens);
    for_each_token(team, buffers.token, count, weight.width, [&](int64_t token, float* floats, int8_t* buffer) {
      const int8_t* codes = codes_of(token, floats, buffer);
      const bool in_range = kernels.arrange(codes, weight, tokens, token, reinterpret_cast<int8_t*>(floats));
      if (!in_range) team.fail(Status::code_out_of_range);
    });
    team.wait();
    return tokens;
  };
  Tokens tokens = arranged(first_choice(kernels, weight, bits, count));
  if (team.failed()) return;
  if (tokens.summing == Summing::paired && !few_outliers(tokens, weight.width)) {
    team.wait();  // until every member has counted the outliers, which are about to be overwritten
    tokens = arranged(second_choice(kernels, weight, count));
  }
  if (tokens.order == TokenOrder::lanes && !has_groups(weight)) transpose_tokens(team, tokens, weight.width);
  multiply(team, tokens, projections, *buffers.scratch.at<Scratch>(team.member()));
}

}  // namespace

void expect_weight(Team& team, const Weight& weight) {
  const int64_t rows = is_marlin(weight.layout) ? ceil_div(weight.width, 16) : weight.out_features;
  team.expect(weight.qdata, rows * weight.row_bytes);
}

void quantize_stage(Team& team, Workspace workspace, const Input& input, const Rule& rule, const Norm& norm,
                    const Codes& codes) {
  const int64_t width = rule.rows * rule.columns;
  const TokenBuffers buffers(workspace, team.size(), width);
  for_each_token(team, buffers, input.tokens, width, [&](int64_t token, float* floats, int8_t*) {
    team.kernels().read_floats(input.data, input.dtype, token * rule.width, rule.width, floats);
    void* scales = static_cast<char*>(codes.scale) + 4 * token * scale_count(rule.groups, width);
    team.kernels().quantize(floats, rule, norm, codes.data + token * width, scales);
  });
}

void matmul_stage(Team& team, Workspace workspace, const Codes& codes, const Weight& weight, const Output& output) {
  const MatmulBuffers buffers(workspace, team.size(), codes.tokens, weight);
  const Projection projection = {weight, output};
  arrange_and_multiply(team, workspace, buffers, codes.tokens, codes.bits, codes.scale, {&projection, 1},
                       [&](int64_t token, float*, int8_t*) { return codes.data + token * weight.width; });
}

void linear_stage(Team& team, Workspace workspace, const Input& input, const Rule& rule, const Norm& norm,
                  const Weight& weight, const Output& output) {
  const auto read_token = [&](int64_t token, float* floats) {
    team.kernels().read_floats(input.data, input.dtype, token * rule.width, rule.width, floats);
  };
  const Projection projection = {weight, output};
  joined_stage(team, workspace, TokenSource(input.tokens, read_token), rule, norm, &projection, 1);
}

void joined_stage(Team& team, Workspace workspace, const TokenSource& source, const Rule& rule, const Norm& norm,
                  const Projection* projections, int count) {
  const MatmulBuffers buffers(workspace, team.size(), source.count, projections->weight);
  arrange_and_multiply(team, workspace, buffers, source.count, rule.bits, buffers.scales, {projections, count},
                       [&](int64_t token, float* floats, int8_t* codes) {
                         source.fill(token, floats);
                         team.kernels().quantize(floats, rule, norm, codes, buffers.scales + token * buffers.groups);
                         return codes;
                       });
}

void gathered_matmul_stage(Team& team, Workspace workspace, const Codes& codes, const int32_t* tokens, int64_t count,
                           const Projection& projection) {
  const int64_t width = projection.weight.width;
  const MatmulBuffers buffers(workspace, team.size(), count, projection.weight);
  arrange_and_multiply(team, workspace, buffers, count, codes.bits, buffers.scales, {&projection, 1},
                       [&](int64_t token, float*, int8_t*) {
                         team.kernels().read_floats(codes.scale, Dtype::float32, tokens[token] * buffers.groups,
                                                    buffers.groups, buffers.scales + token * buffers.groups);
                         return codes.data + tokens[token] * width;
                       });
}

int64_t quantize_bytes(int team_size, const Rule& rule) {
  Workspace counter;
  const TokenBuffers buffers(counter, team_size, rule.rows * rule.columns);
  return counter.bytes();
}

int64_t matmul_bytes(const IsaKernels& kernels, int team_size, int64_t tokens, int bits, const Weight& weight) {
  const auto bytes_for = [&](Summing summing) {
    Workspace counter;
    const MatmulBuffers buffers(counter, team_size, tokens, weight);
    take_tokens(counter, kernels, weight, tokens, bits, summing, best_order(kernels, weight, tokens, summing));
    return counter.bytes();
  };
  const Summing first = first_choice(kernels, weight, bits, tokens);
  if (first != Summing::paired) return bytes_for(first);
  return std::max(bytes_for(first), bytes_for(second_choice(kernels, weight, tokens)));
}

int64_t most_matmul_bytes(const IsaKernels& kernels, int team_size, int64_t tokens, const Weight& weight) {
  Workspace counter;
  const MatmulBuffers buffers(counter, team_size, tokens, weight);
  // Tokens that are not interleaved, and split where they can be, take more than any other way of summing.
  const Summing summing = has_groups(weight) ? Summing::plain : Summing::split;
  take_tokens(counter, kernels, weight, round_up(tokens, kernels.lanes), 8, summing, TokenOrder::rows);
  return counter.bytes();
}

bool quantizing_pays_a_team(int64_t tokens, int64_t width) {
  return tokens > 1 && tokens * width >= kParallelCodes;
}

bool multiplying_pays_a_team(int64_t tokens, const Weight& weight) {
  return tokens * weight.out_features >= kParallelProducts / weight.width ||
         quantizing_pays_a_team(tokens, weight.width);
}

}  // namespace tn
