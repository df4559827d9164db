#pragma once

// The layers from ATen operators: any device, and any derivative that PyTorch can take.

#include <ATen/core/Tensor.h>

#include <array>
#include <bitset>

#include "core/interruption.h"
#include "core/layer.h"
#include "core/shape.h"

namespace onnxrnn::portable {

// One direction's operands, in the shapes that Operand lists. An absent one is undefined.
using Tensors = std::array<at::Tensor, kOperands>;
using Directions = std::array<Tensors, 2>;
using OperandSet = std::bitset<kOperands>;

// Fills in the `wanted` outputs, step by step.
void run_steps(const Layer& layer, Directions& operands, OperandSet wanted, InterruptCheck check);

// Whether ATen's own lstm, gru, rnn_tanh or rnn_relu, and so cuDNN, can compute this. `used` holds
// the inputs that are given and the outputs that are wanted.
bool aten_can_express(const Layer& layer, OperandSet used, const Sizes<int64_t>& sizes);
void run_aten(const Layer& layer, Directions& operands);

}  // namespace onnxrnn::portable
