#pragma once

// Step programs in torch's terms, for the operators and for the Python module.

#include <ATen/core/Tensor.h>

#include "program/program.h"

namespace onnxrnn::program {

// In Type's order.
inline constexpr std::array kDtypes{at::kFloat, at::kDouble, at::kBool, at::kByte,
                                    at::kChar,  at::kShort,  at::kInt,  at::kLong};

inline at::ScalarType dtype_of(const Port& port) {
  return kDtypes[static_cast<int>(port.type)];
}

inline at::IntArrayRef sizes_of(const Port& port) {
  return {port.shape.sizes.data(), static_cast<size_t>(port.shape.rank)};
}

// The verified program in `bytes`, which must outlive it. Throws ArgumentError.
[[gnu::visibility("default")]] std::shared_ptr<const Program> program_in(const at::Tensor& bytes);

// As Program::run, on one row, and on at most that many of torch's threads.
[[gnu::visibility("default")]] const char* run_one_row(const Program& program,
                                                       std::span<const Region> ports,
                                                       int most_threads);

}  // namespace onnxrnn::program
