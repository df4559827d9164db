// The operators that pack a layer's weights, and those that run on packed ones. All are private,
// but users' files hold the latter: add an argument only at the end, with a default.

#include "ops/packed.h"

#include <unordered_map>

#include "cpu/packed.h"
#include "feedforward/layer.h"
#include "ops/autocast.h"
#include "ops/functorch.h"
#include "ops/fused.h"
#include "ops/machine.h"
#include "ops/route.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;

constexpr std::array<std::string_view, 6> kPackable{"lstm",    "gru",    "rnn",
                                                    "nn_lstm", "nn_gru", "nn_rnn"};

// Both running operators take these. The ints repeat the header, which a Meta kernel cannot read.
enum Argument : uint8_t {
  kXArgument,
  kLengthsArgument,
  kHArgument,
  kCArgument,
  kPackedArgument,
  kHiddenArgument,
  kOutputArgument,
  kDirectionsArgument,
  kLayoutArgument,
  kSequencesArgument,
  kResetsArgument,
  kMaskArgument,
};

// Layouts 0 and 1 are ONNX's; 2 and 3 are torch.nn's, without and with batch_first.
// 4 is a cell's, whose input and states are matrices.
template <CellKind Cell>
Call parse_packed(Arguments arguments) {
  const int64_t layout = arguments[kLayoutArgument].toInt();
  const int64_t directions = arguments[kDirectionsArgument].toInt();
  if (layout < 0 || layout > 4) reject("layout must be in [0, 4], got ", layout);
  if (directions != 1 && directions != 2) reject("directions must be 1 or 2, got ", directions);
  OnnxAxes axes = onnx_axes(layout % 2 == 1);
  if (layout >= 2) axes = {axes.x, torch_output_axes(layout == 3), onnx_axes(false).state};
  if (layout == 4) axes.x = axes.state = Axes::of("rc");
  if (layout == 4 && directions != 1) reject("a cell must have 1 direction, got ", directions);

  Call call{.arguments = arguments, .layer = {}};
  call.packed = {std::nullopt, arguments[kHiddenArgument].toInt(),
                 arguments[kOutputArgument].toInt()};
  const bool projects = is_lstm(Cell) && call.packed->output != call.packed->hidden;
  call.layer.cell = projects ? CellKind::ProjectedLstm : Cell;
  call.layer.direction = directions == 2 ? Direction::Bidirectional : Direction::Forward;
  const auto place = [&](Operand operand, int index, Axes where) {
    if (operand == kX || operand >= kFirstOutput || is_tensor(arguments[index])) {
      call.places[operand] = {{index, index}, where};
    }
  };
  place(kX, kXArgument, axes.x);
  place(kLengths, kLengthsArgument, Axes::of("r"));
  place(kInitialH, kHArgument, axes.state);
  place(kInitialC, kCArgument, axes.state);
  place(kResets, kResetsArgument, flag_axes(layout % 2 == 1));
  place(kMask, kMaskArgument, flag_axes(layout % 2 == 1));
  place(kY, 0, axes.y);
  place(kFinalH, 1, axes.state);
  if (is_lstm(Cell)) {
    place(kFinalC, 2, axes.state);
  } else if (call.places[kInitialC].present()) {
    reject("initial_c must be None, as only an LSTM has a cell state");
  }
  call.unwanted[kY] = !arguments[kSequencesArgument].toBool();

  check_packed_input(call.input(kX));
  return call;
}

constexpr std::string_view kParameters =
    "Tensor X, Tensor? sequence_lens, Tensor? initial_h, Tensor? initial_c, Tensor packed, "
    "int hidden_size, int output_size, int directions, int layout, bool return_sequences, "
    "Tensor? resets=None, Tensor? mask=None";
constexpr std::array<Definition, 2> kRunning{{
    {"_packed_lstm", kParameters, "Tensor Y, Tensor Y_h, Tensor Y_c", parse_packed<CellKind::Lstm>},
    {"_packed_rnn", kParameters, "Tensor Y, Tensor Y_h", parse_packed<CellKind::Rnn>},  // a GRU too
}};

Tensors run_packed(Call call, const Namer& name_of) {
  auto& claimed = *call.packed;  // NOLINT(bugprone-unchecked-optional-access): parse sets it
  const PackedBytes bytes(call.arguments[kPackedArgument].toTensor());
  const cpu::PackedLayer packed = cpu::read_packed(bytes.span(), torch_kernels());
  const bool last_first = bytes.meet();
  if (is_lstm(packed.layer.cell) != is_lstm(call.layer.cell) ||
      packed.layer.directions() != call.layer.directions() ||
      packed.sizes.hidden != claimed.hidden || packed.sizes.output != claimed.output) {
    reject("packed must be of this kind of layer, with ", claimed.hidden, " units and ",
           call.layer.directions(), " directions, got another, with ", packed.sizes.hidden, " and ",
           packed.layer.directions());
  }
  call.layer = packed.layer;
  claimed.input = packed.sizes.input;
  return packed_forward(call, name_of, packed, last_first);
}

void run_kernel(const Invocation& invocation) {
  invocation.finish(run_packed(invocation.parse(), invocation.namer()));
}

int32_t run_shim(const Definition& definition, std::initializer_list<c10::IValue> arguments,
                 std::initializer_list<Tensor**> handles) {
  return run_for_package(definition.name, [&] {
    Tensors results = run_packed(definition.parse(arguments), namer_of(definition));
    for (size_t index = 0; Tensor** const handle : handles) {
      hand_over(std::move(results[index++]), handle);
    }
  });
}

c10::IValue optional_tensor(Tensor** tensor) {
  return tensor == nullptr ? c10::IValue() : c10::IValue(**tensor);
}

void packed_autograd_kernel(const Invocation& invocation) {
  if (forward_route(invocation.arguments()) != Derivative::None) {
    reject(
        "packed weights have no gradients, but an input requires one. Call the layer under "
        "torch.no_grad(), or train the one that it was packed from.");
  }
  invocation.run_below_autograd(invocation.stack);
}

// The layer before may have run in half precision.
void packed_autocast_kernel(const Invocation& invocation) {
  const NoAutocast no_autocast;
  for (c10::IValue& argument : std::span(invocation.stack).last(invocation.count())) {
    if (is_tensor(argument) && c10::isReducedFloatingType(argument.toTensor().scalar_type())) {
      argument = argument.toTensor().to(at::kFloat);
    }
  }
  invocation.op.callBoxed(invocation.stack);
}

void other_device_kernel(const Invocation& /*invocation*/) {
  reject(
      "packed weights run only on dense tensors on the CPU. Move the inputs there, or use the "
      "layer that was not packed.");
}

// _pack_NAME(ScalarType weights, Tensor[] grids, <NAME's arguments>) -> Tensor. X gives only the
// input size.
void pack_kernel(const Invocation& invocation) {
  const at::ScalarType storage =
      torch::jit::peek(invocation.stack, 0, invocation.count()).toScalarType();
  const Tensors grids = torch::jit::peek(invocation.stack, 1, invocation.count()).toTensorVector();
  invocation.finish(pack_weights(invocation.parse(), invocation.namer(), storage, grids));
}

// Fake tensors and torch.func's wrappers claim to be on the CPU.
bool has_memory(const Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().device().is_cpu() &&
         (tensor.sym_numel() == 0 || tensor.storage().data() != nullptr);
}

// Returns the name of the type that the weights are stored in.
std::string check_packed(const Tensor& packed) {
  return reporting_as("_check_packed", [&] {
    const PackedBytes bytes(packed);
    const auto type = feedforward::is_feedforward(bytes.span())
                          ? feedforward::read_packed(bytes.span()).storage
                          : cpu::read_packed(bytes.span(), torch_kernels()).storage();
    cpu::check_packed_sum(bytes.span());
    return std::array{"float32", "float64", "float16", "bfloat16", "int8"}[static_cast<int>(type)];
  });
}

}  // namespace

bool is_byte_vector(const Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kByte && is_dense(tensor) &&
         has_memory(tensor) && tensor.dim() == 1 && tensor.is_contiguous() && tensor.is_cpu();
}

PackedBytes::PackedBytes(const Tensor& packed) : packed_(packed) {
  if (!is_byte_vector(packed)) {
    reject(
        "packed must be a contiguous uint8 vector on the CPU, from onnxrnn.prepack or "
        "onnxrnn.freeze, got a ",
        packed.toString());
  }
  const void* data = packed.const_data_ptr();
  if (reinterpret_cast<uintptr_t>(data) % alignof(float) != 0) {
    aligned_ = packed.clone();
    data = aligned_.const_data_ptr();
  }
  span_ = {static_cast<const std::byte*>(data), static_cast<size_t>(packed.numel())};
}

// The checksum takes as long as a step, so a thread checks a tensor only when it first meets it, or
// after PyTorch has written to it.
bool PackedBytes::meet() const {
  struct Met {
    internals::Revision revision;
    bool odd;
  };
  thread_local std::unordered_map<const void*, Met> met;
  thread_local size_t prune_at = 0;
  const auto found = met.find(packed_.const_data_ptr());
  if (found != met.end() && found->second.revision.is_current(packed_)) {
    return found->second.odd = !found->second.odd;
  }
  cpu::check_packed_sum(span_);
  if (met.size() >= prune_at) {
    std::erase_if(met, [](const auto& entry) { return entry.second.revision.is_freed(); });
    prune_at = 2 * met.size() + 16;
  }
  met.insert_or_assign(packed_.const_data_ptr(), Met{internals::Revision(packed_), false});
  return false;
}

void check_packed_input(const Tensor& x) {
  if (!x.defined()) reject("X must be a tensor, got None");
  if (x.scalar_type() != at::kFloat) {
    reject("X must have dtype float32, whatever the weights are stored as, got ",
           dtype_name(x.scalar_type()),
           ": call .float() on it, or use the layer that was not packed");
  }
}

void define_packed(torch::Library& library, const Definition& definition, Kernel cpu, Kernel meta,
                   Kernel vmap) {
  using enum c10::DispatchKey;
  const std::string name(definition.name);
  // The kernels read any strides, so Inductor need not copy an input.
  library.def(schema_of(definition).c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
  for (const auto& [key, kernel] : {std::pair{CPU, cpu},
                                    {Meta, meta},
                                    {FuncTorchBatched, vmap},
                                    {Autograd, packed_autograd_kernel},
                                    {AutocastCPU, packed_autocast_kernel},
                                    {CompositeExplicitAutograd, other_device_kernel}}) {
    library.impl(name.c_str(), torch::dispatch(key, boxed(definition, kernel, 0)));
  }
}

TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  for (const Definition& definition : kRunning) {
    define_packed(library, definition, run_kernel, meta_kernel, packed_vmap_kernel);
  }
  for (const std::string_view name : kPackable) {
    const Definition& definition = definition_named(name);
    library.def(c10::str("_pack_", name, "(ScalarType weights, Tensor[] grids, ",
                         definition.parameters, ") -> Tensor")
                    .c_str());
  }
  library.def("_check_packed(Tensor packed) -> str", check_packed);
}

TORCH_LIBRARY_IMPL(onnxrnn, CPU, library) {
  for (const std::string_view name : kPackable) {
    register_kernel(library, c10::str("_pack_", name), definition_named(name), pack_kernel, 2);
  }
}

ONNXRNN_SHIM aoti_torch_cpu__packed_lstm(Tensor* x, Tensor** lengths, Tensor** h, Tensor** c,
                                         Tensor* packed, int64_t hidden, int64_t output,
                                         int64_t directions, int64_t layout, int32_t sequences,
                                         Tensor** resets, Tensor** mask, Tensor** y, Tensor** y_h,
                                         Tensor** y_c) {
  return run_shim(
      kRunning[0],
      {*x, optional_tensor(lengths), optional_tensor(h), optional_tensor(c), *packed, hidden,
       output, directions, layout, sequences != 0, optional_tensor(resets), optional_tensor(mask)},
      {y, y_h, y_c});
}

ONNXRNN_SHIM aoti_torch_cpu__packed_rnn(Tensor* x, Tensor** lengths, Tensor** h, Tensor** c,
                                        Tensor* packed, int64_t hidden, int64_t output,
                                        int64_t directions, int64_t layout, int32_t sequences,
                                        Tensor** resets, Tensor** mask, Tensor** y, Tensor** y_h) {
  return run_shim(
      kRunning[1],
      {*x, optional_tensor(lengths), optional_tensor(h), optional_tensor(c), *packed, hidden,
       output, directions, layout, sequences != 0, optional_tensor(resets), optional_tensor(mask)},
      {y, y_h});
}

}  // namespace onnxrnn::ops
