// Each instruction set's int8 product against integer arithmetic.

#include <cmath>

#include "cpu/stored_panel.h"
#include "support.h"

namespace onnxrnn::cpu {

namespace emulated_vnni {
extern const Int8Kernels kInt8;
}

namespace {

std::vector<const Int8Kernels*> int8_kernels() {
  std::vector<const Int8Kernels*> all;
  for (const KernelSet* set : kernels_under_test()) all.push_back(set->int8);
#ifdef ONNXRNN_TEST_VNNI
  if (all.size() > 1) all.push_back(&emulated_vnni::kInt8);
#endif
  for (const InstructionSet limit : {InstructionSet::Avx2, InstructionSet::Avx512}) {
    const Int8Kernels* const best = best_kernels(limit).int8;
    if (std::ranges::count(all, best) == 0) all.push_back(best);
  }
  return all;
}

class Int8 : public testing::TestWithParam<const Int8Kernels*> {
 protected:
  // `weight(k, column)` gives a byte, from which `zero` is taken. All the scales are 1.
  template <class Weight>
  static std::vector<float> multiply(const std::vector<float>& a, int64_t rows, int64_t panels,
                                     float zero, const Weight& weight) {
    const int64_t depth = std::ssize(a) / rows;
    const int64_t stride = panel_stride(depth, ElementType::Int8);
    const int64_t columns = panels * kStoredWidth;
    const Grid grid{1, zero};
    std::vector<std::byte> bytes(panels * stride);
    StoredPanel panel(depth, ElementType::Int8);
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t lane = column % kStoredWidth;
      for (int64_t k = 0; k < depth; ++k)
        panel.at(k, lane) = static_cast<float>(weight(k, column)) - zero;
      panel.set_grid(lane, grid);
      if (lane + 1 == kStoredWidth)
        panel.write(best_kernels(), &bytes[column / kStoredWidth * stride]);
    }
    std::vector<float> quantised(rows * quantised_row(depth), NAN);
    std::vector<float> c(rows * columns, NAN);
    GetParam()->quantise(a.data(), depth, rows, depth, quantised.data());
    GetParam()->multiply({quantised.data(), quantised_row(depth), bytes.data(), stride, c.data(),
                          columns, rows, columns, depth, false, rows % 2 == 0});
    return c;
  }
};

// A row of integers that spans 255 is its own quantisation, and floats hold these sums exactly.
TEST_P(Int8, EveryTileGivesTheExactSums) {
  std::mt19937 random(1);
  for (int64_t rows = 1; rows <= 20; ++rows) {
    for (int64_t panels = 1; panels <= (rows == 1 ? 17 : 7); ++panels) {
      const int64_t depth = 2 + static_cast<int64_t>(random() % 130);
      const int zero = static_cast<int>(random() % 256) - 128;
      std::vector<float> a(rows * depth);
      for (int64_t row = 0; row < rows; ++row) {
        const auto low = -static_cast<float>(random() % 256);
        for (int64_t k = 0; k < depth; ++k) {
          a[row * depth + k] = low + static_cast<float>(k < 2 ? 255 * k : random() % 256);
        }
      }
      std::vector<int8_t> weights(depth * panels * kStoredWidth);
      for (int8_t& each : weights) each = static_cast<int8_t>(random());
      const auto weight = [&](int64_t k, int64_t column) { return weights[column * depth + k]; };
      const auto c = multiply(a, rows, panels, static_cast<float>(zero), weight);
      for (int64_t i = 0; i < std::ssize(c); ++i) {
        const auto [row, column] = std::div(i, panels * kStoredWidth);
        int64_t sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += static_cast<int64_t>(a[row * depth + k]) * (weight(k, column) - zero);
        }
        ASSERT_EQ(c[i], static_cast<float>(sum)) << rows << " x " << panels << " at " << i;
      }
    }
  }
}

TEST_P(Int8, TheLargestSumsNeitherSaturateNorOverflow) {
  const int64_t depth = most_depth(ElementType::Int8);
  std::vector<float> a(depth, 255);
  a.resize(2 * depth, -255);
  for (const int zero : {-128, 0, 127}) {
    const auto weight = [](int64_t, int64_t column) { return column % 2 == 0 ? -128 : 127; };
    const auto c = multiply(a, 2, 1, static_cast<float>(zero), weight);
    for (int64_t i = 0; i < std::ssize(c); ++i) {
      const int64_t sum = (i < kStoredWidth ? 255 : -255) * depth * (weight(0, i) - zero);
      ASSERT_EQ(c[i], static_cast<float>(sum)) << zero << " at " << i;
    }
  }
}

TEST_P(Int8, RowsOfAnyMagnitudeStayApart) {
  constexpr int64_t kDepth = 21;
  const std::array<float, 8> firsts{0, 1e-39F, 3e38F, -1e-30F, NAN, INFINITY, -INFINITY, 2};
  std::vector<float> a(firsts.size() * kDepth);
  for (size_t row = 0; row < firsts.size(); ++row) a[row * kDepth + kDepth - 1] = firsts[row];
  a[2 * kDepth] = -3e38F;
  const auto c =
      multiply(a, firsts.size(), 1, 0, [](int64_t k, int64_t) { return k == kDepth - 1 ? 1 : 0; });
  for (size_t row = 0; row < firsts.size(); ++row) {
    const float got = c[row * kStoredWidth];
    if (std::isfinite(firsts[row])) {
      EXPECT_NEAR(got, firsts[row], std::abs(firsts[row]) / 200 + 1e-38) << row;
    } else {
      EXPECT_TRUE(std::isnan(got)) << row;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Int8, testing::ValuesIn(int8_kernels()),
                         [](const auto& kernels) { return std::string(kernels.param->name); });

}  // namespace
}  // namespace onnxrnn::cpu
