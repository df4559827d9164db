#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "ops/registration.h"

namespace onnxrnn::ops {

// Casts the invocation's float32 and half tensors to the dtype of their device's autocast, if any.
void cast_for_autocast(const Invocation& invocation);

class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard_{c10::autocast_dispatch_keyset};
};

}  // namespace onnxrnn::ops
