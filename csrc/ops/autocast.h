#pragma once

#include "ops/registration.h"

namespace onnxrnn::ops {

// Casts the invocation's float32 and half tensors to the dtype of their device's autocast, if any.
void cast_for_autocast(const Invocation& invocation);

class NoAutocast {
  internals::WithoutKeys guard_{c10::autocast_dispatch_keyset};
};

// Each of torch.func's transforms brings its caller's keys back, so there autocast cannot be
// excluded. It is made to cast to float32 instead.
class AutocastToFloat {
 public:
  explicit AutocastToFloat(c10::DeviceType device);
  AutocastToFloat(const AutocastToFloat&) = delete;
  AutocastToFloat& operator=(const AutocastToFloat&) = delete;
  ~AutocastToFloat();

 private:
  c10::DeviceType device_;
  at::ScalarType before_;
};

}  // namespace onnxrnn::ops
