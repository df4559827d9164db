#pragma once

// One call of any of the layer operators. The kernels are boxed and generic: each operator only
// says, in its Definition, what its attributes mean and where its operands lie.

#include <ATen/core/ivalue.h>
#include <c10/util/ArrayRef.h>

#include <array>
#include <bitset>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/layer.h"
#include "core/shape.h"

namespace onnxrnn::ops {

using Tensors = std::vector<at::Tensor>;
using Arguments = c10::ArrayRef<c10::IValue>;

struct Placement {
  // For each direction, the number of the argument or result; -1 when the call has none.
  std::array<int, 2> index{-1, -1};
  Axes axes;

  bool present() const { return index[0] >= 0; }
};

// The sizes of packed weights, which are no operand.
struct PackedSizes {
  std::optional<int64_t> input;
  int64_t hidden;
  int64_t output;
};

struct Call {
  Arguments arguments;
  Layer layer;
  std::array<Placement, kOperands> places{};
  std::bitset<kOperands> unwanted{};  // results that come back with no time steps
  std::optional<int64_t> hidden_size{};
  std::optional<PackedSizes> packed{};
  // Half types may run as they are in ATen's own operators, as they do in torch.nn.
  bool follows_torch_nn = false;

  const at::Tensor& input(Operand operand, int direction = 0) const {
    return arguments[places[operand].index[direction]].toTensor();
  }
  int results() const;
  // The inputs that are given, and the results that are wanted.
  std::bitset<kOperands> used() const;
};

struct Definition {
  std::string_view name;
  std::string_view parameters;
  std::string_view results;
  Call (*parse)(Arguments);
};

std::span<const Definition> definitions();
const Definition& definition_named(std::string_view name);

constexpr Operand next(Operand operand) {
  return static_cast<Operand>(operand + 1);
}

inline bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

std::string dtype_name(at::ScalarType type);
bool is_dense(const at::Tensor& tensor);
[[noreturn]] void reject_as_not_dense(std::string_view name, const at::Tensor& tensor);

// Gives an argument's name from its number.
using Namer = std::function<std::string(int)>;

// Checks every rank, shape, dtype and device. Dim is int64_t or c10::SymInt.
template <class Dim>
Sizes<Dim> validate(const Call& call, const Namer& name_of);

template <class Dim>
std::array<Dim, 4> result_shape(const Call& call, Operand operand, Sizes<Dim> sizes) {
  if (call.unwanted[operand]) sizes.steps = 0;
  return shape_of(operand, call.places[operand].axes, call.layer, sizes);
}

inline bool is_needed(int64_t needed, size_t argument) {
  return ((needed >> argument) & 1) != 0;
}

// Checks a backward operator's own arguments, and the layer's.
void check_backward(const Call& call, const Namer& name_of, const Tensors& grad_outputs,
                    int64_t needed);

// Reads lengths on the host, and checks that each is in [0, steps].
std::vector<int64_t> read_lengths(const at::Tensor& lengths, int64_t steps, std::string_view name);

}  // namespace onnxrnn::ops
