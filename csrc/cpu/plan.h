#pragma once

// Which kernels a call uses, and how it is shared among threads.

#include <cstdint>

#include "cpu/engine.h"

namespace onnxrnn::cpu {

// The most sequences that go through time together, and the most rows of a product.
inline constexpr int64_t kMaxRows = 192;

// A job is one direction of one group of sequences. Jobs never wait for each other; the parts of a
// job each own some hidden units, and meet after every step.
struct Sharing {
  bool directions_apart = false;  // on threads of their own
  int groups = 1;
  int parts = 1;
};

// `real_steps` is the sum of the lengths.
Sharing share_forward(const Problem& problem, int64_t real_steps, int64_t lanes, int threads);
// Has one group: weight gradients are summed over sequences in one order, whatever the threads.
Sharing share_backward(const Problem& problem, int64_t real_steps, int threads);

// Whether a call takes long enough for an interruption to matter.
bool is_long(const Problem& problem, int64_t real_steps);

// Whether packing `weights` pays when they multiply `rows` rows, `passes` times. This changes the
// order of summation, so it never depends on the threads.
bool worth_packing(const View& weights, int64_t depth, int64_t rows, int64_t passes, int64_t lanes);

// The kernel that runs the whole time loop, or null. This too never depends on the threads.
const TinyKernel* tiny_kernel(const Problem& problem, const Machine& machine);

// The kernels for products in bfloat16, or null.
const PairKernels* pair_kernels(const Problem& problem, const Machine& machine);

// How many units a block of the one-row sweep has; 0 where the sweep does not pay.
int64_t sweep_block(const Problem& problem);

}  // namespace onnxrnn::cpu
