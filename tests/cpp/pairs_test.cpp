// The products in bfloat16: the processor's own where it has them, and an emulation.

#include <bit>

#include "cpu/range.h"
#include "scalar_model.h"

namespace onnxrnn::cpu {

namespace emulated_bfloat16 {
extern const PairKernels kPairs;
}
namespace wide_bfloat16 {
extern const PairKernels kPairs;
}

namespace {

std::vector<KernelSet> sets_with_pairs() {
  std::vector<KernelSet> sets{*runnable_kernels()[0]};
  sets[0].pairs = &emulated_bfloat16::kPairs;
#ifdef ONNXRNN_EMULATED_KERNELS
  sets.emplace_back(emulated::kKernels).pairs = &wide_bfloat16::kPairs;
#endif
  if (best_kernels().pairs != nullptr) sets.push_back(best_kernels());
  return sets;
}

using Pairs = testing::TestWithParam<KernelSet>;

// To 8 significant bits.
double nearest_bfloat16(float value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
}

// These products serve only calls whose operands are bfloat16.
template <class T>
Sample<T> sample_in_bfloat16(const Shape& shape) {
  Sample<T> sample(shape);
  sample.for_each_operand([&](int direction, Operand operand) {
    for (T& value : sample.values[direction][operand]) {
      value = static_cast<T>(nearest_bfloat16(static_cast<float>(value)));
    }
  });
  return sample;
}

TEST_P(Pairs, EveryTileSumsTheRoundedTerms) {
  const PairKernels& pairs = *GetParam().pairs;
  const int64_t lanes = GetParam().single.lanes;
  std::mt19937 random(1);
  for (int64_t rows = 1; rows <= 18; ++rows) {
    for (int64_t panels = 1; panels <= 9; ++panels) {
      const int64_t depth = 1 + static_cast<int64_t>(random() % (panels == 4 ? 1500 : 70));
      const int64_t columns = panels * lanes;
      std::vector<float> a = random_values<float>(rows * depth, 1, random);
      // With a second term of 0, a pair has the bits of a denormal float.
      for (size_t i = 0; i < a.size(); i += 3) a[i] = 0;
      const std::vector<float> b = random_values<float>(depth * columns, 1, random);
      const int64_t row = (depth + lanes - 1) / lanes * lanes / 2;
      std::vector<float> rounded_a(rows * row, NAN);
      std::vector<float> rounded_b = b;
      std::vector<float> c(rows * columns, 1);
      pairs.round_rows({a.data(), depth, 1}, {rounded_a.data(), row, 1}, rows, depth);
      pairs.round_panels(rounded_b.data(), depth * lanes, panels, depth);
      pairs.multiply({rounded_a.data(), row, rounded_b.data(), depth * lanes, c.data(), columns,
                      rows, columns, depth, /*accumulate=*/true});
      for (int64_t i = 0; i < std::ssize(c); ++i) {
        const auto [r, column] = std::div(i, columns);
        double sum = 1;
        for (int64_t k = 0; k < depth; ++k) {
          sum += nearest_bfloat16(a[r * depth + k]) *
                 nearest_bfloat16(b[(column / lanes * depth + k) * lanes + column % lanes]);
        }
        ASSERT_NEAR(c[i], sum, 1e-4) << rows << " x " << panels << " x " << depth << " at " << i;
      }
    }
  }
}

TEST_P(Pairs, EveryDotProductSumsTheRoundedTerms) {
  const PairKernels& pairs = *GetParam().pairs;
  const int64_t lanes = GetParam().single.lanes;
  std::mt19937 random(1);
  for (int64_t rows = 1; rows <= 13; ++rows) {
    for (int64_t depth = 2 * lanes; depth <= 8 * lanes + 1; ++depth) {
      const int64_t units = 1 + static_cast<int64_t>(random() % 40);
      const int64_t columns = round_up(units, lanes);
      const std::vector<float> a = random_values<float>(rows * depth, 1, random);
      const std::vector<float> w = random_values<float>(units * depth, 1, random);
      std::vector<uint16_t> halves(w.size());
      std::ranges::transform(w, halves.begin(), [](float value) {
        return std::bit_cast<uint32_t>(static_cast<float>(nearest_bfloat16(value))) >> 16;
      });
      const int64_t row = round_up(depth, lanes) / 2;
      std::vector<float> rounded_a(rows * row, NAN);
      std::vector<float> c(rows * columns, NAN);
      pairs.round_rows({a.data(), depth, 1}, {rounded_a.data(), row, 1}, rows, depth);
      pairs.dot({rounded_a.data(), row, View{halves.data(), ElementType::BFloat16, 0, depth, 1},
                 c.data(), columns, lanes, rows, units, depth});
      for (int64_t i = 0; i < rows * units; ++i) {
        const auto [r, unit] = std::div(i, units);
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += nearest_bfloat16(a[r * depth + k]) * nearest_bfloat16(w[unit * depth + k]);
        }
        ASSERT_NEAR(c[r * columns + unit], sum, 1e-4) << rows << " x " << units << " x " << depth;
      }
    }
  }
}

TEST_P(Pairs, LayersAreNearTheExactOnesWithAnyThreads) {
  for (const Shape& shape : shapes_of(
           {{5, 4, 7, 33}, {1, 50, 37, 32}, {40, 11, 20, 49}, {3, 201, 0, 35}, {9, 24, 50, 130}})) {
    SCOPED_TRACE(shape);
    Sample<double> exact = sample_in_bfloat16<double>(shape);
    Sample<float> rounded = sample_in_bfloat16<float>(shape);
    Sample<float> threaded = rounded;
    exact.run({runnable_kernels().back(), 1, run_in_turn}, true);
    rounded.run({&GetParam(), 1, run_in_turn}, true);
    threaded.run({&GetParam(), 3, run_in_turn}, true);
    exact.for_each_operand([&](int d, Operand operand) {
      expect_close(rounded.values[d][operand], exact.values[d][operand], 1e-2, operand);
      expect_close(rounded.gradients[d][operand], exact.gradients[d][operand], 1e-2, operand);
    });
    EXPECT_EQ(threaded.values, rounded.values);
    EXPECT_EQ(threaded.gradients, rounded.gradients);
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Pairs, testing::ValuesIn(sets_with_pairs()),
                         [](const auto& set) { return std::string(set.param.name); });

}  // namespace
}  // namespace onnxrnn::cpu
