#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace onnxrnn::cpu {

enum class InstructionSet : uint8_t { Baseline, Avx2, Avx512 };

// The kernels that this processor can run, up to `limit`, the fastest last.
std::vector<const KernelSet*> runnable_kernels(InstructionSet limit = InstructionSet::Avx512);

}  // namespace onnxrnn::cpu
