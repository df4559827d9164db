// Differentiates a call in the way that route.h chooses.

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "ops/composite.h"
#include "ops/fused.h"
#include "ops/registration.h"
#include "ops/route.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;

Tensors tensors_among(Arguments arguments) {
  Tensors tensors;
  for (const c10::IValue& argument : arguments) {
    if (is_tensor(argument)) tensors.push_back(argument.toTensor());
  }
  return tensors;
}

// Compiled autograd hashes what is saved, and cannot hash a list within a tuple. All of our list
// attributes hold floats.
c10::IValue as_saved(const c10::IValue& argument) {
  if (argument.isList()) return c10::ivalue::Tuple::create(argument.toListRef().vec());
  return argument.isTensor() ? c10::IValue() : argument;
}

c10::IValue from_saved(const c10::IValue& saved) {
  if (!saved.isTuple()) return saved;
  c10::List<double> numbers;
  for (const c10::IValue& number : saved.toTupleRef().elements()) {
    numbers.push_back(number.toDouble());
  }
  return numbers;
}

struct LayerFunction : torch::autograd::Function<LayerFunction> {
  // `inputs` are the invocation's tensors, in order.
  static Tensors forward(AutogradContext* context, at::TensorList inputs,
                         const Invocation* invocation, bool fused) {
    Tensors results;
    Tensor records;
    if (fused) {
      results = fused_forward(invocation->parse(), invocation->namer(), &records);
    } else {
      torch::jit::Stack stack = invocation->arguments().vec();
      invocation->run_below_autograd(stack);
      for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
    }

    std::vector<c10::IValue> attributes;
    int64_t tensors = 0;
    for (const c10::IValue& argument : invocation->arguments()) {
      if (is_tensor(argument)) tensors |= int64_t{1} << attributes.size();
      attributes.push_back(as_saved(argument));
    }
    context->saved_data["call"] =
        c10::ivalue::Tuple::create(std::string(invocation->definition.name), tensors,
                                   c10::ivalue::Tuple::create(std::move(attributes)));
    Tensors saved = inputs.vec();
    saved.push_back(records);
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    return results;
  }

  static Tensors backward(AutogradContext* context, const Tensors& grad_outputs) {
    const auto& call = context->saved_data["call"].toTupleRef().elements();
    const Definition& definition = definition_named(call[0].toStringRef());
    std::vector<c10::IValue> arguments = call[2].toTupleRef().elements().vec();
    std::ranges::transform(arguments, arguments.begin(), from_saved);
    const Tensors saved = context->get_saved_variables();
    int64_t needed = 0;
    std::vector<size_t> needed_inputs;
    for (size_t index = 0, input = 0; index < arguments.size(); ++index) {
      if (!is_needed(call[1].toInt(), index)) continue;
      arguments[index] = saved[input];
      if (context->needs_input_grad(input)) {
        needed |= int64_t{1} << index;
        needed_inputs.push_back(input);
      }
      ++input;
    }

    const Tensors gradients = reporting_as(definition.name, [&] {
      return gradients_of(definition, arguments, saved, grad_outputs, needed);
    });
    Tensors all(saved.size() + 1);  // the inputs, then forward's two other arguments
    for (size_t i = 0; i < gradients.size(); ++i) all[needed_inputs[i]] = gradients[i];
    return all;
  }

  static Tensors gradients_of(const Definition& definition, Arguments arguments,
                              const Tensors& saved, const Tensors& grad_outputs, int64_t needed) {
    const Namer name_of = namer_of(definition);
    const Derivative route = backward_route(saved, grad_outputs);
    if (route == Derivative::Portable) {
      return gradients_through(portable_forward, definition.parse(arguments), name_of, grad_outputs,
                               needed);
    }
    if (route == Derivative::Fused) {
      return fused_backward(definition.parse(arguments), name_of, saved.back(), grad_outputs,
                            needed);
    }
    c10::List<std::optional<Tensor>> given;
    for (const Tensor& gradient : grad_outputs) {
      given.push_back(gradient.defined() ? std::optional(gradient) : std::nullopt);
    }
    torch::jit::Stack stack{given, needed};
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    const at::AutoDispatchBelowADInplaceOrView below;
    find_operator(backward_name(definition)).callBoxed(stack);
    return stack[0].toTensorVector();
  }
};

void autograd_kernel(const Invocation& invocation) {
  const Derivative route = forward_route(invocation.arguments());
  if (route == Derivative::None) return invocation.run_below_autograd(invocation.stack);
  if (route == Derivative::Portable || route == Derivative::Device) {
    const Forward forward = route == Derivative::Portable ? portable_forward : device_forward;
    return invocation.finish(forward(invocation.parse(), invocation.namer()));
  }
  const Tensors inputs = tensors_among(invocation.arguments());
  invocation.finish(
      LayerFunction::apply(at::TensorList(inputs), &invocation, route == Derivative::Fused));
}

// A traced graph holds the backward operator itself, and may be differentiated in turn.
void backward_autograd_kernel(const Invocation& invocation) {
  if (std::ranges::none_of(invocation.grad_outputs(), is_differentiated) &&
      std::ranges::none_of(tensors_among(invocation.arguments()), is_differentiated)) {
    return invocation.run_below_autograd(invocation.stack);
  }
  // A tracer calls this with the GIL held, and the autograd engine cannot run then.
  TORCH_CHECK(!internals::is_tracing(), "onnxrnn::", invocation.definition.name,
              ": a traced backward pass cannot be differentiated while it is traced again; take "
              "second derivatives outside torch.compile and torch.export");
  const Call call = invocation.parse();
  check_backward(call, invocation.namer(), invocation.grad_outputs(), invocation.needed());
  invocation.finish(gradients_through(portable_forward, call, invocation.namer(),
                                      invocation.grad_outputs(), invocation.needed()));
}

}  // namespace

TORCH_LIBRARY_IMPL(onnxrnn, Autograd, library) {
  register_kernels(library, autograd_kernel, backward_autograd_kernel);
}

}  // namespace onnxrnn::ops
