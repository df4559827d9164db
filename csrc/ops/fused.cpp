#include "ops/fused.h"

#include "core/error.h"
#include "cpu/scratch.h"
#include "ops/machine.h"
#include "ops/torch_internals.h"

namespace onnxrnn::ops {
namespace {

cpu::ElementType element_type(at::ScalarType type) {
  if (type == at::kFloat) return cpu::ElementType::Float32;
  if (type == at::kBool) return cpu::ElementType::Int8;
  if (type == at::kDouble) return cpu::ElementType::Float64;
  if (type == at::kHalf) return cpu::ElementType::Float16;
  TORCH_INTERNAL_ASSERT(type == at::kBFloat16, "no kernel reads ", type);
  return cpu::ElementType::BFloat16;
}

at::Tensor uninitialised(at::IntArrayRef shape, at::ScalarType type, bool will_be_filled = true) {
  at::Tensor tensor = internals::empty(shape, type);
  if (will_be_filled) cpu::prefer_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

// A validated call as the engine's Problem.
class Binding {
 public:
  Binding(const Call& call, const Namer& name_of)
      : problem{.layer = call.layer,
                .sizes = validate<int64_t>(call, name_of),
                .wide = call.input(kX).scalar_type() == at::kDouble,
                .lengths = {},
                .views = {},
                .may_round = call.input(kX).scalar_type() == at::kBFloat16},
        call_(call) {
    if (call.places[kLengths].present()) {
      lengths_ = read_lengths(call.input(kLengths), problem.sizes.steps,
                              name_of(call.places[kLengths].index[0]));
      problem.lengths = lengths_;
    }
    bind(problem.views, kX, kFirstOutput,
         [&](int index, int) -> const at::Tensor& { return call.arguments[index].toTensor(); });
  }

  // Points the views of operands [begin, end) at tensor_at(its number, direction).
  template <class TensorAt>
  void bind(cpu::Views& views, Operand begin, Operand end, const TensorAt& tensor_at) {
    for (Operand operand = begin; operand < end; operand = next(operand)) {
      const Placement& place = call_.places[operand];
      if (!place.present() || operand == kLengths) continue;
      for (int direction = 0; direction < call_.layer.directions(); ++direction) {
        const at::Tensor& tensor = tensor_at(place.index[direction], direction);
        if (!tensor.defined()) continue;
        views[direction][operand].type = element_type(tensor.scalar_type());
        if (tensor.numel() > 0)
          views[direction][operand] = view(aligned(tensor), operand, direction);
      }
    }
  }

  Tensors make_results() {
    Tensors results(call_.results());
    for (Operand operand = kFirstOutput; operand < kOperands; operand = next(operand)) {
      const Placement& place = call_.places[operand];
      if (!place.present()) continue;
      const auto shape = result_shape(call_, operand, problem.sizes);
      results[place.index[0]] = uninitialised(at::IntArrayRef(shape.data(), place.axes.rank),
                                              call_.input(kX).scalar_type());
    }
    bind(problem.views, kFirstOutput, kOperands,
         [&](int index, int) -> const at::Tensor& { return results[index]; });
    return results;
  }

  at::ScalarType arithmetic_type() const { return problem.wide ? at::kDouble : at::kFloat; }

  cpu::Problem problem;

 private:
  const at::Tensor& aligned(const at::Tensor& tensor) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    return (address & (tensor.itemsize() - 1)) == 0 ? tensor : copies_.emplace_back(tensor.clone());
  }

  cpu::View view(const at::Tensor& tensor, Operand operand, int direction) const {
    const Axes axes = call_.places[operand].axes;
    const at::IntArrayRef strides = tensor.strides();
    const auto stride = [&](int axis) { return axis < 0 ? 0 : strides[axis]; };
    const int64_t run =
        extent_of(operand, call_.layer, problem.sizes).columns * stride(axes.column);
    const int64_t offset =
        axes.run * run + direction * (axes.side_by_side() ? run : stride(axes.direction));
    // The engine writes only to tensors that this file has allocated.
    auto* const bytes = static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
    return {bytes + offset * tensor.element_size(), element_type(tensor.scalar_type()),
            stride(axes.time), stride(axes.row), stride(axes.column)};
  }

  const Call& call_;
  std::vector<int64_t> lengths_;
  Tensors copies_;
};

}  // namespace

Tensors fused_forward(const Call& call, const Namer& name_of, at::Tensor* records) {
  Binding binding(call, name_of);
  cpu::Problem& problem = binding.problem;
  Tensors results = binding.make_results();

  const cpu::Machine machine = torch_machine();
  if (records != nullptr) {
    // Padding has no records, and on small pages it takes no memory either.
    *records = uninitialised({call.layer.directions(), problem.sizes.steps, problem.sizes.batch,
                              cpu::record_size(problem, machine)},
                             binding.arithmetic_type(), problem.lengths.empty());
    problem.records = records->mutable_data_ptr();
  }
  cpu::forward(problem, machine);
  return results;
}

cpu::ElementType storage_type(at::ScalarType weights) {
  if (weights == at::kChar) return cpu::ElementType::Int8;
  if (weights != at::kFloat && weights != at::kHalf && weights != at::kBFloat16) {
    reject("weights must be float32, float16, bfloat16 or int8, got ", dtype_name(weights));
  }
  return element_type(weights);
}

at::Tensor pack_weights(const Call& call, const Namer& name_of, at::ScalarType weights,
                        at::TensorList grids) {
  const cpu::ElementType storage = storage_type(weights);
  const Binding binding(call, name_of);
  if (call.input(kX).scalar_type() != at::kFloat) reject("only float32 tensors can be packed");
  const int64_t size = cpu::packed_size(binding.problem, storage, torch_kernels());
  at::Tensor packed = uninitialised({size}, at::kByte);
  cpu::write_packed(binding.problem, storage, torch_kernels(),
                    {static_cast<std::byte*>(packed.mutable_data_ptr()), static_cast<size_t>(size)},
                    grids_of<2>(grids, binding.problem.sizes.hidden * call.layer.gates() *
                                           call.layer.directions()));
  return packed;
}

Tensors packed_forward(const Call& call, const Namer& name_of, const cpu::PackedLayer& packed,
                       bool last_first) {
  Binding binding(call, name_of);
  Tensors results = binding.make_results();
  binding.problem.packed = &packed;
  binding.problem.last_first = last_first;
  cpu::forward(binding.problem, torch_machine());
  return results;
}

Tensors fused_backward(const Call& call, const Namer& name_of, const at::Tensor& records,
                       const Tensors& grad_outputs, int64_t needed) {
  Binding binding(call, name_of);
  // A saved-tensor hook may have returned the records in another dtype or layout.
  const at::Tensor plain_records = records.to(binding.arithmetic_type()).contiguous();
  binding.problem.records = const_cast<void*>(plain_records.const_data_ptr());

  const auto zeros_like = [&](size_t index) {
    return uninitialised(call.arguments[index].toTensor().sizes(), binding.arithmetic_type())
        .zero_();
  };
  Tensors sums(call.arguments.size());
  for (size_t index = 0; index < sums.size(); ++index) {
    if (is_needed(needed, index)) sums[index] = zeros_like(index);
  }
  // Both directions add to X's gradient, perhaps at once, so the second has a tensor of its own.
  const int x_index = call.places[kX].index[0];
  const at::Tensor second_x =
      sums[x_index].defined() && call.layer.directions() == 2 ? zeros_like(x_index) : at::Tensor();

  cpu::Views gradients{};
  binding.bind(gradients, kX, kFirstOutput, [&](int index, int direction) -> const at::Tensor& {
    return index == x_index && direction == 1 ? second_x : sums[index];
  });
  binding.bind(gradients, kFirstOutput, kOperands,
               [&](int index, int) -> const at::Tensor& { return grad_outputs[index]; });
  cpu::backward(binding.problem, gradients, torch_machine());
  if (second_x.defined()) sums[x_index].add_(second_x);

  Tensors results;
  for (const at::Tensor& sum : sums) {
    if (sum.defined()) results.push_back(sum.to(call.input(kX).scalar_type()));
  }
  return results;
}

}  // namespace onnxrnn::ops
