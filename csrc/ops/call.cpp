#include "ops/call.h"

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "core/error.h"

namespace onnxrnn::ops {
namespace {

bool expect_equal(int64_t a, int64_t b) {
  return a == b;
}

// A size that depends on data cannot be compared while tracing; it is asserted at run time.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

template <class Dim>
class Validator {
 public:
  Validator(const Call& call, const Namer& name_of) : call_(call), name_of_(name_of) {}

  Sizes<Dim> run() const {
    for_each_input([&](Operand operand, int index) { check_kind(operand, index); });
    const Sizes<Dim> sizes = read_sizes();
    for_each_input([&](Operand operand, int index) { check_shape(operand, index, sizes); });
    if (call_.hidden_size && !expect_equal(sizes.hidden, Dim(*call_.hidden_size))) {
      reject("hidden_size must equal the last dimension of ", name(kR), ", ", sizes.hidden,
             ", got ", *call_.hidden_size);
    }
    return sizes;
  }

 private:
  template <class Check>
  void for_each_input(const Check& check) const {
    for (Operand operand = kX; operand < kFirstOutput; operand = next(operand)) {
      const auto [first, second] = call_.places[operand].index;
      if (first >= 0) check(operand, first);
      if (second != first) check(operand, second);
    }
  }

  std::string name(Operand operand) const { return name_of_(call_.places[operand].index[0]); }
  std::string letters(Operand operand) const {
    return shape_in_letters(operand, call_.places[operand].axes, call_.layer);
  }
  static c10::ArrayRef<Dim> shape(const at::Tensor& tensor) {
    return at::symint::sizes<Dim>(tensor);
  }

  void check_kind(Operand operand, int index) const {
    const at::Tensor& tensor = call_.arguments[index].toTensor();
    const at::Tensor& x = call_.input(kX);
    if (!tensor.defined()) reject(name_of_(index), " must be a tensor, got None");
    if (!is_dense(tensor)) reject_as_not_dense(name_of_(index), tensor);
    const at::ScalarType type = tensor.scalar_type();
    if (operand == kLengths) {
      if (type != at::kInt && type != at::kLong) {
        reject(name_of_(index), " must have dtype int32 or int64, got ", dtype_name(type));
      }
    } else if (is_flag(operand)) {
      if (type != at::kBool)
        reject(name_of_(index), " must have dtype bool, got ", dtype_name(type));
    } else if (operand == kX) {
      if (type != at::kFloat && type != at::kDouble && type != at::kHalf && type != at::kBFloat16) {
        reject(name_of_(index), " must have dtype float32, float64, float16 or bfloat16, got ",
               dtype_name(type));
      }
    } else if (type != x.scalar_type()) {
      reject(name_of_(index), " must have the dtype of ", name(kX), ", ",
             dtype_name(x.scalar_type()), ", got ", dtype_name(type));
    }
    if (tensor.device() != x.device() &&
        !((operand == kLengths || is_flag(operand)) && tensor.is_cpu())) {
      reject(name_of_(index), " must be on the device of ", name(kX), ", ", x.device(), ", got ",
             tensor.device());
    }
    const int rank = call_.places[operand].axes.rank;
    if (tensor.dim() != rank) {
      reject(name_of_(index), " must have ", rank, rank == 1 ? " dimension, " : " dimensions, ",
             letters(operand), ", got shape ", shape(tensor));
    }
  }

  Operand source_of_hidden() const {
    if (call_.places[kProjection].present()) return kProjection;
    return call_.places[kR].present() ? kR : kW;
  }

  Sizes<Dim> read_sizes() const {
    const auto size = [&](Operand operand, int8_t Axes::* axis) -> Dim {
      const int8_t place = call_.places[operand].axes.*axis;
      return place < 0 ? Dim(1) : shape(call_.input(operand))[place];  // a cell has no time axis
    };
    if (const auto& packed = call_.packed) {
      return {size(kX, &Axes::time), size(kX, &Axes::row),
              packed->input ? Dim(*packed->input) : size(kX, &Axes::column), Dim(packed->hidden),
              Dim(packed->output)};
    }
    const Operand source = source_of_hidden();
    const Dim hidden = source == kW ? size(kW, &Axes::row) / int64_t{call_.layer.gates()}
                                    : size(source, &Axes::column);
    if constexpr (std::is_same_v<Dim, int64_t>) {
      // A tensor without elements may claim any size; its multiples must not overflow.
      if (hidden > INT64_MAX / 64) reject(name(source), " has too large a hidden size, ", hidden);
    }
    return {size(kX, &Axes::time), size(kX, &Axes::row), size(kX, &Axes::column), hidden,
            source == kProjection ? size(kR, &Axes::column) : hidden};
  }

  std::string origin_of_sizes(Axes axes) const {
    if (call_.packed) {
      return c10::str(" (T and N come from ", name(kX), ", the rest from the packed weights)");
    }
    return c10::str(" (T, N and I come from ", name(kX), ", H from ", name(source_of_hidden()),
                    source_of_hidden() == kProjection ? ", Q from " + name(kR) : "",
                    axes.direction >= 0 ? ", D from the direction)" : ")");
  }

  void check_shape(Operand operand, int index, const Sizes<Dim>& sizes) const {
    const Axes axes = call_.places[operand].axes;
    const auto storage = shape_of(operand, axes, call_.layer, sizes);
    const c10::ArrayRef<Dim> expected(storage.data(), axes.rank);
    const auto actual = shape(call_.arguments[index].toTensor());
    for (int axis = 0; axis < axes.rank; ++axis) {
      if (expect_equal(actual[axis], expected[axis])) continue;
      const bool shared_state =
          (operand == kInitialH || operand == kInitialC) && axis == axes.row && actual[axis] == 1;
      reject(
          name_of_(index), " must have shape ", letters(operand), " = ", expected, ", got ", actual,
          shared_state ? "; a state of batch 1 is not broadcast to a larger batch: expand it" : "",
          origin_of_sizes(axes));
    }
  }

  const Call& call_;
  const Namer& name_of_;
};

}  // namespace

std::string dtype_name(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

bool is_dense(const at::Tensor& tensor) {
  return !tensor.is_nested() && tensor.layout() == at::kStrided;
}

void reject_as_not_dense(std::string_view name, const at::Tensor& tensor) {
  reject(name, " must be a dense tensor, got a ",
         tensor.is_nested() ? "nested" : c10::str(tensor.layout()), " one");
}

int Call::results() const {
  return static_cast<int>(std::count_if(places.begin() + kFirstOutput, places.end(),
                                        [](const Placement& place) { return place.present(); }));
}

std::bitset<kOperands> Call::used() const {
  std::bitset<kOperands> present;
  for (int operand = 0; operand < kOperands; ++operand)
    present[operand] = places[operand].present();
  return present & ~unwanted;
}

template <class Dim>
Sizes<Dim> validate(const Call& call, const Namer& name_of) {
  return Validator<Dim>(call, name_of).run();
}

template Sizes<int64_t> validate(const Call&, const Namer&);
template Sizes<c10::SymInt> validate(const Call&, const Namer&);

void check_backward(const Call& call, const Namer& name_of, const Tensors& grad_outputs,
                    int64_t needed) {
  const auto sizes = validate<c10::SymInt>(call, name_of);
  const at::Tensor& x = call.input(kX);
  if (std::ssize(grad_outputs) != call.results()) {
    reject("grad_outputs must have ", call.results(), " items, got ", grad_outputs.size());
  }
  for (Operand operand = kFirstOutput; operand < kOperands; operand = next(operand)) {
    const Placement& place = call.places[operand];
    if (!place.present() || !grad_outputs[place.index[0]].defined()) continue;
    const at::Tensor& gradient = grad_outputs[place.index[0]];
    const auto storage = result_shape(call, operand, sizes);
    const c10::SymIntArrayRef shape(storage.data(), place.axes.rank);
    const auto same = [](const auto& a, const auto& b) { return expect_equal(a, b); };
    if (!std::ranges::equal(gradient.sym_sizes(), shape, same) ||
        gradient.scalar_type() != x.scalar_type() || gradient.device() != x.device()) {
      reject("grad_outputs[", place.index[0], "] must be a ", x.toString(), " of shape ", shape,
             ", got a ", gradient.toString(), " of shape ", gradient.sym_sizes());
    }
  }
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    const c10::IValue& argument = call.arguments[index];
    if (is_needed(needed, index) &&
        !(is_tensor(argument) && argument.toTensor().is_floating_point())) {
      reject("needed must name only floating-point tensors, got ",
             name_of(static_cast<int>(index)));
    }
  }
}

std::vector<int64_t> read_lengths(const at::Tensor& lengths, int64_t steps, std::string_view name) {
  const at::Tensor host = lengths.is_cpu() ? lengths : lengths.cpu();
  const auto* const bytes = static_cast<const std::byte*>(host.const_data_ptr());
  const int64_t stride = host.stride(0) * host.element_size();
  const auto read = [&]<class Integer>(int64_t n, Integer value) {
    std::memcpy(&value, bytes + n * stride, sizeof(value));  // it may be unaligned
    return int64_t{value};
  };
  std::vector<int64_t> values(host.size(0));
  for (int64_t n = 0; n < std::ssize(values); ++n) {
    values[n] = host.scalar_type() == at::kInt ? read(n, int32_t{}) : read(n, int64_t{});
    if (values[n] < 0 || values[n] > steps) {
      reject(name, "[", n, "] must be in [0, T] = [0, ", steps, "], got ", values[n]);
    }
  }
  return values;
}

}  // namespace onnxrnn::ops
