#pragma once

// Registers one boxed kernel for all the layer operators, or for all their backward operators.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <memory>
#include <new>
#include <string>
#include <vector>

#include "core/error.h"
#include "ops/call.h"
#include "ops/torch_internals.h"

namespace onnxrnn::ops {

// _NAME_backward(Tensor?[] grad_outputs, int needed, <NAME's arguments>) -> Tensor[] runs the
// layer again and returns the gradient of each argument whose bit is set in `needed`.
inline constexpr size_t kBackwardArguments = 2;
inline std::string backward_name(const Definition& definition) {
  return "_" + std::string(definition.name) + "_backward";
}

inline c10::OperatorHandle find_operator(std::string_view name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("onnxrnn::" + std::string(name)).c_str(),
                                                        "");
}

// For a call that does not come through the dispatcher.
inline Namer namer_of(const Definition& definition) {
  return
      [&](int index) { return find_operator(definition.name).schema().arguments()[index].name(); };
}

inline std::string schema_of(const Definition& definition) {
  return c10::str(definition.name, "(", definition.parameters, ") -> (", definition.results, ")");
}

// Turns the core's errors into torch's.
template <class Body>
auto reporting_as(std::string_view name, const Body& body) {
  try {
    return body();
  } catch (const ArgumentError& error) {
    TORCH_CHECK(false, "onnxrnn::", name, ": ", error.what());
  } catch (const std::bad_alloc&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "onnxrnn::", name,
                     ": cannot allocate working memory for tensors of these sizes");
  } catch (const std::length_error&) {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "onnxrnn::", name, ": the tensors are too large");
  }
}

// What a kernel is given. Its arguments are the top of `stack`, and its results replace them.
struct Invocation {
  const Definition& definition;
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  size_t skipped;  // leading arguments that are not the layer's

  size_t count() const { return op.schema().arguments().size(); }
  Arguments arguments() const { return torch::jit::last(stack, count() - skipped); }
  Call parse() const { return definition.parse(arguments()); }
  Namer namer() const {
    return [this](int index) { return op.schema().arguments()[skipped + index].name(); };
  }

  Tensors grad_outputs() const {
    Tensors gradients;
    for (const c10::IValue& value : torch::jit::peek(stack, 0, count()).toListRef()) {
      // The dispatcher does not resolve lazy zeros and signs in a list of optional tensors.
      const at::Tensor gradient = value.isTensor() ? value.toTensor() : at::Tensor();
      const bool absent = !gradient.defined() || internals::is_lazy_zero(gradient);
      gradients.push_back(absent ? at::Tensor() : gradient.resolve_neg());
    }
    return gradients;
  }
  int64_t needed() const { return torch::jit::peek(stack, 1, count()).toInt(); }

  // Runs the operator's next kernel below autograd, on the arguments in `own`.
  void run_below_autograd(torch::jit::Stack& own) const {
    const at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &own);
  }

  void finish(at::Tensor result) const {
    torch::jit::drop(stack, count());
    stack.emplace_back(std::move(result));
  }
  void finish(Tensors results) const {
    torch::jit::drop(stack, count());
    if (skipped > 0) {
      stack.emplace_back(results);
      return;
    }
    for (at::Tensor& result : results) stack.emplace_back(std::move(result));
  }
};

using Kernel = void (*)(const Invocation&);

class BoxedKernel : public c10::OperatorKernel {
 public:
  BoxedKernel(const Definition& definition, Kernel kernel, size_t skipped)
      : definition_(definition), kernel_(kernel), skipped_(skipped) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    reporting_as(definition_.name, [&] { kernel_({definition_, op, keys, *stack, skipped_}); });
  }

 private:
  const Definition& definition_;
  Kernel kernel_;
  size_t skipped_;
};

inline torch::CppFunction boxed(const Definition& definition, Kernel kernel, size_t skipped) {
  return torch::CppFunction::makeFromBoxedFunctor(
      std::make_unique<BoxedKernel>(definition, kernel, skipped));
}

inline void register_kernel(torch::Library& library, const std::string& name,
                            const Definition& definition, Kernel kernel, size_t skipped) {
  library.impl(name.c_str(), boxed(definition, kernel, skipped));
}

inline void register_kernels(torch::Library& library, Kernel forward, Kernel backward = nullptr) {
  for (const Definition& definition : definitions()) {
    register_kernel(library, std::string(definition.name), definition, forward, 0);
    if (backward == nullptr) continue;
    register_kernel(library, backward_name(definition), definition, backward, kBackwardArguments);
  }
}

// Gives results of the right shapes, and no data.
void meta_kernel(const Invocation& invocation);

}  // namespace onnxrnn::ops
