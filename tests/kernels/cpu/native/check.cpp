// Runs every compiled path against scalar arithmetic, without Python, so that it can run under
// an emulator or a sanitizer. Every buffer has its exact size. Prints the paths that passed.
#include "check_decoder.h"
#include "check_groups.h"
#include "support.h"

namespace {

void check_sums(const Context& context, Layout layout, int bits, int m, int n, int k, bool extreme,
                bool mostly_small = false) {
  const Packed packed(layout, n, k, extreme);
  const int limit = 1 << (bits - 1);
  std::vector<int8_t> codes(size_t(m) * k);
  for (size_t i = 0; i < codes.size(); ++i) {
    codes[i] = int8_t(!extreme ? draw(-limit, limit - 1) : i / k % 2 ? limit - 1 : -limit);
    if (mostly_small && draw(0, 15)) codes[i] /= 4;
  }
  std::vector<int32_t> sums(size_t(m) * n);
  const Output output = {sums.data(), Dtype::int32, nullptr, Dtype::float32};
  require(matmul(context, {codes.data(), nullptr, m, bits}, packed.weight, output) == Status::ok,
          context, "status");
  for (int token = 0; token < m; ++token) {
    for (int row = 0; row < n; ++row) {
      int64_t sum = 0;
      for (int i = 0; i < k; ++i) sum += codes[size_t(token) * k + i] * packed.integers[size_t(row) * k + i];
      require(sum == sums[size_t(token) * n + row], context, "sum");
    }
  }
}

void check_layer(const Context& context, Layout layout, int bits, int rows, int columns) {
  const int m = 3, n = 21, k = rows * columns, width = k - 1, high = (1 << (bits - 1)) - 1;
  const auto x = noise(m * width), shift = noise(width), scale = noise(width), bias = noise(n);
  const auto left = noise(rows * rows), right = noise(columns * columns);
  const Rule rule = {width, rows, columns, bits, 1, shift.data(), scale.data(),
                     left.data(), right.data(), nullptr, nullptr};
  const Input input = {x.data(), Dtype::float32, m};
  const Packed packed(layout, n, k, false);
  std::vector<int8_t> codes(m * k);
  std::vector<float> steps(m), y(m * n);
  quantize(context, input, rule, {}, {codes.data(), steps.data(), m, bits});
  linear(context, input, rule, packed.weight, {y.data(), Dtype::float32, bias.data(), Dtype::float32});
  for (int token = 0; token < m; ++token) {
    int largest = 0;
    for (int out = 0; out < k; ++out) {
      double z = 0;
      for (int in = 0; in < width; ++in) {
        z += double(x[token * width + in] - shift[in]) * scale[in] *
             left[in / columns * rows + out / columns] * right[in % columns * columns + out % columns];
      }
      require(std::abs(z / steps[token] - codes[token * k + out]) < 0.501, context, "code");
      largest = std::max(largest, std::abs(codes[token * k + out]));
    }
    require(largest == high, context, "scale");
    for (int row = 0; row < n; ++row) {
      double sum = 0;
      for (int i = 0; i < k; ++i) sum += codes[token * k + i] * packed.integers[row * k + i];
      const double wanted = sum * steps[token] + bias[row];
      require(std::abs(y[token * n + row] - wanted) <= 1e-5 * (1 + std::abs(wanted)), context, "output");
    }
  }
}

// One team quantizes, multiplies, and feeds the result to the layer again, all in one workspace.
void check_chain(const Context& context, Layout layout, int bits, int m, int k) {
  const Packed packed(layout, k, k, false);
  const Rule rule = {k, 1, k, bits, 1, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr};
  const auto x = noise(m * k);
  std::vector<float> middle(m * k), wanted(m * k), found(m * k), steps(m);
  std::vector<int8_t> bytes(m * k);
  const auto input = [&](const std::vector<float>& from) { return Input{from.data(), Dtype::float32, m}; };
  const auto output = [](std::vector<float>& to) { return Output{to.data(), Dtype::float32, nullptr, Dtype::float32}; };
  const Context alone = {context.kernels, {}, 1};
  linear(alone, input(x), rule, packed.weight, output(middle));
  linear(alone, input(middle), rule, packed.weight, output(wanted));
  middle.assign(m * k, 0);

  const int size = context.threads;
  WorkspaceMemory memory;
  const Workspace workspace(memory.reserve(
      std::max(quantize_bytes(size, rule), matmul_bytes(*context.kernels, size, m, bits, packed.weight))));
  const Codes codes = {bytes.data(), steps.data(), m, bits};
  const Status status = Team::run(context, size, [&](Team& team) {
    quantize_stage(team, workspace, input(x), rule, {}, codes);
    team.wait();
    matmul_stage(team, workspace, codes, packed.weight, output(middle));
    team.wait();
    linear_stage(team, workspace, input(middle), rule, {}, packed.weight, output(found));
  });
  require(status == Status::ok && found == wanted, context, "chain");
}

}  // namespace

int main() {
  for (const IsaKernels* path : {kPortable, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kAvx512Winograd, kNeonDot}) {
    if (!path) continue;
    const Context context = {path, {run_team, wait_for_team}, 3};
    for (Layout layout : {Layout::int4pack, Layout::int8, Layout::marlin, Layout::marlin_grouped}) {
      for (int bits : {4, 8}) {
        for (int i = 0; i < 12; ++i) {
          check_sums(context, layout, bits, draw(1, 20), draw(1, 150), draw(1, 500), false);
        }
        check_sums(context, layout, bits, 131, 70, 96, false);
        for (int m : {1, 3, 65}) check_sums(context, layout, bits, m, 66, 4296, false);
        for (bool extreme : {false, true}) check_sums(context, layout, bits, 65, 66, 2100, extreme, true);
        for (int m : {5, 9, 23}) check_sums(context, layout, bits, m, 83, 2368, false, true);  // strips
        for (int m : {1, 2, 6, 64}) check_sums(context, layout, bits, m, 3, 65536, true);
        for (int columns : {3, 24, 37}) check_layer(context, layout, bits, draw(1, 9), columns);
        for (int m : {1, 43}) check_chain(context, layout, bits, m, 200);
        for (int m : {5, 8}) check_chain(context, layout, bits, m, 192);
      }
    }
    check_groups(context);
    check_decoder(context);
    std::puts(path->name);
  }
}
