#pragma once

// The shape of a convolution or a linear layer, and where its windows lie.

#include <array>
#include <cstdint>
#include <span>

#include "cpu/kernels/windows.h"

namespace onnxrnn::feedforward {

using cpu::Phase;

// Saved graphs hold a form as a list of these numbers, in this order.
struct Form {
  struct Axis {
    int32_t kernel;
    int32_t stride;
    int32_t dilation;
    int32_t before;  // zeros added to the input, or what a transposed layer cuts from its output
    int32_t after;

    bool operator==(const Axis&) const = default;
    int64_t span() const { return (kernel - int64_t{1}) * dilation + 1; }
  };

  int32_t rank;  // of the window; a linear layer has 0, and its channels are the last axis
  int32_t transposed;
  int32_t channels_last;  // how the result lies in memory
  int32_t inputs;
  int32_t outputs;
  int32_t groups;
  std::array<Axis, 2> axes;  // height and width; a window of rank 1 has only the width

  bool operator==(const Form&) const = default;
  bool is_valid() const;
  bool is_depthwise() const { return groups > 1 && groups == inputs && groups == outputs; }
  int64_t taps() const { return int64_t{axes[0].kernel} * axes[1].kernel; }

  // The least input size for which an axis has an output.
  int64_t least_size(int axis) const;
  // Dim is int64_t or a symbolic size.
  template <class Dim>
  Dim output_size(int axis, const Dim& size) const {
    const Axis& own = axes[axis];
    const int64_t padding = int64_t{own.before} + own.after;
    if (transposed != 0) return (size - 1) * int64_t{own.stride} + (own.span() - padding);
    const Dim room = size + (padding - own.span());
    return (own.stride == 1 ? room : room / int64_t{own.stride}) + 1;
  }

  // A transposed layer runs as plain ones, its phases, each for every stride-th output.
  int64_t phases(int axis) const { return transposed != 0 ? axes[axis].stride : 1; }
  Phase phase(int axis, int64_t index, int64_t size) const;
};

inline constexpr size_t kFormSize = sizeof(Form) / sizeof(int32_t);

// Throws ArgumentError.
Form parse_form(std::span<const int64_t> numbers);

}  // namespace onnxrnn::feedforward
