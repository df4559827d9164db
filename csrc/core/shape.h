#pragma once

// The one shape rule. `Dim` is an integer, a symbolic size, or anything else that can be
// multiplied by an integer, so that kernels, Meta kernels and shape inference all share it.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/layer.h"

namespace onnxrnn {

template <class Dim>
struct Sizes {
  Dim steps;   // T
  Dim batch;   // N
  Dim input;   // I
  Dim hidden;  // H
  Dim output;  // Q
};

// Which axis of a tensor holds each of an operand's axes; -1 for none.
struct Axes {
  int8_t time = -1;
  int8_t direction = -1;
  int8_t row = -1;
  int8_t column = -1;
  int8_t rank = 0;
  // The columns may be one of several equal runs, as each half of ONNX's B is.
  int8_t runs = 1;
  int8_t run = 0;

  // `letters` names the tensor's axes in order: t time, d direction, r row, c column, and b for
  // both directions' columns side by side.
  static constexpr Axes of(std::string_view letters, int8_t run = 0, int8_t runs = 1) {
    Axes axes{.runs = runs, .run = run};
    for (const char letter : letters) {
      if (letter == 't') axes.time = axes.rank;
      if (letter == 'd' || letter == 'b') axes.direction = axes.rank;
      if (letter == 'r') axes.row = axes.rank;
      if (letter == 'c' || letter == 'b') axes.column = axes.rank;
      ++axes.rank;
    }
    return axes;
  }

  constexpr bool side_by_side() const { return direction >= 0 && direction == column; }
};

template <class Dim>
struct Extent {
  Dim rows;
  Dim columns;
};

// For one direction. An operand without rows or columns has N there, which nothing reads.
template <class Dim>
Extent<Dim> extent_of(Operand operand, const Layer& layer, const Sizes<Dim>& sizes) {
  const int64_t gates = layer.gates();
  switch (operand) {
    case kX:
      return {sizes.batch, sizes.input};
    case kW:
      return {sizes.hidden * gates, sizes.input};
    case kR:
      return {sizes.hidden * gates, sizes.output};
    case kProjection:
      return {sizes.output, sizes.hidden};
    case kInputBias:
    case kRecurrentBias:
      return {sizes.batch, sizes.hidden * (layer.cell == CellKind::Sru ? gates - 1 : gates)};
    case kPeepholes:
      return {sizes.batch, sizes.hidden * int64_t{3}};
    case kGates:
      return {sizes.batch, sizes.hidden * int64_t{5}};
    case kInitialH:
    case kFinalH:
    case kY:
      return {sizes.batch, sizes.output};
    default:
      return {sizes.batch, sizes.hidden};
  }
}

// The shape of the tensor that holds `operand`; the first `axes.rank` entries count.
template <class Dim>
std::array<Dim, 4> shape_of(Operand operand, Axes axes, const Layer& layer,
                            const Sizes<Dim>& sizes) {
  const Extent<Dim> extent = extent_of(operand, layer, sizes);
  const int64_t directions = layer.directions();
  std::array<Dim, 4> shape{};
  if (axes.time >= 0) shape[axes.time] = sizes.steps;
  if (axes.direction >= 0) shape[axes.direction] = Dim(directions);
  if (axes.row >= 0) shape[axes.row] = extent.rows;
  if (axes.column >= 0) {
    const int64_t repeats = axes.runs * (axes.side_by_side() ? directions : 1);
    shape[axes.column] = repeats == 1 ? extent.columns : extent.columns * repeats;
  }
  return shape;
}

// The same shape in letters, for messages: "[D, 4*H, I]".
std::string shape_in_letters(Operand operand, Axes axes, const Layer& layer);

// Where ONNX's operators keep the operands that `layout` moves.
struct OnnxAxes {
  Axes x;
  Axes y;
  Axes state;
};

constexpr OnnxAxes onnx_axes(bool batch_first) {
  constexpr OnnxAxes kTimeFirst{Axes::of("trc"), Axes::of("tdrc"), Axes::of("drc")};
  constexpr OnnxAxes kBatchFirst{Axes::of("rtc"), Axes::of("rtdc"), Axes::of("rdc")};
  return batch_first ? kBatchFirst : kTimeFirst;
}

constexpr Axes flag_axes(bool batch_first) {
  constexpr std::array kAxes{Axes::of("tr"), Axes::of("rt")};
  return kAxes[batch_first ? 1 : 0];
}

// torch.nn's output, which has the directions side by side.
constexpr Axes torch_output_axes(bool batch_first) {
  constexpr std::array kAxes{Axes::of("trb"), Axes::of("rtb")};
  return kAxes[batch_first ? 1 : 0];
}

}  // namespace onnxrnn
