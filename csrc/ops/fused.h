#pragma once

// Hands tensors to the fused CPU path.

#include "core/error.h"
#include "cpu/packed.h"
#include "ops/call.h"

namespace onnxrnn::ops {

// When `records` is not null, it receives what fused_backward needs.
Tensors fused_forward(const Call& call, const Namer& name_of, at::Tensor* records = nullptr);

// Throws ArgumentError.
cpu::ElementType storage_type(at::ScalarType weights);
// None, or for each matrix a tensor of (scale, zero point) for each of its rows. Throws
// ArgumentError.
template <size_t Count>
std::array<const cpu::Grid*, Count> grids_of(at::TensorList tensors, int64_t rows) {
  std::array<const cpu::Grid*, Count> grids{};
  for (size_t index = 0; const at::Tensor& tensor : tensors) {
    if (tensors.size() != Count || tensor.scalar_type() != at::kFloat || !tensor.is_cpu() ||
        !tensor.is_contiguous() || tensor.numel() != 2 * rows) {
      reject("grids must be ", Count, " tensors of ", rows, " pairs of floats, got ",
             tensors.size(), ", one of shape ", tensor.sizes());
    }
    grids[index++] = static_cast<const cpu::Grid*>(tensor.const_data_ptr());
  }
  return grids;
}
// The call's weights and attributes in the packed format.
at::Tensor pack_weights(const Call& call, const Namer& name_of, at::ScalarType weights,
                        at::TensorList grids);
Tensors packed_forward(const Call& call, const Namer& name_of, const cpu::PackedLayer& packed,
                       bool last_first);

// Returns the needed arguments' gradients, in order. An undefined grad_output counts as zero.
Tensors fused_backward(const Call& call, const Namer& name_of, const at::Tensor& records,
                       const Tensors& grad_outputs, int64_t needed);

}  // namespace onnxrnn::ops
