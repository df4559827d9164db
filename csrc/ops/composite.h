#pragma once

// Hands tensors to the paths that are made of ATen operators, and which autograd can so follow.

#include "ops/call.h"

namespace onnxrnn::ops {

using Forward = Tensors (*)(const Call&, const Namer&);

// The portable time loop, which has every derivative and transform.
Tensors portable_forward(const Call& call, const Namer& name_of);

// ATen's own recurrent operator, for a call that it can express.
Tensors aten_forward(const Call& call, const Namer& name_of);

// The needed arguments' gradients, from running `forward` again under autograd. In grad mode they
// are differentiable themselves.
Tensors gradients_through(Forward forward, Call call, const Namer& name_of,
                          const Tensors& grad_outputs, int64_t needed);

// The same for a kernel that runs below autograd, and needs it back.
Tensors gradients_below_autograd(Forward forward, const Call& call, const Namer& name_of,
                                 const Tensors& grad_outputs, int64_t needed);

}  // namespace onnxrnn::ops
