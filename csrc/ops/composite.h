#pragma once

// Hands tensors to the paths that are made of ATen operators, and which autograd can so follow.

#include <string>

#include "ops/registration.h"

namespace onnxrnn::ops {

// The portable time loop, which has every derivative and transform.
Tensors portable_forward(const Call& call, const Namer& name_of);

// What a device other than the CPU runs: ATen's own recurrent operator where it can, else the loop.
Tensors device_forward(const Call& call, const Namer& name_of);
void device_backward_kernel(const Invocation& invocation);

// The needed arguments' gradients, from running `forward` again under autograd. In grad mode they
// are differentiable themselves.
Tensors gradients_through(Tensors (*forward)(const Call&, const Namer&), Call call,
                          const Namer& name_of, const Tensors& grad_outputs, int64_t needed);

// For tests: makes this thread's CPU calls take another device's route. "aten" insists on ATen's
// own operators, "portable" on the loop, "device" chooses as a GPU does, and "" ends it.
void force_route(const std::string& route);
bool route_is_forced();

}  // namespace onnxrnn::ops
