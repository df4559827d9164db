#pragma once

#include "cpu/machine.h"

namespace onnxrnn::ops {

// The kernels for ATen's CPU capability.
const cpu::KernelSet& torch_kernels();
// Those, and torch's threads.
cpu::Machine torch_machine();

// The Python module installs its check here, so that this library need not link Python.
[[gnu::visibility("default")]] void set_interrupt_check(InterruptCheck check);
InterruptCheck interrupt_check();

// "baseline", "avx2" or "avx512".
[[gnu::visibility("default")]] const char* instruction_set_in_use();
[[gnu::visibility("default")]] bool torch_uses_amx();

}  // namespace onnxrnn::ops
