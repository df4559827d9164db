// Convolutions against their definition, on buffers of exactly the right size.

#include <cmath>

#include "core/error.h"
#include "cpu/packed.h"
#include "feedforward/layer.h"
#include "support.h"

namespace onnxrnn::cpu {
namespace {

using feedforward::Description;
using feedforward::Form;
using feedforward::Images;
using Kind = feedforward::Activation;

int between(std::mt19937& random, int low, int high) {
  return low + static_cast<int>(random() % (high - low + 1));
}

Description random_description(std::mt19937& random) {
  const auto axis = [&] {
    return Form::Axis{between(random, 1, 4), between(random, 1, 4), between(random, 1, 3),
                      between(random, 0, 3), between(random, -1, 3)};
  };
  const bool is_depthwise = random() % 4 == 0;
  const int groups = is_depthwise ? between(random, 2, 90) : std::max(between(random, -2, 3), 1);
  const auto channels = [&] { return groups * (is_depthwise ? 1 : between(random, 1, 35)); };
  const bool is_pointwise = random() % 5 == 0;
  const Form::Axis point{1, 1, 1, 0, 0};
  const Form form{2,
                  between(random, 0, 1),
                  0,
                  channels(),
                  channels(),
                  groups,
                  {is_pointwise ? point : axis(), is_pointwise ? point : axis()}};
  const auto activation = static_cast<Kind>(between(random, 0, groups == 1 ? 8 : 7));
  return {.storage = ElementType::Float32,
          .activation = activation,
          .form = form,
          .low = -0.5F,
          .high = 0.7F};
}

template <class T>
Images<T> images_in(T* data, std::array<int64_t, 3> sizes, int64_t channels, bool channels_last) {
  const int64_t plane = sizes[1] * sizes[2];
  const int64_t step = channels_last ? channels : 1;
  return {data, sizes, {plane * channels, sizes[2] * step, step}, channels_last ? 1 : plane};
}

struct Case {
  Description description;
  std::vector<float> weight, bias, slopes;
  std::vector<std::byte> bytes;

  Case(const Description& given, const KernelSet& kernels, std::mt19937& random)
      : description(given), bytes(packed_size(given)) {
    const Form& form = given.form;
    const int64_t rows = int64_t{form.outputs} * (given.activation == Kind::Glu ? 2 : 1);
    const int64_t depth = form.inputs / form.groups * form.taps();
    weight = random_values<float>(rows * depth, 2 / std::sqrt(depth), random);
    bias = random_values<float>(rows, 1, random);
    slopes = random_values<float>(rows, 1, random);
    write_packed(given, {weight.data(), bias.data(), slopes.data()}, kernels, bytes);
  }

  // The input that a tap joins to an output, or -1.
  int64_t source(int axis, int64_t output, int64_t tap, int64_t size) const {
    const auto [kernel, stride, dilation, before, after] = description.form.axes[axis];
    for (int64_t input = 0; input < size; ++input) {
      const bool is_plain = description.form.transposed == 0;
      const auto [from, to] = is_plain ? std::pair{output, input} : std::pair{input, output};
      if (from * stride + tap * dilation - before == to) return input;
    }
    return -1;
  }

  double sum(const Images<const float>& x, int64_t image, int64_t row, int64_t h, int64_t w) const {
    const Form& form = description.form;
    const int64_t channels = form.inputs / form.groups;
    const int64_t first = row % form.outputs / (form.outputs / form.groups) * channels;
    double total = bias[row];
    for (int64_t tap = 0; tap < form.taps(); ++tap) {
      const int64_t i = source(0, h, tap / form.axes[1].kernel, x.sizes[1]);
      const int64_t j = source(1, w, tap % form.axes[1].kernel, x.sizes[2]);
      for (int64_t c = 0; i >= 0 && j >= 0 && c < channels; ++c) {
        total += double{weight[(row * channels + c) * form.taps() + tap]} *
                 x.data[image * x.strides[0] + i * x.strides[1] + j * x.strides[2] +
                        (first + c) * x.channel];
      }
    }
    return total;
  }

  double output(const Images<const float>& x, int64_t image, int64_t c, int64_t h,
                int64_t w) const {
    const double s = sum(x, image, c, h, w);
    const auto sigmoid = [](double value) { return 1 / (1 + std::exp(-value)); };
    if (description.activation == Kind::Glu) {
      return s * sigmoid(sum(x, image, c + description.form.outputs, h, w));
    }
    return std::array{s,
                      std::clamp(s, -0.5, 0.7),
                      s > 0 ? s : s * slopes[c],
                      sigmoid(s),
                      std::tanh(s),
                      s * std::clamp(s + 3, 0.0, 6.0) / 6,
                      s * sigmoid(s),
                      s > 0 ? s : -0.5 * std::expm1(s)}[static_cast<int>(description.activation)];
  }

  // Checks a sample of the outputs, and that threads change no bit.
  void check(const KernelSet& kernels, std::array<int64_t, 3> sizes, std::mt19937& random) const {
    const Form& form = description.form;
    const auto input =
        random_values<float>(sizes[0] * sizes[1] * sizes[2] * form.inputs, 1, random);
    const auto x = images_in(input.data(), sizes, form.inputs, random() % 2 == 0);
    sizes = {sizes[0], form.output_size(0, sizes[1]), form.output_size(1, sizes[2])};
    std::vector<float> alone(sizes[0] * sizes[1] * sizes[2] * form.outputs, NAN);
    std::vector<float> shared = alone;
    auto y = images_in(shared.data(), sizes, form.outputs, random() % 2 == 0);
    run(feedforward::read_packed(bytes), x, y, {&kernels, 3, run_on_new_threads}, true);
    y.data = alone.data();
    run(feedforward::read_packed(bytes), x, y, {&kernels, 1, run_in_turn}, false);
    ASSERT_TRUE(alone == shared);  // and so no NaN is left
    for (int trial = 0; trial < 200; ++trial) {
      const auto any = [&](int64_t size) { return static_cast<int64_t>(random() % size); };
      const auto [n, h, w, c] =
          std::array{any(sizes[0]), any(sizes[1]), any(sizes[2]), any(form.outputs)};
      ASSERT_NEAR(alone[n * y.strides[0] + h * y.strides[1] + w * y.strides[2] + c * y.channel],
                  output(x, n, c, h, w), 1e-5);
    }
  }
};

class Feedforward : public EachInstructionSet {};

TEST_P(Feedforward, MatchesTheDefinition) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 400; ++trial) {
    SCOPED_TRACE(trial);
    const Case layer(random_description(random), *GetParam(), random);
    const Form& form = layer.description.form;
    layer.check(*GetParam(),
                {between(random, 1, 3), form.least_size(0) + between(random, 0, 2),
                 form.least_size(1) + between(random, 0, trial % 2 == 0 ? 2 : 40)},
                random);
  }
}

TEST_P(Feedforward, ThreadsShareRowsOrColumns) {
  std::mt19937 random(2);
  for (const Kind activation : {Kind::Leaky, Kind::Glu}) {
    for (const auto& [outputs, width] : {std::pair{2500, 3}, {20, 900}}) {
      const Form form{1, 0, 0, 130, outputs, 1, {{{1, 1, 1, 0, 0}, {3, 1, 1, 1, 1}}}};
      Case({.storage = ElementType::Float32,
            .activation = activation,
            .form = form,
            .low = 0,
            .high = 0},
           *GetParam(), random)
          .check(*GetParam(), {1, 1, width}, random);
    }
  }
}

// Whatever the quick check lets through is run, so that a sanitizer sees any read out of bounds.
TEST_P(Feedforward, RefusesOrSafelyRunsAnyDamage) {
  std::mt19937 random(3);
  int runs = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    auto bytes = Case(random_description(random), *GetParam(), random).bytes;
    bytes[random() % 90] ^= std::byte(1U << random() % 3);
    try {
      const feedforward::Layer layer = feedforward::read_packed(bytes);
      EXPECT_THROW(check_packed_sum(bytes), ArgumentError);
      const Form& form = layer.form;
      const std::array<int64_t, 3> in{1, form.least_size(0), form.least_size(1)};
      const std::array<int64_t, 3> out{1, form.output_size(0, in[1]), form.output_size(1, in[2])};
      if (in[1] * in[2] + out[1] * out[2] > 5000) continue;
      const std::vector<float> x(in[1] * in[2] * form.inputs);
      std::vector<float> y(out[1] * out[2] * form.outputs);
      run(layer, images_in(x.data(), in, form.inputs, true),
          images_in(y.data(), out, form.outputs, true), {GetParam(), 1, run_in_turn}, false);
      ++runs;
    } catch (const ArgumentError&) {
      continue;
    }
  }
  EXPECT_GT(runs, 100);
}

ON_EACH_INSTRUCTION_SET(Feedforward);

}  // namespace
}  // namespace onnxrnn::cpu
