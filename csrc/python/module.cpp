// onnxrnn._C: build information, the core's rules for Python, Ctrl-C, cheap calls and packages.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "core/error.h"
#include "core/shape.h"
#include "ops/machine.h"
#include "python/arrays.h"
#include "python/package.h"
#include "python/probe.h"
#include "python/shortcut.h"

namespace py = pybind11;

namespace onnxrnn {
namespace {

// ONNX's outputs never multiply a size, so a name serves as well as a number.
struct PythonSize {
  py::object value;

  PythonSize() = default;
  explicit PythonSize(int64_t number) : value(py::int_(number)) {}
  explicit PythonSize(py::object object) : value(std::move(object)) {}
  PythonSize operator*(int64_t factor) const { return PythonSize(value * py::int_(factor)); }
};

py::tuple output_shapes(const py::tuple& x_shape, const py::object& hidden_size,
                        const std::string& direction, int64_t layout) {
  const OnnxAxes axes = onnx_axes(parse_layout(layout));
  const Layer layer = plain_layer(CellKind::Rnn, parse_direction(direction));
  if (std::ssize(x_shape) != axes.x.rank) {
    throw py::value_error("x_shape must have 3 dimensions, " + shape_in_letters(kX, axes.x, layer) +
                          ", got " + py::repr(x_shape).cast<std::string>());
  }
  const auto of_x = [&](int axis) { return PythonSize(py::object(x_shape[axis])); };
  const Sizes<PythonSize> sizes{of_x(axes.x.time), of_x(axes.x.row), of_x(axes.x.column),
                                PythonSize(hidden_size), PythonSize(hidden_size)};
  const auto as_tuple = [&](Operand operand, Axes where) {
    const auto shape = shape_of(operand, where, layer, sizes);
    py::tuple result(where.rank);
    for (int axis = 0; axis < where.rank; ++axis) result[axis] = shape[axis].value;
    return result;
  };
  return py::make_tuple(as_tuple(kY, axes.y), as_tuple(kFinalH, axes.state));
}

unsigned long main_thread = 0;

// Runs Python's signal handlers. If one raises, as Ctrl-C's does, the call ends with that
// exception.
void check_signals() {
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

CellKind cell_of(const std::string& op_type) {
  if (op_type == "LSTM") return CellKind::Lstm;
  if (op_type == "GRU") return CellKind::Gru;
  if (op_type != "RNN") reject("op_type must be LSTM, GRU or RNN, got ", in_quotes(op_type));
  return CellKind::Rnn;
}

int gates(const std::string& op_type) {
  return plain_layer(cell_of(op_type), Direction::Forward).gates();
}

std::vector<int> torch_gates(const std::string& op_type) {
  const auto order = torch_gate_order(cell_of(op_type));
  return {order.begin(), order.begin() + gates(op_type)};
}

py::list resolve_activations(const std::string& op_type, const std::string& direction,
                             const std::string& names, const std::vector<double>& alphas,
                             const std::vector<double>& betas) {
  const auto defaults = default_activations(cell_of(op_type));
  const int directions = plain_layer(cell_of(op_type), parse_direction(direction)).directions();
  const auto resolved = parse_activations(defaults, directions, names, alphas, betas);
  py::list result;
  for (const Activations& own : std::span(resolved).first(directions)) {
    for (const Activation& activation : std::span(own).first(defaults.size())) {
      std::vector<double> parameters{activation.alpha, activation.beta};
      parameters.resize(parameters_of(activation.kind));
      result.append(py::make_tuple(name_of(activation.kind), parameters));
    }
  }
  return result;
}

}  // namespace
}  // namespace onnxrnn

PYBIND11_MODULE(_C, module) {
  onnxrnn::main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  onnxrnn::ops::set_interrupt_check(onnxrnn::check_signals);
  module.def("output_shapes", onnxrnn::output_shapes, py::arg("x_shape"), py::arg("hidden_size"),
             py::arg("direction"), py::arg("layout"),
             "The shapes of Y and of each final state of an ONNX recurrent node.");
  module.def("gates", onnxrnn::gates, py::arg("op_type"), "How many gates an ONNX layer has.");
  module.def("torch_gates", onnxrnn::torch_gates, py::arg("op_type"),
             "Where torch.nn keeps each of ONNX's gates.");
  module.def("resolve_activations", onnxrnn::resolve_activations, py::arg("op_type"),
             py::arg("direction"), py::arg("names"), py::arg("alphas"), py::arg("betas"),
             "Each activation that a call uses: its ONNX name, and any alpha and beta.");
  module.def("shortcut_to", onnxrnn::shortcut_to, py::arg("overload"));
  onnxrnn::bind_package(module);
  onnxrnn::bind_probe(module);
  onnxrnn::bind_program_on_arrays(module);
  module.def("instruction_set", onnxrnn::ops::instruction_set_in_use);
  module.def("torch_uses_amx", onnxrnn::ops::torch_uses_amx);
  module.attr("compiler") = ONNXRNN_COMPILER;
}
