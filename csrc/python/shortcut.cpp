#include "python/shortcut.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string>

namespace py = pybind11;

namespace onnxrnn {
namespace {

// Whether `value` is exactly of `type`, and so was pushed.
bool push_plain(torch::jit::Stack& stack, PyObject* value, const c10::Type& type) {
  if (const auto* const optional = type.castRaw<c10::OptionalType>()) {
    if (value != Py_None) return push_plain(stack, value, *optional->getElementType());
    stack.emplace_back();
  } else if (type.kind() == c10::TypeKind::TensorType && THPVariable_CheckExact(value)) {
    stack.emplace_back(THPVariable_Unpack(value));
  } else if (type.kind() == c10::TypeKind::BoolType && PyBool_Check(value)) {
    stack.emplace_back(value == Py_True);
  } else if (type.kind() == c10::TypeKind::IntType && PyLong_CheckExact(value)) {
    stack.emplace_back(py::handle(value).cast<int64_t>());
  } else if (type.kind() == c10::TypeKind::StringType && PyUnicode_CheckExact(value)) {
    stack.emplace_back(py::handle(value).cast<std::string>());
  } else if (type == *c10::ListType::ofInts() && PyList_CheckExact(value)) {
    c10::List<int64_t> numbers;
    numbers.reserve(PyList_GET_SIZE(value));
    for (const py::handle number : py::reinterpret_borrow<py::list>(value)) {
      if (!PyLong_CheckExact(number.ptr())) return false;
      numbers.push_back(number.cast<int64_t>());
    }
    stack.emplace_back(std::move(numbers));
  } else if (type == *c10::ListType::ofTensors() && PyTuple_CheckExact(value)) {
    c10::List<at::Tensor> tensors;
    tensors.reserve(PyTuple_GET_SIZE(value));
    for (const py::handle tensor : py::reinterpret_borrow<py::tuple>(value)) {
      if (!THPVariable_CheckExact(tensor.ptr())) return false;
      tensors.push_back(THPVariable_Unpack(tensor.ptr()));
    }
    stack.emplace_back(std::move(tensors));
  } else {
    return false;
  }
  return true;
}

py::tuple to_python(c10::ArrayRef<c10::IValue> values) {
  py::tuple results(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    PyObject* const result = THPVariable_Wrap(values[i].toTensor());
    if (result == nullptr) throw py::error_already_set();
    PyTuple_SET_ITEM(results.ptr(), i, result);
  }
  return results;
}

py::object call(const c10::OperatorHandle& op, const py::object& overload, const py::args& values) {
  HANDLE_TH_ERRORS
  const auto& parameters = op.schema().arguments();
  bool is_plain = values.size() == parameters.size() && !at::impl::torch_function_mode_enabled();
  torch::jit::Stack stack;
  stack.reserve(parameters.size());
  for (size_t i = 0; is_plain && i < parameters.size(); ++i) {
    is_plain = push_plain(stack, PyTuple_GET_ITEM(values.ptr(), i), *parameters[i].type());
  }
  if (!is_plain) return overload(*values);
  {
    const py::gil_scoped_release released;
    op.callBoxed(stack);
  }
  if (stack[0].isList()) return to_python(stack[0].toListRef());
  const py::tuple results = to_python(stack);
  return stack.size() == 1 ? py::object(results[0]) : py::object(results);
  END_HANDLE_TH_ERRORS_PYBIND
}

}  // namespace

py::cpp_function shortcut_to(const py::object& overload) {
  const auto name = overload.attr("name")().cast<std::string>();
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  return {[op, overload](const py::args& values) { return call(op, overload, values); }};
}

}  // namespace onnxrnn
