#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace onnxrnn::ops {

// A copy of `lengths`, once each is known to be in [0, steps]. The check is an operator, so that
// it also runs on the real values behind vmap's and torch.compile's tensors.
at::Tensor checked_lengths(const at::Tensor& lengths, const c10::SymInt& steps,
                           const std::string& name);

}  // namespace onnxrnn::ops
