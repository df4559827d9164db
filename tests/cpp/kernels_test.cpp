// Each kernel alone, on buffers of the exact size.

#include <bit>
#include <cmath>
#include <limits>

#include "support.h"

namespace onnxrnn::cpu {
namespace {

class Kernel : public EachInstructionSet {
 protected:
  static const Kernels<float>& kernels() { return GetParam()->single; }
  static int64_t whole_vectors(int64_t size) {
    return (size + kernels().lanes - 1) / kernels().lanes * kernels().lanes;
  }

  static Transfer<float> one_row(View view, int64_t columns, float* buffer) {
    static constexpr Row kRow{0, 1};
    return {view, &kRow, 1, 0, false, columns, buffer, 0, kernels().lanes};
  }

  // An activation's values, or its slopes, through the simplest cell.
  static std::vector<float> activate(ActivationKind kind, std::vector<float> x, bool slopes) {
    const int64_t count = std::ssize(x);
    const int64_t width = whole_vectors(count);
    x.resize(width);
    std::vector<float> zeros(width);
    std::vector<float> ones(width, 1);
    std::vector<float> y(width);
    std::vector<float> records(2 * width);
    CellOptions<float> options{};
    options.functions[0] = {kind, 0.75F, 0.5F};
    Step<float> step{};
    step.options = &options;
    step.rows = 1;
    step.end_unit = count;
    step.width = width;
    step.group = kernels().lanes;
    step.constants = step.products = zeros.data();
    step.inputs = x.data();
    step.records = records.data();
    step.planes = {ones.data(), y.data()};
    const CellKernels<float>& cell = kernels().cells[static_cast<int>(CellKind::Rnn)];
    cell.forward[0](step);
    step.planes = {ones.data(), zeros.data()};
    step.slots = y.data();
    if (slopes) cell.backward[0](step);
    y.resize(count);
    return y;
  }
};

double exact(ActivationKind kind, double x) {
  const std::array<double, 11> values{1 / (1 + std::exp(-x)),
                                      std::tanh(x),
                                      std::max(x, 0.0),
                                      0.75 * x + 0.5,
                                      x < 0 ? 0.75 * x : x,
                                      x < 0.75 ? 0 : x,
                                      0.75 * std::tanh(0.5 * x),
                                      std::clamp(0.75 * x + 0.5, 0.0, 1.0),
                                      x < 0 ? 0.75 * std::expm1(x) : x,
                                      x / (1 + std::abs(x)),
                                      std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x)))};
  return values[static_cast<int>(kind)];
}

TEST_P(Kernel, ActivationsAreAccurateFromTinyToHuge) {
  std::vector<float> x;
  for (int i = -4000; i < 1200; ++i) {
    x.push_back(std::exp(static_cast<float>(i) / 100));
    x.push_back(-x.back());
  }
  for (int index = 0; index < 11; ++index) {
    const auto kind = static_cast<ActivationKind>(index);
    const bool cancels = kind == ActivationKind::Affine || kind == ActivationKind::HardSigmoid;
    const auto y = activate(kind, x, false);
    const auto slopes = activate(kind, x, true);
    for (size_t i = 0; i < x.size(); ++i) {
      const double value = exact(kind, x[i]);
      ASSERT_NEAR(y[i], value, 5e-7 * std::abs(value) + (cancels ? 1e-7 : 1e-37))
          << "activation " << index << " at " << x[i];
      if (std::abs(x[i]) < 1e-4) continue;  // too near a corner for a difference
      const double slope = (exact(kind, x[i] + 1e-5) - exact(kind, x[i] - 1e-5)) / 2e-5;
      ASSERT_NEAR(slopes[i], slope, 2e-6) << "activation " << index << " at " << x[i];
    }
    EXPECT_TRUE(std::isnan(activate(kind, {NAN}, false)[0])) << "activation " << index;
  }
}

double dot_of(const float* a, const float* b, int64_t depth) {
  double sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += static_cast<double>(a[k]) * b[k];
  return sum;
}

TEST_P(Kernel, BothProductsAreRightForEveryTileAndEdge) {
  const int64_t lanes = kernels().lanes;
  std::mt19937 random(3);
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
    for (int64_t units = 1; units < 10 * lanes; units += lanes - 1) {
      for (const int64_t depth : {int64_t{1}, lanes, 3 * lanes + 1, int64_t{331}}) {
        SCOPED_TRACE(testing::Message() << rows << " by " << units << " by " << depth);
        const int64_t padded = whole_vectors(units);
        const bool last_first = units % 2 == 0;
        const auto a = random_values<float>(rows * depth, 1, random);
        auto w = random_values<float>(units * depth, 0.1, random);
        std::vector<float> panels(padded * depth);
        std::vector<float> packed(rows * units, 1);
        std::vector<float> dotted(rows * padded);
        kernels().pack(
            {view_of(w, 0, 1, depth), depth, units, panels.data(), depth * lanes, lanes});
        kernels().multiply({a.data(), depth, panels.data(), depth * lanes, packed.data(), units,
                            rows, units, depth, true, last_first});
        if (depth >= lanes) {
          kernels().dot({a.data(), depth, view_of(w, 0, depth), dotted.data(), padded, lanes, rows,
                         units, depth, last_first});
        }
        for (int64_t i = 0; i < rows * units; ++i) {
          const double sum = dot_of(&a[i / units * depth], &w[i % units * depth], depth);
          ASSERT_NEAR(packed[i], 1 + sum, 1e-5);
          if (depth < lanes) continue;
          ASSERT_NEAR(dotted[i / units * padded + i % units], sum, 1e-5);
        }
      }
    }
  }
}

TEST_P(Kernel, PackingTakesAnyStrides) {
  const int64_t lanes = kernels().lanes;
  constexpr int64_t kDepth = 19;
  constexpr int64_t kWidth = 21;
  std::mt19937 random(4);
  for (const auto [row, column] :
       {std::array<int64_t, 2>{kWidth, 1}, {1, kDepth}, {50, 2}, {0, 0}}) {
    auto source = random_values<float>((kDepth - 1) * row + (kWidth - 1) * column + 1, 1, random);
    std::vector<float> panels(whole_vectors(kWidth) * kDepth, NAN);
    kernels().pack(
        {view_of(source, 0, row, column), kDepth, kWidth, panels.data(), kDepth * lanes, lanes});
    for (int64_t k = 0; k < kDepth; ++k) {
      for (int64_t j = 0; j < whole_vectors(kWidth); ++j) {
        ASSERT_EQ(panels[(j / lanes * kDepth + k) * lanes + j % lanes],
                  j < kWidth ? source[k * row + j * column] : 0);
      }
    }
  }
}

float half_value(uint16_t bits, ElementType type) {
  if (type == ElementType::BFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float value =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) value = fraction == 0 ? INFINITY : NAN;
  return bits >= 0x8000 ? -value : value;
}

TEST_P(Kernel, HalfTypesWidenExactlyAndRoundToNearestEven) {
  constexpr int64_t kCount = 65535;  // not a whole number of vectors
  for (const ElementType type : {ElementType::Float16, ElementType::BFloat16}) {
    std::vector<uint16_t> halves(kCount);
    for (int64_t i = 0; i < kCount; ++i) halves[i] = static_cast<uint16_t>(i);
    std::vector<float> floats(whole_vectors(kCount));
    const Transfer<float> transfer = one_row({halves.data(), type, 0, 0, 1}, kCount, floats.data());
    kernels().load(transfer);
    for (int64_t i = 0; i < kCount; ++i) {
      const float value = half_value(static_cast<uint16_t>(i), type);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(floats[i]) : floats[i] == value) << i;
    }

    const std::vector<float> values = floats;
    const auto has_gap = [&](int64_t i) { return std::isfinite(values[i + 1]) && i != 0x7fff; };
    for (const float share : {0.0F, 0.25F, 0.5F, 0.75F}) {
      for (int64_t i = 0; i + 1 < kCount; ++i) {
        floats[i] = has_gap(i) ? values[i] + share * (values[i + 1] - values[i]) : values[i];
      }
      kernels().store(transfer);
      for (int64_t i = 0; i + 1 < kCount; ++i) {
        const bool up = has_gap(i) && (share > 0.5F || (share == 0.5F && i % 2 == 1));
        const float rounded = half_value(halves[i], type);
        ASSERT_TRUE(std::isnan(values[i]) ? std::isnan(rounded) : rounded == values[up ? i + 1 : i])
            << i << " and " << share;
      }
    }
    floats[0] = std::numeric_limits<float>::max();
    kernels().store(transfer);
    EXPECT_EQ(half_value(halves[0], type), INFINITY);
  }
}

ON_EACH_INSTRUCTION_SET(Kernel);

}  // namespace
}  // namespace onnxrnn::cpu
