// The private operator behind frozen convolutions and linear layers. Users' files hold its calls:
// add an argument only at the end, with a default.

#include "cpu/scratch.h"
#include "feedforward/layer.h"
#include "ops/functorch.h"
#include "ops/fused.h"
#include "ops/machine.h"
#include "ops/packed.h"

namespace onnxrnn::feedforward {
namespace {

using at::Tensor;

constexpr ops::Definition kDefinition{"_packed_feedforward", "Tensor X, Tensor packed, int[] form",
                                      "Tensor", nullptr};
constexpr std::array<std::string_view, 9> kActivationNames{
    "none", "clip", "leaky", "sigmoid", "tanh", "hardswish", "silu", "elu", "glu"};

// A symbolic size is left to the real call, as a check would tie an export to the example's.
std::optional<int64_t> known(int64_t size) {
  return size;
}
std::optional<int64_t> known(const c10::SymInt& size) {
  return size.maybe_as_int();
}

template <class Dim>
struct Result {
  c10::SmallVector<Dim, 5> sizes;
  c10::SmallVector<Dim, 5> strides;
};

template <class Dim>
Result<Dim> result_of(const Form& form, const Tensor& x, c10::ArrayRef<Dim> sizes) {
  ops::check_packed_input(x);
  const int rank = static_cast<int>(sizes.size());
  const int channel_axis = rank - 1 - form.rank;
  if (channel_axis < 0 || (form.rank > 0 && channel_axis > 1) ||
      known(sizes[channel_axis]).value_or(form.inputs) != form.inputs) {
    reject("X must have shape [", form.rank > 0 ? "batch, " : "..., ", form.inputs,
           std::array{"", ", length", ", height, width"}[form.rank], "], got ", sizes);
  }
  Result<Dim> result{{sizes.begin(), sizes.end()}, c10::SmallVector<Dim, 5>(rank)};
  result.sizes[channel_axis] = form.outputs;
  for (int axis = channel_axis + 1; axis < rank; ++axis) {
    const int64_t least = form.least_size(axis - rank + 2);
    if (known(sizes[axis]).value_or(least) < least) {
      reject("axis ", axis, " of X must have a size of at least ", least,
             " for this convolution, got shape ", sizes);
    }
    result.sizes[axis] = form.output_size(axis - rank + 2, sizes[axis]);
  }
  Dim stride = 1;
  const auto place = [&](int axis) {
    result.strides[axis] = stride;
    if (axis > 0 || form.channels_last != 0) stride = stride * result.sizes[axis];
  };
  if (form.channels_last != 0) place(channel_axis);
  for (int axis = rank - 1; axis >= 0; --axis) {
    if (axis != channel_axis || form.channels_last == 0) place(axis);
  }
  return result;
}

// A linear layer's leading axes are its images; they must be at most three, or contiguous.
template <class T>
Images<T> images_of(const Tensor& tensor, T* data, int window_rank) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  const int rank = static_cast<int>(sizes.size());
  const int channel_axis = rank - 1 - window_rank;
  Images<T> images{data, {1, 1, 1}, {}, sizes[channel_axis] == 1 ? 1 : strides[channel_axis]};
  for (int axis = rank - 1, place = 2; axis >= 0; --axis) {
    if (axis == channel_axis) continue;
    if (window_rank > 0 && axis < channel_axis) place = 0;
    const int own = std::max(place--, 0);
    // An axis of size 1 may have any stride, in a contiguous tensor too.
    if (images.sizes[own] == 1) images.strides[own] = strides[axis];
    images.sizes[own] *= sizes[axis];
  }
  return images;
}

Tensor forward(const Tensor& given, const Tensor& packed, std::span<const int64_t> numbers) {
  const ops::PackedBytes bytes(packed);
  const Layer layer = read_packed(bytes.span());
  const bool last_first = bytes.meet();
  const auto own = std::bit_cast<std::array<int32_t, kFormSize>>(layer.form);
  if (!std::ranges::equal(own, numbers)) {
    reject("packed must be of a layer of form ", at::IntArrayRef(numbers.data(), numbers.size()),
           ", got one of ", c10::ArrayRef<int32_t>(own));
  }
  const auto result = result_of(layer.form, given, given.sizes());
  Tensor y = ops::internals::empty_strided(result.sizes, result.strides, at::kFloat);
  cpu::prefer_huge_pages(y.mutable_data_ptr(), y.nbytes());
  Tensor copy;
  if ((given.dim() > 4 && !given.is_contiguous()) ||
      reinterpret_cast<uintptr_t>(given.const_data_ptr()) % alignof(float) != 0) {
    copy = given.clone(at::MemoryFormat::Contiguous);
  }
  const Tensor& x = copy.defined() ? copy : given;
  run(layer, images_of(x, static_cast<const float*>(x.const_data_ptr()), layer.form.rank),
      images_of(y, static_cast<float*>(y.mutable_data_ptr()), layer.form.rank),
      ops::torch_machine(), last_first);
  return y;
}

void cpu_kernel(const ops::Invocation& invocation) {
  const ops::Arguments arguments = invocation.arguments();
  c10::SmallVector<int64_t, kFormSize> form;
  for (const c10::IValue& number : arguments[2].toListRef()) form.push_back(number.toInt());
  invocation.finish(forward(arguments[0].toTensor(), arguments[1].toTensor(), form));
}

void meta_kernel(const ops::Invocation& invocation) {
  const Tensor& x = invocation.arguments()[0].toTensor();
  const Form form = parse_form(invocation.arguments()[2].toIntVector());
  const auto result = result_of(form, x, x.sym_sizes());
  invocation.finish(x.new_empty_strided_symint(result.sizes, result.strides));
}

void vmap_kernel(const ops::Invocation& invocation) {
  const Tensor& x = invocation.arguments()[0].toTensor();
  const Form form = parse_form(invocation.arguments()[2].toIntVector());
  result_of(form, x, x.sym_sizes());  // for its checks
  ops::map_first_argument(invocation, form.rank > 0 && x.dim() == form.rank + 2);
}

Tensor pack(at::ScalarType storage, const Tensor& weight, const Tensor& bias, const Tensor& slopes,
            at::TensorList grids, at::IntArrayRef numbers, std::string_view activation, double low,
            double high) {
  return ops::reporting_as("_pack_feedforward", [&] {
    const auto kind = std::ranges::find(kActivationNames, activation) - kActivationNames.begin();
    const Description description{.storage = ops::storage_type(storage),
                                  .activation = static_cast<Activation>(kind),
                                  .form = parse_form({numbers.data(), numbers.size()}),
                                  .low = static_cast<float>(low),
                                  .high = static_cast<float>(high)};
    const int64_t size = packed_size(description);
    const Form& form = description.form;
    const int64_t rows =
        int64_t{form.outputs} * (description.activation == Activation::Glu ? 2 : 1);
    const auto floats = [](const Tensor& tensor, const char* name, int64_t count) {
      if (tensor.scalar_type() != at::kFloat || !tensor.is_contiguous() ||
          tensor.numel() != count) {
        reject(name, " must be ", count, " contiguous floats, got a ", tensor.toString(),
               " of shape ", tensor.sizes());
      }
      return tensor.const_data_ptr<float>();
    };
    Tensor packed = ops::internals::empty({size}, at::kByte);
    write_packed(description,
                 {floats(weight, "weight", rows * (form.inputs / form.groups) * form.taps()),
                  floats(bias, "bias", rows), floats(slopes, "slopes", rows),
                  ops::grids_of<1>(grids, rows)[0]},
                 ops::torch_kernels(),
                 {static_cast<std::byte*>(packed.mutable_data_ptr()), static_cast<size_t>(size)});
    return packed;
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  ops::define_packed(library, kDefinition, cpu_kernel, meta_kernel, vmap_kernel);
  library.def(
      "_pack_feedforward(ScalarType weights, Tensor weight, Tensor bias, Tensor slopes, "
      "Tensor[] grids, int[] form, str activation, float low, float high) -> Tensor");
  library.impl("_pack_feedforward", torch::dispatch(c10::DispatchKey::CPU, pack));
}

ONNXRNN_SHIM aoti_torch_cpu__packed_feedforward(Tensor* x, Tensor* packed, const int64_t* form,
                                                int64_t count, Tensor** y) {
  return ops::run_for_package(kDefinition.name, [&] {
    ops::hand_over(forward(*x, *packed, {form, static_cast<size_t>(count)}), y);
  });
}

}  // namespace onnxrnn::feedforward
