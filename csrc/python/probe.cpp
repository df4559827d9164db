// Watches one run of a user's step, at about a microsecond for each operator, and writes down all
// that its results follow from except the tensors' values. Equal texts mean equal programs.

#include "python/probe.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <optional>

#include "python/autograd_graph.h"

namespace py = pybind11;

namespace onnxrnn {
namespace {

class Probe;
thread_local Probe* watching = nullptr;

class Probe {
 public:
  // Each input must have a storage of its own.
  explicit Probe(const std::vector<at::Tensor>& inputs) {
    for (const at::Tensor& input : inputs) {
      note_result(input);
      sources_.push_back(edge_of(input));
    }
  }

  void start() {
    TORCH_CHECK(watching == nullptr, "this thread is already being watched");
    watching = this;
    enabled_.emplace();
    // Checkpointing would run the whole model again for a look at this step's saved tensors.
    hid_hooks_ = at::SavedTensorDefaultHooks::set_tracing(true);
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_call, on_return)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }

  void stop() {
    if (watching != this) return;
    at::removeCallback(callback_);
    at::SavedTensorDefaultHooks::set_tracing(hid_hooks_);
    enabled_.reset();
    watching = nullptr;
  }

  py::bytes forward_text(const std::vector<at::Tensor>& results) {
    for (const at::Tensor& result : results) write_tensor(result);
    return std::exchange(text_, {});
  }

  // torch's own backward formulas follow from the forward text. Those in Python are tried out.
  py::bytes backward_text(const std::vector<at::Tensor>& results) {
    HANDLE_TH_ERRORS
    std::vector<Edge> edges;
    for (const at::Tensor& result : results) {
      edges.push_back(edge_of(result));
      write(result.requires_grad());
    }
    for (const at::Tensor& tensor : outside) sources_.push_back(edge_of(tensor));
    std::vector<Node*> own;
    for (Node* const node : nodes_between(edges, sources_)) {
      if (node->num_outputs() == 0 || node->sequence_nr() < first_node_) {
        obstacle = "a gradient for a tensor that no operator reads, or a leaf made in the step";
      } else if (has_hooks(*node)) {
        obstacle = "a backward hook or retain_grad, which must run at every step";
      } else if (is_written_in_python(*node)) {
        own.push_back(node);
      }
    }
    std::ranges::sort(own, {}, &Node::sequence_nr);
    for (Node* const node : obstacle.empty() ? own : std::vector<Node*>()) write_node(*node);
    return std::exchange(text_, {});
    END_HANDLE_TH_ERRORS_PYBIND
  }

  std::vector<at::Tensor> outside;  // what the step read, and was neither given nor made
  std::string obstacle;

 private:
  static constexpr size_t kUsualTensors = 256;

  struct Memory {
    size_t number;  // of the last result on it
    bool is_own;
    int64_t offset;  // of the first tensor that was seen on it
  };

  // Operators call others. Only the outermost are written.
  static std::unique_ptr<at::ObserverContext> on_call(const at::RecordFunction& call) {
    Probe* const probe = watching;
    if (probe != nullptr && probe->outermost_ == nullptr && call.operator_name()) {
      probe->outermost_ = &call;
      at::disableCallback(probe->callback_);
      probe->noting_failure([&] { probe->write_call(call); });
    }
    return nullptr;
  }

  static void on_return(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
    Probe* const probe = watching;
    if (probe == nullptr || probe->outermost_ != &call) return;
    probe->noting_failure([&] {
      if (is_left_out(call)) return;
      for (const c10::IValue& result : call.outputs())
        probe->write_value(result, /*is_result=*/true);
    });
    probe->outermost_ = nullptr;
    at::reenableCallback(probe->callback_);
  }

  // A dispatch mode adds calls of it. Its result shows anyway, as a new tensor on known memory.
  static bool is_left_out(const at::RecordFunction& call) {
    return std::string_view(call.name()) == "aten::detach";
  }

  // torch would only log it.
  template <class Body>
  void noting_failure(const Body& body) {
    try {
      body();
    } catch (const std::exception&) {
      obstacle = "an operator on something other than plain tensors and numbers";
    }
  }

  template <class... Plain>
  void write(const Plain&... values) {
    (text_.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }

  void write_bytes(const void* data, size_t size) {
    write(size);
    text_.append(static_cast<const char*>(data), size);
  }

  void write_call(const at::RecordFunction& call) {
    if (is_left_out(call)) return;
    const std::string_view name = call.name();
    text_.append(name).append(1, '.').append(call.overload_name());
    write('\0', at::GradMode::is_enabled());
    if (name == "aten::lift_fresh") {  // torch.tensor and its like have filled it in directly
      const at::Tensor values = call.inputs()[0].toTensor().contiguous();
      TORCH_CHECK(is_plain(values));
      write_bytes(values.const_data_ptr(), values.nbytes());
      return;
    }
    for (const c10::IValue& argument : call.inputs()) write_value(argument, /*is_result=*/false);
  }

  // NOLINTNEXTLINE(misc-no-recursion): lists are shallow
  void write_value(const c10::IValue& value, bool is_result) {
    if (value.isTensor() && value.toTensor().defined()) {
      is_result ? note_result(value.toTensor()) : write_tensor(value.toTensor());
    } else if (value.isNone() || value.isTensor()) {
      write('n');
    } else if (value.isInt() || value.isBool()) {
      write(value.isInt() ? 'i' : 'b', value.isInt() ? value.toInt() : int64_t{value.toBool()});
    } else if (value.isDouble()) {
      write('d', value.toDouble());
    } else if (value.isList()) {
      write('l', value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) write_value(item, is_result);
    } else {
      const std::string shown = value.isGenerator() ? "generator" : c10::str(value);
      write('s');
      write_bytes(shown.data(), shown.size());
    }
  }

  static bool is_plain(const at::Tensor& x) {
    return x.is_cpu() && x.layout() == at::kStrided && x.has_storage() && !x.is_nested() &&
           !x.key_set().has(c10::DispatchKey::Python) && !x.is_neg() && !x.is_conj();
  }

  Memory& memory_of(const at::Tensor& x, bool is_own) {
    const Memory fresh{seen_.size(), is_own, x.storage_offset()};
    const void* const address = x.numel() > 0 ? x.storage().data() : x.unsafeGetTensorImpl();
    return memories_.emplace(address, fresh).first->second;
  }

  void write_form(const at::Tensor& x) {
    write(x.scalar_type());
    write_bytes(x.sizes().data(), x.dim() * sizeof(int64_t));
  }

  // Returns whether it is new. It is kept, so that no other can take its address.
  bool number(const at::Tensor& x) {
    const auto [entry, is_new] = numbers_.emplace(x.unsafeGetTensorImpl(), seen_.size());
    if (is_new) seen_.push_back(x);
    write(is_new, entry->second);
    return is_new;
  }

  // Numbers follow the calls, so a result that is an argument again only gets a second one.
  void note_result(const at::Tensor& x) {
    numbers_[x.unsafeGetTensorImpl()] = seen_.size();
    seen_.push_back(x);
    write_form(x);
    if (is_plain(x)) memory_of(x, /*is_own=*/true).number = seen_.size();
  }

  void write_tensor(const at::Tensor& x) {
    if (x.unsafeGetTensorImpl()->is_wrapped_number()) {
      write('w', x.scalar_type());
      return write_bytes(x.const_data_ptr(), x.nbytes());
    }
    write('t');
    if (!number(x)) return;
    if (!is_plain(x)) {
      obstacle = "a " + x.toString() + ": it takes plain, dense CPU tensors";
      return;
    }
    // `.detach()`, `.data` and autograd's saved results are new tensors on the step's own memory.
    const Memory memory = memory_of(x, /*is_own=*/false);
    if (!memory.is_own) outside.push_back(x);
    write(memory.number, x.storage_offset() - memory.offset, x.requires_grad());
    write_form(x);
    write_bytes(x.strides().data(), x.dim() * sizeof(int64_t));
  }

  // Which tensors it joins, and what it runs.
  void write_node(Node& node) {
    const std::vector<Edge>& next = node.next_edges();
    write('N', next.size());
    for (size_t i = 0; i < seen_.size(); ++i) {
      const Edge edge = edge_of(seen_[i]);
      if (!edge.is_valid()) continue;
      if (edge.function.get() == &node) write('r', i, edge.input_nr);
      for (size_t k = 0; k < next.size(); ++k) {
        if (next[k] == edge) write('a', i, k);
      }
    }
    for (const at::Tensor& gradient : try_out(node, [this](const auto& x) { note_result(x); })) {
      gradient.defined() ? write_tensor(gradient) : write('n');
    }
  }

  std::string text_;
  std::vector<at::Tensor> seen_;
  ska::flat_hash_map<const c10::TensorImpl*, size_t> numbers_{kUsualTensors};
  ska::flat_hash_map<const void*, Memory> memories_{kUsualTensors};
  std::vector<Edge> sources_;
  uint64_t first_node_ = at::sequence_number::peek();
  const at::RecordFunction* outermost_ = nullptr;
  at::CallbackHandle callback_ = 0;
  std::optional<at::RecordFunctionGuard> enabled_;
  bool hid_hooks_ = false;
};

}  // namespace

void bind_probe(py::module_& module) {
  py::class_<Probe>(module, "Probe")
      .def(py::init<const std::vector<at::Tensor>&>())
      .def("__enter__", &Probe::start)
      .def("__exit__", [](Probe& probe, const py::args& /*error*/) { probe.stop(); })
      .def("forward_text", &Probe::forward_text)
      .def("backward_text", &Probe::backward_text)
      .def_readonly("outside", &Probe::outside)
      .def_readonly("obstacle", &Probe::obstacle)
      .def_static("is_watching", [] { return watching != nullptr; });
  module.def("gradients_between", torch::wrap_pybind_function_no_gil(gradients_between));
}

}  // namespace onnxrnn
