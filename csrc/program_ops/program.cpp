// The private operator that runs a step program. Users' files hold its calls: add an argument only
// at the end, with a default.

#include "program_ops/program.h"

#include <ATen/ops/empty.h>

#include <mutex>
#include <unordered_map>

#include "ops/machine.h"
#include "ops/packed.h"
#include "ops/route.h"

namespace onnxrnn::program {
namespace {

using at::Tensor;

// `results` repeats the outputs' types and shapes, which a Meta kernel cannot read from the bytes.
// Every input and result has `stream_axes` more axes in front than its port.
constexpr ops::Definition kRun{"_run_program",
                               "Tensor program, Tensor[] inputs, str results, int stream_axes",
                               "Tensor[]", nullptr};

// For each output its type's number, its rank and its sizes, each followed by a space.
std::string describe_results(const Program& program) {
  std::string text;
  for (const Port& port : program.outputs()) {
    text += c10::str(static_cast<int>(port.type), ' ', port.shape.rank, ' ');
    for (const int64_t size : sizes_of(port)) text += c10::str(size, ' ');
  }
  return text;
}

struct Loaded {
  ops::internals::Revision revision;
  Tensor aligned;  // a file that is mapped into memory may hold the bytes anywhere
  Program program;
  std::string results;
};

// Verifying takes longer than a call, so it is done once for a tensor, until torch writes to it.
std::shared_ptr<const Loaded> load(const Tensor& bytes) {
  static std::mutex mutex;
  static std::unordered_map<const void*, std::shared_ptr<const Loaded>> known;
  if (!ops::is_byte_vector(bytes)) {
    reject("program must be a contiguous uint8 vector on the CPU, from onnxrnn.fuse, got a ",
           bytes.toString());
  }
  const void* const address = bytes.const_data_ptr();
  {
    const std::scoped_lock lock(mutex);
    const auto found = known.find(address);
    if (found != known.end() && found->second->revision.is_current(bytes)) return found->second;
  }
  const Tensor aligned = reinterpret_cast<uintptr_t>(address) % 8 == 0 ? Tensor() : bytes.clone();
  const void* const data = aligned.defined() ? aligned.const_data_ptr() : address;
  Program program({static_cast<const std::byte*>(data), static_cast<size_t>(bytes.numel())},
                  ops::torch_kernels());
  std::string results = describe_results(program);
  auto loaded = std::make_shared<const Loaded>(
      Loaded{ops::internals::Revision(bytes), aligned, std::move(program), std::move(results)});
  const std::scoped_lock lock(mutex);
  std::erase_if(known, [](const auto& entry) { return entry.second->revision.is_freed(); });
  return known[address] = std::move(loaded);
}

// One call's tensors as the program's regions.
class Ports {
 public:
  Ports(const Program& program, c10::ArrayRef<c10::IValue> inputs, int64_t stream_axes) {
    if (inputs.size() != program.inputs().size()) {
      reject("inputs must have ", program.inputs().size(), " tensors, got ", inputs.size());
    }
    if (stream_axes < 0 || (stream_axes > 0 && inputs.empty())) {
      reject("stream_axes must count axes of the inputs, got ", stream_axes);
    }
    if (!inputs.empty()) {
      const at::IntArrayRef sizes = inputs[0].toTensor().sizes();
      streams_ = sizes.slice(0, std::min<size_t>(stream_axes, sizes.size()));
    }
    rows = c10::multiply_integers(streams_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      add_input(program.inputs()[i], inputs[i].toTensor(), stream_axes);
    }
    results.reserve(program.outputs().size());
    for (const Port& port : program.outputs()) {
      at::DimVector sizes(streams_);
      sizes.append(sizes_of(port).begin(), sizes_of(port).end());
      Tensor result = ops::internals::empty(sizes, dtype_of(port));
      regions.push_back({static_cast<std::byte*>(result.mutable_data_ptr()), port.bytes()});
      results.push_back(std::move(result));
    }
  }

  int64_t rows;
  c10::SmallVector<Region, 16> regions;
  c10::List<Tensor> results;

 private:
  void add_input(const Port& port, const Tensor& given, int64_t stream_axes) {
    if (!given.defined() || !given.is_cpu() || !ops::is_dense(given)) refuse_device(port, given);
    const at::IntArrayRef sizes = given.sizes();
    if (given.dim() != stream_axes + port.shape.rank ||
        sizes.slice(stream_axes) != sizes_of(port) || sizes.slice(0, stream_axes) != streams_) {
      reject("input ", in_quotes(port.name), " must have shape ", sizes_of(port), ", got ",
             sizes.slice(std::min(stream_axes, given.dim())),
             ". A fused module has its examples' sizes; torch.vmap adds streams.");
    }
    if (given.scalar_type() != dtype_of(port)) {
      reject("input ", in_quotes(port.name), " must have dtype ", ops::dtype_name(dtype_of(port)),
             ", got ", ops::dtype_name(given.scalar_type()));
    }
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(given.const_data_ptr()) % size_of(port.type) == 0;
    const Tensor& x = given.is_contiguous() && is_aligned
                          ? given
                          : copies_.emplace_back(given.clone(at::MemoryFormat::Contiguous));
    // No instruction may write to an input.
    regions.push_back(
        {static_cast<std::byte*>(const_cast<void*>(x.const_data_ptr())), port.bytes()});
  }

  [[noreturn]] static void refuse_device(const Port& port, const Tensor& given) {
    reject("input ", in_quotes(port.name), " must be a dense tensor on the CPU, got ",
           given.defined() ? c10::str("a ", given.toString(), " on ", given.device()) : "None");
  }

  at::IntArrayRef streams_;
  std::vector<Tensor> copies_;
};

void finish(const ops::Invocation& invocation, c10::List<Tensor> results) {
  torch::jit::drop(invocation.stack, invocation.count());
  invocation.stack.emplace_back(std::move(results));
}

// For every device, so that an input on the wrong one is named.
void run_kernel(const ops::Invocation& invocation) {
  const ops::Arguments arguments = invocation.arguments();
  const auto loaded = load(arguments[0].toTensor());
  if (arguments[2].toStringRef() != loaded->results) {
    reject("program must have the results ", in_quotes(arguments[2].toStringRef()),
           ", got one with ", in_quotes(loaded->results));
  }
  Ports ports(loaded->program, arguments[1].toListRef(), arguments[3].toInt());
  if (const char* fault = loaded->program.run(ports.regions, ports.rows, ops::torch_machine())) {
    reject(fault);
  }
  finish(invocation, ports.results);
}

void shapes_kernel(const ops::Invocation& invocation) {
  const ops::Arguments arguments = invocation.arguments();
  const Tensor& program = arguments[0].toTensor();
  if (ops::is_byte_vector(program) && !ops::internals::is_subclass_like(program)) {
    return run_kernel(invocation);  // which names the input that is on the meta device
  }
  const ops::Tensors inputs = arguments[1].toTensorVector();
  const int64_t stream_axes = arguments[3].toInt();
  std::istringstream numbers(arguments[2].toStringRef());
  c10::List<Tensor> results;
  for (size_t type = 0, rank = 0; numbers >> type >> rank;) {
    c10::SymDimVector sizes;
    for (int64_t axis = 0; axis < stream_axes; ++axis) sizes.push_back(inputs.at(0).sym_size(axis));
    for (int64_t size = 0; rank > 0 && numbers >> size; --rank) sizes.emplace_back(size);
    results.push_back(at::empty_symint(sizes, program.options().dtype(kDtypes.at(type))));
  }
  finish(invocation, results);
}

void streams_kernel(const ops::Invocation& invocation) {
  const ops::internals::WithoutKeys below(c10::DispatchKey::FuncTorchBatched);
  const ops::Arguments arguments = invocation.arguments();
  if (ops::internals::batched_in(arguments[0].toTensor()) != nullptr) {
    reject("program must be the same for all streams of torch.vmap");
  }
  ops::Tensors inputs = arguments[1].toTensorVector();
  int64_t level = 0;
  c10::SymInt streams = 0;
  for (const Tensor& input : inputs) {
    const auto* const batched = ops::internals::batched_in(input);
    if (batched == nullptr || batched->level() <= level) continue;
    level = batched->level();
    streams = batched->value().sym_size(batched->bdim());
  }
  for (Tensor& input : inputs) {
    const auto* const batched = ops::internals::batched_in(input);
    if (batched != nullptr && batched->level() == level) {
      input =
          batched->bdim() == 0 ? batched->value() : batched->value().movedim(batched->bdim(), 0);
    } else {
      c10::SymDimVector sizes{streams};
      sizes.append(input.sym_sizes().begin(), input.sym_sizes().end());
      input = input.expand_symint(sizes);
    }
  }
  torch::jit::Stack own{arguments[0], inputs, arguments[2], arguments[3].toInt() + 1};
  invocation.op.callBoxed(own);
  c10::List<Tensor> results;
  for (const Tensor& result : own[0].toTensorVector()) {
    results.push_back(ops::internals::make_batched(result, 0, level));
  }
  finish(invocation, results);
}

void no_gradients_kernel(const ops::Invocation& invocation) {
  for (const c10::IValue& input : invocation.arguments()[1].toListRef()) {
    const Tensor& x = input.toTensor();
    if ((x.defined() && x.requires_grad() && at::GradMode::is_enabled()) ||
        ops::internals::has_tangent(x)) {
      reject(
          "a fused module has no gradients, but an input requires one. Call it under "
          "torch.no_grad(), or train the module that it was made from.");
    }
  }
  invocation.run_below_autograd(invocation.stack);
}

// Returns the argument `results` for this program, and the bytes of a stream's arena.
std::tuple<std::string, int64_t> check_program(const Tensor& bytes) {
  return ops::reporting_as("_check_program", [&] {
    const auto loaded = load(bytes);
    return std::tuple{loaded->results, loaded->program.arena_bytes()};
  });
}

// Returns each instruction's seconds in one call.
std::vector<double> time_program(const Tensor& bytes, at::TensorList inputs, int64_t stream_axes) {
  return ops::reporting_as("_time_program", [&] {
    const auto loaded = load(bytes);
    const std::vector<c10::IValue> values(inputs.begin(), inputs.end());
    const Ports ports(loaded->program, values, stream_axes);
    std::vector<double> seconds(loaded->program.instructions());
    loaded->program.run(ports.regions, ports.rows, ops::torch_machine(), seconds);
    return seconds;
  });
}

// The names of the instructions, pointwise functions and reductions, in the order of their numbers.
std::vector<std::vector<std::string>> program_names() {
  const auto names_in = [](const auto& list) {
    std::vector<std::string> names;
    names.reserve(list.size());
    for (const auto& each : list) names.emplace_back(each.name);
    return names;
  };
  const auto& arrays = ops::torch_kernels().arrays->single;
  return {instruction_names(), names_in(arrays.functions), names_in(arrays.reductions)};
}

}  // namespace

std::shared_ptr<const Program> program_in(const Tensor& bytes) {
  const auto loaded = load(bytes);
  return {loaded, &loaded->program};
}

const char* run_one_row(const Program& program, std::span<const Region> ports, int most_threads) {
  cpu::Machine machine = ops::torch_machine();
  machine.threads = std::min(machine.threads, most_threads);
  return program.run(ports, 1, machine);
}

TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  using enum c10::DispatchKey;
  library.def(ops::schema_of(kRun).c_str(), {at::Tag::pt2_compliant_tag});
  for (const auto& [key, kernel] :
       {std::pair<c10::DispatchKey, ops::Kernel>{CompositeExplicitAutograd, run_kernel},
        {Meta, shapes_kernel},
        {FuncTorchBatched, streams_kernel},
        {Autograd, no_gradients_kernel}}) {
    library.impl("_run_program", torch::dispatch(key, ops::boxed(kRun, kernel, 0)));
  }
  library.def("_check_program(Tensor program) -> (str, int)", check_program);
  library.def("_time_program(Tensor program, Tensor[] inputs, int stream_axes) -> float[]",
              time_program);
  library.def("_program_names() -> str[][]", program_names);
}

}  // namespace onnxrnn::program
