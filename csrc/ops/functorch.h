#pragma once

// torch.vmap for the operators on packed weights.

#include "ops/registration.h"

namespace onnxrnn::ops {

// The mapped axis joins the batch.
void packed_vmap_kernel(const Invocation& invocation);

// For an operator whose argument and result have a batch as their first axis, if `has_batch`, and
// may otherwise be given one.
void map_first_argument(const Invocation& invocation, bool has_batch);

}  // namespace onnxrnn::ops
