#include "cpu/instruction_set.h"

namespace onnxrnn::cpu {

namespace baseline {
extern const KernelSet kKernels;
}
namespace avx2 {
extern const KernelSet kKernels;
}
namespace avx512 {
extern const KernelSet kKernels;
}

std::vector<const KernelSet*> runnable_kernels([[maybe_unused]] InstructionSet limit) {
  std::vector<const KernelSet*> sets{&baseline::kKernels};
#ifdef ONNXRNN_X86_KERNELS
  // Every processor with both of these has F16C too.
  if (limit >= InstructionSet::Avx2 && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2::kKernels);
  }
  if (limit >= InstructionSet::Avx512 && __builtin_cpu_supports("avx512f") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    sets.push_back(&avx512::kKernels);
  }
#endif
  return sets;
}

}  // namespace onnxrnn::cpu
