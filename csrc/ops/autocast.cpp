// Under autocast the layers run in the lower precision, as torch.nn.LSTM does.

#include "ops/autocast.h"

#include <ATen/autocast_mode.h>

namespace onnxrnn::ops {
namespace {

void autocast_kernel(const Invocation& invocation) {
  cast_for_autocast(invocation);
  const NoAutocast no_autocast;
  invocation.op.callBoxed(invocation.stack);
}

}  // namespace

AutocastToFloat::AutocastToFloat(c10::DeviceType device)
    : device_(device), before_(at::autocast::get_autocast_dtype(device)) {
  at::autocast::set_autocast_dtype(device_, at::kFloat);
}

AutocastToFloat::~AutocastToFloat() {
  at::autocast::set_autocast_dtype(device_, before_);
}

void cast_for_autocast(const Invocation& invocation) {
  for (size_t index = 0; index < invocation.count(); ++index) {
    c10::IValue& argument = torch::jit::peek(invocation.stack, index, invocation.count());
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const c10::DeviceType device = argument.toTensor().device().type();
    if ((device != at::kCPU && device != at::kCUDA) || !at::autocast::is_autocast_enabled(device)) {
      continue;
    }
    argument = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device),
                                         argument.toTensor(), device);
  }
}

TORCH_LIBRARY_IMPL(onnxrnn, AutocastCPU, library) {
  register_kernels(library, autocast_kernel);
}

TORCH_LIBRARY_IMPL(onnxrnn, AutocastCUDA, library) {
  register_kernels(library, autocast_kernel);
}

}  // namespace onnxrnn::ops
