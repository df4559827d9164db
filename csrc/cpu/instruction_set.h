#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace onnxrnn::cpu {

enum class InstructionSet : uint8_t { Baseline, Avx2, Avx512 };

// The kernels that this processor can run, up to `limit`, the fastest last.
std::vector<const KernelSet*> runnable_kernels(InstructionSet limit = InstructionSet::Avx512);

// The last of those, with the kernels of any further extension that the processor has.
KernelSet best_kernels(InstructionSet limit = InstructionSet::Avx512);

// Intel's matrix unit, which torch can use and these kernels do not.
bool has_amx();

}  // namespace onnxrnn::cpu
