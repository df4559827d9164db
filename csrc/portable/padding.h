#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

namespace onnxrnn::portable {

// Where a batch of `steps` steps is padding. Without lengths, nowhere.
class Padding {
 public:
  Padding(const at::Tensor& lengths, int64_t steps, at::Device device) {
    if (!lengths.defined()) return;
    const at::Tensor column = lengths.to(device).unsqueeze(1);
    steps_ = at::arange(steps, column.options()).view({steps, 1, 1}).ge(column);
    empty_rows_ = column.eq(0);
  }

  // Selecting, not multiplying, keeps NaN in the padding out of every result and gradient.
  at::Tensor zero_steps(const at::Tensor& sequence) const {
    return steps_.defined() ? sequence.masked_fill(steps_, 0) : sequence;
  }
  at::Tensor zero_empty_rows(const at::Tensor& state) const {
    return steps_.defined() ? state.masked_fill(empty_rows_, 0) : state;
  }
  // [T, N, 1], or undefined.
  const at::Tensor& steps() const { return steps_; }

 private:
  at::Tensor steps_;
  at::Tensor empty_rows_;
};

}  // namespace onnxrnn::portable
