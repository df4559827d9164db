// Shapes without data. Sizes stay symbolic, so that an exported length is not frozen.

#include "ops/registration.h"

namespace onnxrnn::ops {
namespace {

void backward_meta_kernel(const Invocation& invocation) {
  const Call call = invocation.parse();
  check_backward(call, invocation.namer(), invocation.grad_outputs(), invocation.needed());
  Tensors gradients;
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    if (!is_needed(invocation.needed(), index)) continue;
    const at::Tensor& input = call.arguments[index].toTensor();
    gradients.push_back(input.new_empty_symint(input.sym_sizes()));
  }
  invocation.finish(std::move(gradients));
}

}  // namespace

void meta_kernel(const Invocation& invocation) {
  const Call call = invocation.parse();
  const auto sizes = validate<c10::SymInt>(call, invocation.namer());
  Tensors results(call.results());
  for (Operand operand = kFirstOutput; operand < kOperands; operand = next(operand)) {
    const Placement& place = call.places[operand];
    if (!place.present()) continue;
    const auto shape = result_shape(call, operand, sizes);
    results[place.index[0]] =
        call.input(kX).new_empty_symint(c10::SymIntArrayRef(shape.data(), place.axes.rank));
  }
  invocation.finish(std::move(results));
}

TORCH_LIBRARY_IMPL(onnxrnn, Meta, library) {
  register_kernels(library, meta_kernel, backward_meta_kernel);
}

}  // namespace onnxrnn::ops
