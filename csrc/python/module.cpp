// onnxrnn._C: build information, and the shape rule for sizes that are Python objects.

#include <pybind11/pybind11.h>

#include <string>

#include "core/shape.h"
#include "ops/machine.h"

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

}  // namespace
}  // namespace onnxrnn

PYBIND11_MODULE(_C, module) {
  module.def("output_shapes", onnxrnn::output_shapes, py::arg("x_shape"), py::arg("hidden_size"),
             py::arg("direction"), py::arg("layout"),
             "The shapes of Y and of each final state of an ONNX recurrent node.");
  module.def("instruction_set", onnxrnn::ops::instruction_set_in_use);
  module.attr("compiler") = ONNXRNN_COMPILER;
}
