#pragma once

// Hands tensors to the fused CPU path.

#include "cpu/packed.h"
#include "ops/call.h"

namespace onnxrnn::ops {

// When `records` is not null, it receives what fused_backward needs.
Tensors fused_forward(const Call& call, const Namer& name_of, at::Tensor* records = nullptr);

// Throws ArgumentError.
cpu::ElementType storage_type(at::ScalarType weights);
// The call's weights and attributes in the packed format.
at::Tensor pack_weights(const Call& call, const Namer& name_of, at::ScalarType weights);
Tensors packed_forward(const Call& call, const Namer& name_of, const cpu::PackedLayer& packed,
                       bool last_first);

// Returns the needed arguments' gradients, in order. An undefined grad_output counts as zero.
Tensors fused_backward(const Call& call, const Namer& name_of, const at::Tensor& records,
                       const Tensors& grad_outputs, int64_t needed);

}  // namespace onnxrnn::ops
