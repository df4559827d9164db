#include "ops/route.h"

#include <ATen/core/grad_mode.h>

#include <algorithm>

#include "ops/composite.h"
#include "ops/fused.h"
#include "ops/registration.h"
#include "portable/portable.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;

// For tests and step programs: makes this thread's CPU calls take another device's route. "aten"
// insists on ATen's own operators, "portable" on the loop, "device" chooses as a GPU does, and ""
// ends it. "recorded" keeps the kernels, except that autograd follows the loop.
enum class Forced : uint8_t { No, Device, Aten, Portable, Recorded };
thread_local Forced forced = Forced::No;

void force_route(const std::string& route) {
  constexpr std::array<std::string_view, 5> kNames{"", "device", "aten", "portable", "recorded"};
  const auto* const found = std::ranges::find(kNames, route);
  TORCH_CHECK(found != kNames.end(),
              "route must be 'device', 'aten', 'portable', 'recorded' or empty, got ",
              in_quotes(route));
  forced = static_cast<Forced>(found - kNames.begin());
}

bool runs_fused(const Tensor& x) {
  return x.is_cpu() && (forced == Forced::No || forced == Forced::Recorded);
}

// Whether its memory can be read without going through the dispatcher.
bool is_plain(const Tensor& tensor) {
  return !tensor.defined() || !(internals::is_subclass_like(tensor) || tensor.is_neg() ||
                                internals::is_lazy_zero(tensor));
}

bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kTransforms({c10::DispatchKey::Batched,
                                             c10::DispatchKey::FuncTorchBatched,
                                             c10::DispatchKey::FuncTorchGradWrapper});
  return internals::has_tangent(tensor) ||
         (tensor.defined() && tensor.key_set().has_any(kTransforms));
}

void forward_kernel(const Invocation& invocation) {
  const Call call = invocation.parse();
  invocation.finish(runs_fused(call.input(kX)) ? fused_forward(call, invocation.namer())
                                               : device_forward(call, invocation.namer()));
}

void backward_kernel(const Invocation& invocation) {
  const Call call = invocation.parse();
  const Namer name_of = invocation.namer();
  const Tensors grad_outputs = invocation.grad_outputs();
  const int64_t needed = invocation.needed();
  check_backward(call, name_of, grad_outputs, needed);
  if (!runs_fused(call.input(kX))) {
    return invocation.finish(
        gradients_below_autograd(device_forward, call, name_of, grad_outputs, needed));
  }
  Tensor records;
  fused_forward(call, name_of, &records);
  invocation.finish(fused_backward(call, name_of, records, grad_outputs, needed));
}

}  // namespace

Tensors device_forward(const Call& call, const Namer& name_of) {
  // ATen's LSTM for MPS refuses a projection.
  const bool device_lacks_it = call.input(kX).is_mps() && call.places[kProjection].present();
  const bool use_aten =
      forced != Forced::Portable && !device_lacks_it &&
      portable::aten_can_express(call.layer, call.used(), validate<int64_t>(call, name_of));
  TORCH_CHECK(use_aten || forced != Forced::Aten, "ATen's operators cannot express this call");
  return (use_aten ? aten_forward : portable_forward)(call, name_of);
}

bool is_differentiated(const Tensor& tensor) {
  return internals::has_tangent(tensor) ||
         (at::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad());
}

Derivative forward_route(Arguments arguments) {
  const auto any_tensor = [&](const auto& test) {
    return std::ranges::any_of(arguments, [&](const c10::IValue& argument) {
      return argument.isTensor() && test(argument.toTensor());
    });
  };
  if (!any_tensor(is_differentiated)) return Derivative::None;
  // torch.func's transforms cannot enter a C++ autograd function.
  if (any_tensor(is_transformed) || forced == Forced::Recorded) return Derivative::Portable;
  const Tensor& x = arguments[0].toTensor();
  if (!x.defined() || any_tensor(std::not_fn(is_plain))) return Derivative::Recomputed;
  if (runs_fused(x)) return Derivative::Fused;
  // With nothing to compute, the ATen operators would leave the results outside the graph.
  return x.numel() > 0 ? Derivative::Device : Derivative::Recomputed;
}

Derivative backward_route(const Tensors& saved, const Tensors& grad_outputs) {
  if (at::GradMode::is_enabled() || std::ranges::any_of(grad_outputs, is_transformed)) {
    return Derivative::Portable;
  }
  const bool plain =
      std::ranges::all_of(saved, is_plain) && std::ranges::all_of(grad_outputs, is_plain);
  return plain && saved.back().defined() ? Derivative::Fused : Derivative::Recomputed;
}

TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  library.def("_force_route(str route) -> ()", force_route);
}

TORCH_LIBRARY_IMPL(onnxrnn, CPU, library) {
  register_kernels(library, forward_kernel, backward_kernel);
}

TORCH_LIBRARY_IMPL(onnxrnn, CompositeExplicitAutograd, library) {
  register_kernels(library, forward_kernel, backward_kernel);
}

}  // namespace onnxrnn::ops
