#pragma once

// The fused CPU path's entry points. They see pointers and strides, no tensors.

#include <array>
#include <cstdint>
#include <span>

#include "core/layer.h"
#include "core/shape.h"
#include "cpu/machine.h"

namespace onnxrnn::cpu {

// For each direction and operand.
using Views = std::array<std::array<View, kOperands>, 2>;

struct PackedLayer;

struct Problem {
  const Layer& layer;
  Sizes<int64_t> sizes;
  bool wide;  // the arithmetic is in double, not float
  // One in [0, T] for each sequence, or empty when all are T.
  std::span<const int64_t> lengths;
  // Inputs may have any strides; outputs are contiguous in their columns.
  Views views;
  // What the forward pass leaves for the backward pass: record_size() elements of the arithmetic
  // type. Null in inference.
  void* records = nullptr;
  // In place of the views of the weights, biases and peepholes. For inference in float.
  const PackedLayer* packed = nullptr;
  // Whether a single step takes its weights from the end. It changes no result. Alternate it, and
  // each call begins with the weights that the last one left in cache.
  bool last_first = false;
  // Whether the products may round their operands to bfloat16.
  bool may_round = false;
};

// The records' shape is [D, T, N, record_size()].
int64_t record_size(const Problem& problem, const Machine& machine);

void forward(const Problem& problem, const Machine& machine);

// `gradients` has a view for each output whose gradient is given, and for each input whose gradient
// is wanted. The latter are of the arithmetic type, contiguous in their columns, and are added to;
// the two directions' must not overlap.
void backward(const Problem& problem, const Views& gradients, const Machine& machine);

}  // namespace onnxrnn::cpu
