#pragma once

#include "portable/portable.h"

namespace onnxrnn::portable {

// One step of one direction.
struct StepInputs {
  const Layer& layer;
  const Activations& activations;
  const Tensors& operands;
  at::Tensor projected;  // x W + the input bias
  at::Tensor highway;
  at::Tensor hidden;
  at::Tensor cell;
  bool trace_gates;
};

struct StepOutputs {
  at::Tensor hidden;
  at::Tensor cell{};
  at::Tensor gates{};
};

// X W for every step at once, with the input bias of the cells that have one for each gate.
at::Tensor project_inputs(const Layer& layer, const Tensors& operands, const at::Tensor& x);

StepOutputs run_cell(const StepInputs& step);

}  // namespace onnxrnn::portable
