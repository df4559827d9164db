#pragma once

// Chooses what computes a call: the fused CPU kernels, ATen's own recurrent operators, or the
// portable loop.

#include "ops/call.h"

namespace onnxrnn::ops {

// What a device other than the CPU runs: ATen's own operator where it can, else the loop.
Tensors device_forward(const Call& call, const Namer& name_of);

enum class Derivative : uint8_t {
  None,
  // Plain CPU tensors: the fused forward pass keeps records for the fused backward pass.
  Fused,
  // Traced or subclassed ones: the public operator, so that it stays one node in a saved graph.
  // Its backward operator runs the layer again.
  Recomputed,
  // Other devices: autograd follows device_forward.
  Device,
  // Tangents and second derivatives: autograd follows the portable loop.
  Portable,
};

bool is_differentiated(const at::Tensor& tensor);
Derivative forward_route(Arguments arguments);
// After a Fused or Recomputed forward pass, which saved its inputs and then any records.
Derivative backward_route(const Tensors& saved, const Tensors& grad_outputs);

}  // namespace onnxrnn::ops
