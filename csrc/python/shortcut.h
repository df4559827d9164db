#pragma once

#include <pybind11/pybind11.h>

namespace onnxrnn {

// A function that does what `overload`, an operator of torch.ops, does on positional arguments. It
// hands plain ones straight to the dispatcher: matching them in torch's way takes as long as a
// small step. For any others, and under a torch function mode, it calls `overload`.
pybind11::cpp_function shortcut_to(const pybind11::object& overload);

}  // namespace onnxrnn
