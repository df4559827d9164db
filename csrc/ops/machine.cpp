#include "ops/machine.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <torch/csrc/stable/c/shim.h>

#include "cpu/float_mode.h"
#include "cpu/instruction_set.h"

namespace onnxrnn::ops {
namespace {

cpu::KernelSet choose_kernels() {
  const std::string capability = at::get_cpu_capability();
  cpu::InstructionSet limit = cpu::InstructionSet::Baseline;
  if (capability == "AVX2") limit = cpu::InstructionSet::Avx2;
  if (capability == "AVX512") limit = cpu::InstructionSet::Avx512;
  return cpu::best_kernels(limit);
}

// at::parallel_for is inline, and would tie this library to an OpenMP runtime of its own.
void run_on_torch_threads(int count, const std::function<void(int)>& work) {
  const auto run_range = [](int64_t begin, int64_t end, void* context) {
    const auto& function = **static_cast<const std::function<void(int)>**>(context);
    for (int64_t worker = begin; worker < end; ++worker) function(static_cast<int>(worker));
  };
  const auto* context = &work;
  TORCH_CHECK(torch_parallel_for(0, count, 1, run_range, static_cast<void*>(&context)) ==
                  AOTI_TORCH_SUCCESS,
              "onnxrnn: torch's thread pool failed");
}

std::atomic<InterruptCheck> hosts_check = nullptr;

void check_in_usual_float_mode() {
  const auto usual = cpu::KernelFloatMode::suspended();
  hosts_check.load()();
}

}  // namespace

void set_interrupt_check(InterruptCheck check) {
  hosts_check = check;
}

InterruptCheck interrupt_check() {
  return hosts_check.load() == nullptr ? nullptr : check_in_usual_float_mode;
}

const cpu::KernelSet& torch_kernels() {
  static const cpu::KernelSet kernels = choose_kernels();
  return kernels;
}

cpu::Machine torch_machine() {
  return {&torch_kernels(), at::in_parallel_region() ? 1 : at::get_num_threads(),
          run_on_torch_threads, interrupt_check()};
}

bool torch_uses_amx() {
  return cpu::has_amx() && std::string_view(torch_kernels().name) == "avx512";
}

const char* instruction_set_in_use() {
  return torch_kernels().name;
}

}  // namespace onnxrnn::ops
