#include "feedforward/form.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace onnxrnn::feedforward {
namespace {

// So that no count of bytes overflows.
constexpr int64_t kMostInWindow = 1 << 16;
constexpr int64_t kMostChannels = 1 << 27;

bool within(int64_t value, int64_t low, int64_t high) {
  return low <= value && value <= high;
}

}  // namespace

bool Form::is_valid() const {
  constexpr Axis kAbsent{1, 1, 1, 0, 0};
  const auto is_axis = [](const Axis& axis) {
    return within(axis.kernel, 1, kMostInWindow) && within(axis.stride, 1, kMostInWindow) &&
           within(axis.dilation, 1, kMostInWindow) && within(axis.before, 0, kMostInWindow) &&
           within(axis.after, -kMostInWindow, kMostInWindow);
  };
  return within(rank, 0, 2) && within(transposed, 0, 1) && within(channels_last, 0, 1) &&
         within(inputs, 1, kMostChannels) && within(outputs, 1, kMostChannels) && groups >= 1 &&
         inputs % groups == 0 && outputs % groups == 0 && (rank > 0 || groups == 1) &&
         (rank == 2 ? is_axis(axes[0]) : axes[0] == kAbsent) &&
         (rank > 0 ? is_axis(axes[1]) : axes[1] == kAbsent) && taps() * inputs <= kMostChannels;
}

int64_t Form::least_size(int axis) const {
  const Axis& own = axes[axis];
  const int64_t excess = own.span() - own.before - own.after;
  if (transposed == 0) return std::max<int64_t>(excess, 1);
  return excess > 0 ? 1 : 2 + -excess / own.stride;
}

Phase Form::phase(int axis, int64_t index, int64_t size) const {
  const auto [kernel, stride, dilation, before, after] = axes[axis];
  const int64_t total = output_size(axis, size);
  if (transposed == 0) {
    return {.taps = kernel,
            .first_tap = 0,
            .tap_step = 1,
            .start = -before,
            .step = stride,
            .dilation = dilation,
            .size = size,
            .outputs = total,
            .first_output = 0,
            .output_step = 1};
  }
  // Tap k takes input i to output i * stride + k * dilation - before.
  const int64_t shared = std::gcd(stride, dilation);
  const int64_t period = stride / shared;
  const int64_t lowest = index / shared;
  const int64_t taps = index % shared == 0 ? (kernel - lowest + period - 1) / period : 0;
  const int64_t highest = lowest + (taps - 1) * period;
  const int64_t first = ((lowest * dilation + index % shared - before) % stride + stride) % stride;
  return {.taps = taps,
          .first_tap = highest,
          .tap_step = -period,
          .start = (first + before - highest * dilation) / stride,
          .step = 1,
          .dilation = dilation / shared,
          .size = size,
          .outputs = (total - first + stride - 1) / stride,
          .first_output = first,
          .output_step = stride};
}

Form parse_form(std::span<const int64_t> numbers) {
  std::array<int32_t, kFormSize> narrow{};
  const auto fits = [](int64_t number) { return std::in_range<int32_t>(number); };
  if (numbers.size() == kFormSize && std::ranges::all_of(numbers, fits)) {
    std::ranges::copy(numbers, narrow.begin());
  }
  const auto form = std::bit_cast<Form>(narrow);
  if (!form.is_valid()) {
    reject("form must be the ", kFormSize, " numbers of a layer from onnxrnn.freeze, got ",
           numbers.size(), " that describe none");
  }
  return form;
}

}  // namespace onnxrnn::feedforward
