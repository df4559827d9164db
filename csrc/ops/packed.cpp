// The operators that pack a layer's weights, and those that run on packed ones. All are private,
// but users' files hold the latter: add an argument only at the end, with a default.

#include <ATen/core/LegacyTypeDispatch.h>

#include <unordered_map>

#include "cpu/packed.h"
#include "ops/autocast.h"
#include "ops/fused.h"
#include "ops/machine.h"
#include "ops/registration.h"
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
};

// Layouts 0 and 1 are ONNX's; 2 and 3 are torch.nn's, without and with batch_first.
template <CellKind Cell>
Call parse(Arguments arguments) {
  const int64_t layout = arguments[kLayoutArgument].toInt();
  const int64_t directions = arguments[kDirectionsArgument].toInt();
  if (layout < 0 || layout > 3) reject("layout must be in [0, 3], got ", layout);
  if (directions != 1 && directions != 2) reject("directions must be 1 or 2, got ", directions);
  OnnxAxes axes = onnx_axes(layout % 2 == 1);
  if (layout >= 2) axes = {axes.x, torch_output_axes(layout == 3), onnx_axes(false).state};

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
  place(kY, 0, axes.y);
  place(kFinalH, 1, axes.state);
  if (is_lstm(Cell)) {
    place(kFinalC, 2, axes.state);
  } else if (call.places[kInitialC].present()) {
    reject("initial_c must be None, as only an LSTM has a cell state");
  }
  call.unwanted[kY] = !arguments[kSequencesArgument].toBool();

  const Tensor& x = call.input(kX);
  if (x.defined() && x.scalar_type() != at::kFloat) {
    reject("X must have dtype float32, whatever the weights are stored as, got ",
           c10::getDtypeNames(x.scalar_type()).first,
           ": call .float() on it, or use the layer that was not packed");
  }
  return call;
}

constexpr std::string_view kParameters =
    "Tensor X, Tensor? sequence_lens, Tensor? initial_h, Tensor? initial_c, Tensor packed, "
    "int hidden_size, int output_size, int directions, int layout, bool return_sequences";
constexpr std::array<Definition, 2> kRunning{{
    {"_packed_lstm", kParameters, "Tensor Y, Tensor Y_h, Tensor Y_c", parse<CellKind::Lstm>},
    {"_packed_rnn", kParameters, "Tensor Y, Tensor Y_h", parse<CellKind::Rnn>},  // a GRU too
}};

// The checksum takes as long as a step, so a thread checks a tensor only when it first meets it, or
// after PyTorch has written to it. Returns whether this is an odd call on the tensor.
bool meet(const Tensor& packed, std::span<const std::byte> bytes) {
  struct Met {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    uint32_t version;
    bool odd;
  };
  thread_local std::unordered_map<const void*, Met> met;
  thread_local size_t prune_at = 0;
  const uint32_t version = packed.is_inference() ? 0 : packed._version();
  const auto found = met.find(bytes.data());
  if (found != met.end() && found->second.version == version &&
      found->second.storage._unsafe_get_target() == packed.storage().unsafeGetStorageImpl()) {
    return found->second.odd = !found->second.odd;
  }
  cpu::check_packed_sum(bytes);
  if (met.size() >= prune_at) {
    std::erase_if(met, [](const auto& entry) { return entry.second.storage.expired(); });
    prune_at = 2 * met.size() + 16;
  }
  met.insert_or_assign(bytes.data(), Met{packed.storage().getWeakStorageImpl(), version, false});
  return false;
}

std::span<const std::byte> bytes_of(const Tensor& packed) {
  if (!packed.defined() || packed.scalar_type() != at::kByte || packed.layout() != at::kStrided ||
      packed.is_nested() || packed.dim() != 1 || !packed.is_contiguous() || !packed.is_cpu()) {
    reject(
        "packed must be a contiguous uint8 vector on the CPU, from onnxrnn.prepack or "
        "onnxrnn.freeze, got a ",
        packed.toString());
  }
  return {static_cast<const std::byte*>(packed.const_data_ptr()),
          static_cast<size_t>(packed.numel())};
}

void run_kernel(const Invocation& invocation) {
  Call call = invocation.parse();
  auto& claimed = *call.packed;  // NOLINT(bugprone-unchecked-optional-access): parse sets it
  const Tensor& given = call.arguments[kPackedArgument].toTensor();
  std::span<const std::byte> bytes = bytes_of(given);
  cpu::PackedLayer packed = cpu::read_packed(bytes, torch_kernels());
  const bool last_first = meet(given, bytes);
  Tensor aligned;  // a file that is mapped into memory may hold it anywhere
  if (reinterpret_cast<uintptr_t>(bytes.data()) % alignof(float) != 0) {
    aligned = given.clone();
    packed = cpu::read_packed(bytes_of(aligned), torch_kernels());
  }
  if (is_lstm(packed.layer.cell) != is_lstm(call.layer.cell) ||
      packed.layer.directions() != call.layer.directions() ||
      packed.sizes.hidden != claimed.hidden || packed.sizes.output != claimed.output) {
    reject("packed must be of this kind of layer, with ", claimed.hidden, " units and ",
           call.layer.directions(), " directions, got another, with ", packed.sizes.hidden, " and ",
           packed.layer.directions());
  }
  call.layer = packed.layer;
  claimed.input = packed.sizes.input;
  invocation.finish(packed_forward(call, invocation.namer(), packed, last_first));
}

void autograd_kernel(const Invocation& invocation) {
  if (forward_route(invocation.arguments()) != Derivative::None) {
    reject(
        "packed weights have no gradients, but an input requires one. Call the layer under "
        "torch.no_grad(), or train the one that it was packed from.");
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  invocation.op.redispatchBoxed(invocation.keys & c10::after_ADInplaceOrView_keyset,
                                &invocation.stack);
}

// The layer before may have run in half precision.
void autocast_kernel(const Invocation& invocation) {
  const NoAutocast no_autocast;
  for (const int index : {kXArgument, kHArgument, kCArgument}) {
    c10::IValue& argument = torch::jit::peek(invocation.stack, index, invocation.count());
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

// _pack_NAME(ScalarType weights, <NAME's arguments>) -> Tensor. X gives only the input size.
void pack_kernel(const Invocation& invocation) {
  const at::ScalarType storage =
      torch::jit::peek(invocation.stack, 0, invocation.count()).toScalarType();
  Tensor packed = pack_weights(invocation.parse(), invocation.namer(), storage);
  torch::jit::drop(invocation.stack, invocation.count());
  invocation.stack.emplace_back(std::move(packed));
}

// Returns the name of the type that the weights are stored in.
std::string check_packed(const Tensor& packed) {
  return reporting_as("_check_packed", [&] {
    const auto type = cpu::read_packed(bytes_of(packed), torch_kernels()).sections.layouts[0].type;
    cpu::check_packed_sum(bytes_of(packed));
    return std::array{"float32", "float64", "float16", "bfloat16"}[static_cast<int>(type)];
  });
}

void register_running(torch::Library& library, Kernel kernel) {
  for (const Definition& definition : kRunning) {
    register_kernel(library, std::string(definition.name), definition, kernel, 0);
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  for (const Definition& definition : kRunning) {
    library.def(
        c10::str(definition.name, "(", kParameters, ") -> (", definition.results, ")").c_str(),
        {at::Tag::pt2_compliant_tag});
  }
  for (const std::string_view name : kPackable) {
    const Definition& definition = definition_named(name);
    library.def(
        c10::str("_pack_", name, "(ScalarType weights, ", definition.parameters, ") -> Tensor")
            .c_str());
  }
  library.def("_check_packed(Tensor packed) -> str", check_packed);
}

TORCH_LIBRARY_IMPL(onnxrnn, CPU, library) {
  register_running(library, run_kernel);
  for (const std::string_view name : kPackable) {
    register_kernel(library, c10::str("_pack_", name), definition_named(name), pack_kernel, 1);
  }
}

TORCH_LIBRARY_IMPL(onnxrnn, Meta, library) {
  register_running(library, meta_kernel);
}

TORCH_LIBRARY_IMPL(onnxrnn, Autograd, library) {
  register_running(library, autograd_kernel);
}

TORCH_LIBRARY_IMPL(onnxrnn, AutocastCPU, library) {
  register_running(library, autocast_kernel);
}

TORCH_LIBRARY_IMPL(onnxrnn, CompositeExplicitAutograd, library) {
  register_running(library, other_device_kernel);
}

}  // namespace onnxrnn::ops
