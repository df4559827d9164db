#pragma once

#include "cpu/engine.h"

namespace onnxrnn::ops {

// The kernels for ATen's CPU capability, and torch's threads.
cpu::Machine torch_machine();

// "baseline", "avx2" or "avx512".
[[gnu::visibility("default")]] const char* instruction_set_in_use();

}  // namespace onnxrnn::ops
