#include "cpu/instruction_set.h"

#ifdef ONNXRNN_ARM_KERNELS
#include <sys/auxv.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>

namespace onnxrnn::cpu {

namespace baseline {
extern const KernelSet kKernels;
void multiply_by_f16c(const Product<float>& product);
}  // namespace baseline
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

namespace avx_vnni {
extern const Int8Kernels kInt8;
}
namespace bfloat16 {
extern const PairKernels kPairs;
}

namespace {

// Compilers differ in which of these `__builtin_cpu_supports` knows.
struct Feature {
  unsigned leaf;
  unsigned subleaf;
  int word;  // EAX to EDX
  int bit;
};
[[maybe_unused]] constexpr Feature kF16c{1, 0, 2, 29};
[[maybe_unused]] constexpr Feature kAvxVnni{7, 1, 0, 4};
[[maybe_unused]] constexpr Feature kAvx512Bf16{7, 1, 0, 5};
constexpr Feature kAmxBf16{7, 0, 3, 22};

bool has([[maybe_unused]] Feature feature) {
  std::array<unsigned, 4> words{};
#ifdef __x86_64__
  auto& [a, b, c, d] = words;
  __get_cpuid_count(feature.leaf, feature.subleaf, &a, &b, &c, &d);
#endif
  return (words[feature.word] >> feature.bit & 1) != 0;
}

}  // namespace

bool has_amx() {
  return has(kAmxBf16);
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
#ifdef __x86_64__
  if (best.arrays == baseline::kKernels.arrays && has(kF16c) && __builtin_cpu_supports("avx")) {
    best.single.multiply_stored[static_cast<int>(ElementType::Float16)] =
        baseline::multiply_by_f16c;
  }
#endif
#ifdef ONNXRNN_EMULATE_BFLOAT16
  if (best.arrays == avx2::kKernels.arrays) best.pairs = &bfloat16::kPairs;
#elif defined(ONNXRNN_X86_KERNELS)
  if (best.arrays == avx2::kKernels.arrays && has(kAvxVnni)) best.int8 = &avx_vnni::kInt8;
  if (best.arrays == avx512::kKernels.arrays) {
    if (__builtin_cpu_supports("avx512vnni")) best.int8 = &dot_product::kInt8;
    // Processors with AMX take as long for this instruction as for the two that it replaces.
    if (has(kAvx512Bf16) && !has_amx()) best.pairs = &bfloat16::kPairs;
  }
#elif defined(ONNXRNN_ARM_KERNELS)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) best.int8 = &dot_product::kInt8;
#endif
  return best;
}

}  // namespace onnxrnn::cpu
