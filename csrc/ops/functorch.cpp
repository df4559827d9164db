// torch.vmap's axis joins the batch.

#include "ops/functorch.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "ops/autocast.h"
#include "ops/composite.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;

// For each argument or result, the axis that holds its batch; -1 for none.
using BatchAxes = std::vector<int>;

class MappedCall {
 public:
  explicit MappedCall(const Invocation& invocation)
      : invocation_(invocation),
        arguments_(invocation.count(), -1),
        results_(invocation.op.schema().returns().size(), -1) {
    for (const c10::IValue& argument : invocation.arguments()) {
      const auto* const batched = batched_in(argument);
      if (batched == nullptr || batched->level() <= level_) continue;
      level_ = batched->level();
      size_ = batched->value().sym_size(batched->bdim());
    }
  }

  void read_axes(const Call& call) {
    for (Operand operand = kX; operand < kOperands; operand = next(operand)) {
      const Placement& place = call.places[operand];
      const bool is_weight = operand > kX && operand < kLengths;
      if (!place.present() || is_weight) continue;
      (operand < kFirstOutput ? arguments_ : results_)[place.index[0]] = place.axes.row;
    }
  }

  void use_first_axes() { arguments_[0] = results_[0] = 0; }

  bool maps_weights() const {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      if (arguments_[index] < 0 && is_mapped(invocation_.arguments()[index])) return true;
    }
    return false;
  }

  // Then results come back wrapped, and the wrapper's level cannot be read from here.
  bool is_under_grad() const {
    const internals::WithoutKeys below(c10::DispatchKey::FuncTorchBatched);
    return std::ranges::any_of(invocation_.arguments(), [&](const c10::IValue& each) {
      return is_tensor(each) &&
             unwrapped(each).key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
    });
  }

  // With mapped weights: whether a fused call for each member beats the portable loop on all.
  bool members_repay_calls(const Call& call, const Sizes<c10::SymInt>& sizes) const {
    constexpr int64_t kMembersOfStep = 16;   // whose calls cost as much as a portable step's
    constexpr int64_t kWorkOfCall = 20'000;  // in one gate's multiply-adds
    const c10::SymInt work =
        sizes.steps * sizes.batch * sizes.hidden * (sizes.input + sizes.hidden);
    if (!call.input(kX).is_cpu() || size_.is_symbolic() || size_ == 0) return false;
    return work.is_symbolic() || sizes.steps.is_symbolic() || work > kWorkOfCall ||
           size_ <= kMembersOfStep * sizes.steps;
  }

  // Without `joins`, the mapped axis goes before the batch's, and stays apart.
  void run(bool joins = true) const {
    const internals::WithoutKeys below(c10::DispatchKey::FuncTorchBatched);
    torch::jit::Stack& stack = invocation_.stack;
    if (maps_weights()) return run_each_slice();
    c10::SymInt batch = 0;
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const int axis = arguments_[index];
      if (axis < 0) continue;
      c10::IValue& argument = torch::jit::peek(stack, index, arguments_.size());
      const Tensor apart = unwrapped(argument).movedim(0, axis);
      if (joins) batch = apart.sym_size(axis + 1);
      argument = joins ? apart.flatten(axis, axis + 1) : apart;
    }
    invocation_.op.callBoxed(stack);
    for (size_t index = 0; index < results_.size(); ++index) {
      c10::IValue& result = torch::jit::peek(stack, index, results_.size());
      const int axis = results_[index];
      const Tensor& whole = result.toTensor();
      result = internals::make_batched(joins ? whole.unflatten_symint(axis, {size_, batch}) : whole,
                                       axis, level_);
    }
  }

 private:
  static const internals::Batched* batched_in(const c10::IValue& value) {
    return is_tensor(value) ? internals::batched_in(value.toTensor()) : nullptr;
  }

  bool is_mapped(const c10::IValue& value) const {
    const auto* const batched = batched_in(value);
    return batched != nullptr && batched->level() == level_;
  }

  // With the mapped axis first.
  Tensor unwrapped(const c10::IValue& value) const {
    if (is_mapped(value)) return batched_in(value)->value().movedim(batched_in(value)->bdim(), 0);
    const Tensor& inner = value.toTensor();
    c10::SymDimVector sizes{size_};
    sizes.append(inner.sym_sizes().begin(), inner.sym_sizes().end());
    return inner.expand_symint(sizes);
  }

  void run_each_slice() const {
    std::vector<Tensors> slices(results_.size());
    std::vector<Tensors> members;  // cut at once, or each would get a gradient as large as all
    for (const c10::IValue& each : invocation_.arguments()) {
      members.push_back(is_mapped(each) ? unwrapped(each).unbind() : Tensors());
    }
    for (int64_t slice = 0; slice < size_.guard_int(__FILE__, __LINE__); ++slice) {
      torch::jit::Stack own = invocation_.arguments().vec();
      for (size_t index = 0; index < own.size(); ++index) {
        if (!members[index].empty()) own[index] = members[index][slice].contiguous();
      }
      invocation_.op.callBoxed(own);
      for (size_t index = 0; index < own.size(); ++index) {
        slices[index].push_back(own[index].toTensor());
      }
    }
    torch::jit::drop(invocation_.stack, invocation_.count());
    for (const Tensors& each : slices) {
      invocation_.stack.emplace_back(internals::make_batched(at::stack(each), 0, level_));
    }
  }

  const Invocation& invocation_;
  int64_t level_ = 0;
  c10::SymInt size_ = 0;
  BatchAxes arguments_;
  BatchAxes results_;
};

void vmap_kernel(const Invocation& invocation) {
  cast_for_autocast(invocation);  // this key comes before autocast's
  const Call call = invocation.parse();
  // Now, while the sizes are still the caller's.
  const auto sizes = validate<c10::SymInt>(call, invocation.namer());
  MappedCall mapped(invocation);
  mapped.read_axes(call);
  if (mapped.is_under_grad() ||
      (mapped.maps_weights() && !mapped.members_repay_calls(call, sizes))) {
    return invocation.finish(portable_forward(call, invocation.namer()));
  }
  mapped.run();
}

}  // namespace

void packed_vmap_kernel(const Invocation& invocation) {
  const Call call = invocation.parse();
  validate<c10::SymInt>(call, invocation.namer());
  MappedCall mapped(invocation);
  mapped.read_axes(call);
  mapped.run();
}

void map_first_argument(const Invocation& invocation, bool has_batch) {
  MappedCall mapped(invocation);
  mapped.use_first_axes();
  mapped.run(has_batch);
}

TORCH_LIBRARY_IMPL(onnxrnn, FuncTorchBatched, library) {
  register_kernels(library, vmap_kernel);
}

}  // namespace onnxrnn::ops
