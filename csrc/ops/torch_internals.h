#pragma once

// What these operators need of torch's private C++ API, each with the reason. A change in torch
// shows here first, when the package is compiled.

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/functorch/BatchedTensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace onnxrnn::ops::internals {

// These allocate without the dispatcher, whose cost would show in a small step.
inline at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) {
  return at::detail::empty_cpu(sizes, type);
}
inline at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                                at::ScalarType type) {
  return at::detail::empty_strided_cpu(sizes, strides, type);
}

// A kernel that calls operators must turn its own dispatch key off, or be called again.
using WithoutKeys = c10::impl::ExcludeDispatchKeyGuard;

// Gives autograd back to a kernel that runs below it. No public guard undoes an exclusion.
class WithAutograd {
  static c10::impl::LocalDispatchKeySet keys() {
    auto keys = c10::impl::tls_local_dispatch_key_set();
    keys.excluded_ = keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    return keys;
  }

  c10::impl::ForceDispatchKeyGuard guard_{keys()};
};

// Whether torch.compile or torch.export is tracing. Only Python can ask in a public way.
inline bool is_tracing() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::PythonDispatcher);
}

// The fused kernels read memory directly, so they must know the tensors that have none: subclasses
// and the wrappers of transforms, and the zeros that autograd does not allocate.
inline bool is_subclass_like(const at::Tensor& tensor) {
  return at::isTensorSubclassLike(tensor);
}
inline bool is_lazy_zero(const at::Tensor& tensor) {
  return tensor._is_zerotensor();
}

// A C++ autograd function has no forward mode, so a call with a tangent must take another route.
inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(0).defined();
}

// torch.vmap's wrapper: rules in C++ have no public API. `batched_in` gives null for other tensors.
using Batched = at::functorch::BatchedTensorImpl;
inline const Batched* batched_in(const at::Tensor& tensor) {
  return at::functorch::maybeGetBatchedImpl(tensor);
}
inline at::Tensor make_batched(const at::Tensor& tensor, int64_t axis, int64_t level) {
  return at::functorch::makeBatched(tensor, axis, level);
}

// Tells whether a tensor has the storage that it had, and torch has not written to it since,
// without reading it or keeping it alive. Writes to an inference tensor are not counted.
class Revision {
 public:
  explicit Revision(const at::Tensor& tensor)
      : storage_(tensor.storage().getWeakStorageImpl()), version_(version_of(tensor)) {}

  bool is_current(const at::Tensor& tensor) const {
    return version_ == version_of(tensor) &&
           storage_._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl();
  }
  bool is_freed() const { return storage_.expired(); }

 private:
  static uint32_t version_of(const at::Tensor& tensor) {
    return tensor.is_inference() ? 0 : tensor._version();
  }

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  uint32_t version_;
};

}  // namespace onnxrnn::ops::internals
