#include "ops/composite.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/autocast.h"
#include "ops/lengths.h"
#include "ops/machine.h"
#include "ops/torch_internals.h"
#include "portable/portable.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;

// The tensor's axes that hold time, direction, row and column, in that order.
std::vector<int64_t> canonical_order(Axes axes) {
  std::vector<int64_t> order;
  for (const int axis :
       {axes.time, axes.side_by_side() ? int8_t{-1} : axes.direction, axes.row, axes.column}) {
    if (axis >= 0) order.push_back(axis);
  }
  return order;
}

Tensor one_direction(const Tensor& tensor, Axes axes, int direction, int directions) {
  Tensor result = tensor.permute(canonical_order(axes));
  if (axes.side_by_side()) return result.tensor_split(directions, -1)[direction];
  if (axes.direction >= 0) result = result.select(axes.time >= 0 ? 1 : 0, direction);
  return axes.runs == 1 ? result : result.tensor_split(axes.runs, -1)[axes.run];
}

Tensor all_directions(const Tensors& parts, Axes axes) {
  Tensor joined = parts[0];
  if (axes.side_by_side()) {
    joined = at::cat(parts, -1);
  } else if (axes.direction >= 0) {
    joined = at::stack(parts, axes.time >= 0 ? 1 : 0);
  }
  const std::vector<int64_t> order = canonical_order(axes);
  std::vector<int64_t> inverse(order.size());
  for (size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<int64_t>(i);
  return joined.permute(inverse).contiguous();
}

portable::Directions take_apart(const Call& call, const Namer& name_of) {
  const auto sizes = validate<c10::SymInt>(call, name_of);
  const int directions = call.layer.directions();
  portable::Directions operands;
  for (Operand operand = kX; operand < kFirstOutput; operand = next(operand)) {
    const Placement& place = call.places[operand];
    if (!place.present()) continue;
    if (operand == kLengths) {
      operands[0][operand] = operands[1][operand] =
          checked_lengths(call.input(operand), sizes.steps, name_of(place.index[0]));
      continue;
    }
    for (int d = 0; d < directions; ++d) {
      operands[d][operand] = one_direction(call.input(operand, d), place.axes, d, directions);
    }
  }
  if (call.places[kX].axes.time < 0) operands[0][kX] = operands[0][kX].unsqueeze(0);
  return operands;
}

void widen_halves(const Call& call, portable::Directions& operands) {
  for (portable::Tensors& direction : operands) {
    for (Tensor& tensor : direction) {
      if (tensor.defined() && at::isReducedFloatingType(tensor.scalar_type())) {
        tensor = tensor.to(at::kFloat);
      }
    }
  }
  // With one copy of X, the directions' gradients are summed before they are rounded.
  if (call.layer.directions() == 2 && call.places[kX].axes.direction < 0) {
    operands[1][kX] = operands[0][kX];
  }
}

Tensors run_composite(const Call& call, const Namer& name_of, bool use_aten) {
  const NoAutocast no_autocast;
  const AutocastToFloat under_transforms(call.input(kX).device().type());
  portable::Directions operands = take_apart(call, name_of);
  const portable::OperandSet wanted = call.used();
  if (!use_aten || !call.follows_torch_nn) widen_halves(call, operands);
  use_aten ? portable::run_aten(call.layer, operands)
           : portable::run_steps(call.layer, operands, wanted, interrupt_check());

  Tensors results(call.results());
  for (Operand operand = kFirstOutput; operand < kOperands; operand = next(operand)) {
    const Placement& place = call.places[operand];
    if (!place.present()) continue;
    Tensors parts;
    for (int d = 0; d < call.layer.directions(); ++d) {
      const Tensor& part = operands[d][operand];
      parts.push_back(wanted[operand] ? part : part.slice(0, 0, 0));
    }
    results[place.index[0]] = all_directions(parts, place.axes).to(call.input(kX).scalar_type());
  }
  return results;
}

}  // namespace

Tensors portable_forward(const Call& call, const Namer& name_of) {
  return run_composite(call, name_of, /*use_aten=*/false);
}

Tensors aten_forward(const Call& call, const Namer& name_of) {
  return run_composite(call, name_of, /*use_aten=*/true);
}

Tensors gradients_below_autograd(Forward forward, const Call& call, const Namer& name_of,
                                 const Tensors& grad_outputs, int64_t needed) {
  const internals::WithAutograd with_autograd;
  const at::AutoGradMode no_graph(false);
  Tensors gradients = gradients_through(forward, call, name_of, grad_outputs, needed);
  // An operator's results are contiguous, and alias nothing.
  for (Tensor& gradient : gradients) gradient = gradient.clone(at::MemoryFormat::Contiguous);
  return gradients;
}

Tensors gradients_through(Forward forward, Call call, const Namer& name_of,
                          const Tensors& grad_outputs, int64_t needed) {
  const bool differentiable = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  const NoAutocast no_autocast;
  // Each argument gets a node of its own, or a tensor passed twice would count twice.
  std::vector<c10::IValue> arguments = call.arguments.vec();
  Tensors inputs;
  for (size_t index = 0; index < arguments.size(); ++index) {
    if (!is_needed(needed, index)) continue;
    const Tensor& input = arguments[index].toTensor();
    inputs.push_back(differentiable && input.requires_grad() ? input.alias()
                                                             : input.detach().requires_grad_());
    arguments[index] = inputs.back();
  }
  call.arguments = arguments;

  Tensors outputs;
  Tensors seeds;
  const Tensors results = forward(call, name_of);
  for (size_t index = 0; index < results.size(); ++index) {
    if (!grad_outputs[index].defined() || !results[index].requires_grad()) continue;
    outputs.push_back(results[index]);
    seeds.push_back(grad_outputs[index]);
  }
  Tensors gradients(inputs.size());
  if (!outputs.empty()) {
    gradients = torch::autograd::grad(outputs, inputs, seeds, differentiable, differentiable, true);
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!gradients[index].defined()) gradients[index] = at::zeros_like(inputs[index]);
  }
  return gradients;
}

}  // namespace onnxrnn::ops
