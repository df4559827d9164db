#pragma once

// Step programs, for callers in the Python module that have no use for the dispatcher.

#include <ATen/core/Tensor.h>

#include "program/program.h"

namespace onnxrnn::program {

// The verified program in `bytes`, which must outlive it. Throws ArgumentError.
[[gnu::visibility("default")]] std::shared_ptr<const Program> program_in(const at::Tensor& bytes);

// As Program::run, on one row, and on at most that many of torch's threads.
[[gnu::visibility("default")]] const char* run_one_row(const Program& program,
                                                       std::span<const Region> ports,
                                                       int most_threads);

}  // namespace onnxrnn::program
