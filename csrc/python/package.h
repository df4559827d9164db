#pragma once

#include <pybind11/pybind11.h>

namespace onnxrnn {

// Adds the class that runs an AOTInductor package. torch's own binding holds the GIL throughout.
void bind_package(pybind11::module_& module);

}  // namespace onnxrnn
