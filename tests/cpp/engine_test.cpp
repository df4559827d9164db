// The drivers and cells together, against plain loops.

#include <cfenv>

#include "cpu/scratch.h"
#include "scalar_model.h"

namespace onnxrnn::cpu {
namespace {

// One frame; odd sizes; a long row; a sweep; several chunks; several batches; passes over the
// depth; no input; tiny layers.
std::vector<Shape> shapes() {
  return shapes_of({{1, 1, 1, 1},
                    {1, 1, 37, 21},
                    {2, 7, 17, 33},
                    {45, 1, 5, 19},
                    {27, 1, 9, 150},
                    {10, 1, 2, 97},
                    {70, 11, 3, 9},
                    {3, 401, 2, 3},
                    {4, 13, 341, 5},
                    {3, 2, 0, 4},
                    {60, 3, 1, 8},
                    {50, 4, 20, 40},
                    {12, 2, 3, 13},
                    {12, 2, 0, 29}});
}

class Engine : public EachInstructionSet {
 protected:
  static Machine machine() { return {GetParam(), 1, run_in_turn}; }
};

TEST_P(Engine, ForwardMatchesTheEquations) {
  for (const Shape& shape : shapes()) {
    SCOPED_TRACE(shape);
    Sample<double> expected(shape);
    Sample<double> wide = expected;
    Sample<float> single(shape);
    run_scalar_model(expected);
    wide.run(machine(), false);
    single.run(machine(), false);
    expected.for_each_operand([&](int d, Operand operand) {
      expect_close(wide.values[d][operand], expected.values[d][operand], 1e-13, operand);
      expect_close(single.values[d][operand], expected.values[d][operand], 3e-6, operand);
    });
  }
}

// Moves all inputs along one random line, so that any wrong element of a gradient shows.
TEST_P(Engine, BackwardMatchesFiniteDifferencesOfTheEquations) {
  constexpr double kStep = 1e-6;
  for (const Shape& shape : shapes()) {
    SCOPED_TRACE(shape);
    Sample<double> wide(shape);
    Sample<double> ahead = wide;
    Sample<double> behind = wide;
    wide.run(machine(), true);
    std::mt19937 random(2);
    double slope = 0;
    wide.for_each_operand([&](int d, Operand operand) {
      if (operand >= kFirstOutput) return;
      const auto line = random_values<double>(std::ssize(wide.values[d][operand]), 1, random);
      for (size_t i = 0; i < line.size(); ++i) {
        ahead.values[d][operand][i] += kStep * line[i];
        behind.values[d][operand][i] -= kStep * line[i];
        slope += wide.gradients[d][operand][i] * line[i];
      }
    });
    run_scalar_model(ahead);
    run_scalar_model(behind);
    EXPECT_NEAR(slope, (ahead.loss() - behind.loss()) / (2 * kStep), 1e-6 * (1 + std::abs(slope)));

    Sample<float> single(shape);
    single.run(machine(), true);
    wide.for_each_operand([&](int d, Operand operand) {
      expect_close(single.gradients[d][operand], wide.gradients[d][operand], 1e-5, operand);
    });
  }
}

TEST_P(Engine, IgnoresAndRestoresTheCallersRoundingMode) {
  const Shape shape{CellKind::Lstm, {5, 2, 9, 11, 11}, true};
  Sample<float> nearest(shape);
  Sample<float> upward(shape);
  nearest.run(machine(), false);
  std::fesetround(FE_UPWARD);
  upward.run(machine(), false);
  const volatile float tiny = 1e-30F;
  const volatile float sum = 1 + tiny;
  const volatile float denormal = tiny * 1e-10F;
  std::fesetround(FE_TONEAREST);
  EXPECT_GT(sum, 1);
  EXPECT_GT(denormal, 0);
  EXPECT_EQ(upward.values, nearest.values);
}

ON_EACH_INSTRUCTION_SET(Engine);

TEST(Scratch, KeepsABoundedAmount) {
  Scratch().take<char>({kMaxKeptScratch + 1});
  EXPECT_LE(Scratch::kept_bytes(), kMaxKeptScratch);
}

TEST(Scratch, RefusesASizeThatOverflows) {
  EXPECT_THROW(Scratch().take<double>({int64_t{1} << 40, int64_t{1} << 40}), std::bad_alloc);
}

}  // namespace
}  // namespace onnxrnn::cpu
