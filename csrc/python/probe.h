#pragma once

#include <pybind11/pybind11.h>

namespace onnxrnn {

// Adds the class Probe, and the function gradients_between.
void bind_probe(pybind11::module_& module);

}  // namespace onnxrnn
