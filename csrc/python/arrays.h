#pragma once

#include <pybind11/pybind11.h>

namespace onnxrnn {

// Adds the class that runs a step program on NumPy arrays. By way of tensors, a small frame would
// take a quarter longer.
void bind_program_on_arrays(pybind11::module_& module);

}  // namespace onnxrnn
