#include "ops/lengths.h"

#include "ops/registration.h"

namespace onnxrnn::ops {
namespace {

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes SymInt by value
at::Tensor check_shape_only(const at::Tensor& lengths, c10::SymInt /*steps*/,
                            std::string_view /*name*/) {
  return lengths.clone();
}

at::Tensor check_values(const at::Tensor& lengths, c10::SymInt steps, std::string_view name) {
  reporting_as("_checked_lengths",
               [&] { read_lengths(lengths.reshape(-1), steps.expect_int(), name); });
  return lengths.clone();
}

at::Tensor check_batched(const at::Tensor& lengths, c10::SymInt steps, std::string_view name) {
  const internals::WithoutKeys below(c10::DispatchKey::FuncTorchBatched);
  const auto* const batched = internals::batched_in(lengths);
  if (batched == nullptr) return checked_lengths(lengths, steps, std::string(name));
  return internals::make_batched(checked_lengths(batched->value(), steps, std::string(name)),
                                 batched->bdim(), batched->level());
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

at::Tensor checked_lengths(const at::Tensor& lengths, const c10::SymInt& steps,
                           const std::string& name) {
  static const auto op = find_operator("_checked_lengths").typed<decltype(check_values)>();
  return op.call(lengths, steps, name);
}

TORCH_LIBRARY_IMPL(onnxrnn, CompositeExplicitAutograd, library) {
  library.impl("_checked_lengths", check_values);
}

TORCH_LIBRARY_IMPL(onnxrnn, Meta, library) {
  library.impl("_checked_lengths", check_shape_only);
}

TORCH_LIBRARY_IMPL(onnxrnn, FuncTorchBatched, library) {
  library.impl("_checked_lengths", check_batched);
}

}  // namespace onnxrnn::ops
