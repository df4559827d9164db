#pragma once

#include <gtest/gtest.h>

#include <random>
#include <string>
#include <thread>
#include <vector>

#include "cpu/engine.h"
#include "cpu/instruction_set.h"

namespace onnxrnn::cpu {

#ifdef ONNXRNN_EMULATED_KERNELS
namespace emulated {
extern const KernelSet kKernels;
}
#endif

inline std::vector<const KernelSet*> kernels_under_test() {
  std::vector<const KernelSet*> sets = runnable_kernels();
#ifdef ONNXRNN_EMULATED_KERNELS
  if (sets.size() > 1) sets.push_back(&emulated::kKernels);
#endif
  return sets;
}

using EachInstructionSet = testing::TestWithParam<const KernelSet*>;
#define ON_EACH_INSTRUCTION_SET(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(Each, Suite, testing::ValuesIn(kernels_under_test()), \
                           [](const auto& set) { return std::string(set.param->name); })

// Exactly `count` long, so that a sanitizer sees any access past the end.
template <class T>
std::vector<T> random_values(int64_t count, double bound, std::mt19937& random) {
  std::uniform_real_distribution<float> distribution(-1, 1);
  std::vector<T> values(count);
  for (T& value : values) value = static_cast<float>(distribution(random) * bound);
  return values;
}

template <class T>
View view_of(std::vector<T>& values, int64_t time, int64_t row, int64_t column = 1) {
  return {values.empty() ? nullptr : values.data(), kElementTypeOf<T>, time, row, column};
}

inline void run_on_new_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int worker = 0; worker < count; ++worker) threads.emplace_back(work, worker);
}

// As a nested or limited thread pool does.
inline void run_in_turn(int count, const std::function<void(int)>& work) {
  for (int worker = count - 1; worker >= 0; --worker) work(worker);
}

}  // namespace onnxrnn::cpu
