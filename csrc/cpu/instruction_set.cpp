#include "cpu/instruction_set.h"

#ifdef ONNXRNN_ARM_KERNELS
#include <sys/auxv.h>
#endif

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
// VNNI, or NEON's dot product.
namespace dot_product {
extern const Int8Kernels kInt8;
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

KernelSet best_kernels(InstructionSet limit) {
  KernelSet best = *runnable_kernels(limit).back();
#ifdef ONNXRNN_X86_KERNELS
  if (best.int8 == avx512::kKernels.int8 && __builtin_cpu_supports("avx512vnni")) {
    best.int8 = &dot_product::kInt8;
  }
#elif defined(ONNXRNN_ARM_KERNELS)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) best.int8 = &dot_product::kInt8;
#endif
  return best;
}

}  // namespace onnxrnn::cpu
