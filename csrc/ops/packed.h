#pragma once

// What the operators on packed weights share.

#include <cstddef>
#include <span>

#include "ops/registration.h"

// A C function that AOTInductor's code calls in place of an operator, without the dispatcher.
// Users' packages hold its name and parameters. A tensor's handle is a pointer to it, and the
// package catches what is thrown.
#define ONNXRNN_SHIM extern "C" [[gnu::visibility("default")]] int32_t

namespace onnxrnn::ops {

// A package shows all of an error's text, which for torch's own holds a stack trace.
template <class Body>
int32_t run_for_package(std::string_view name, const Body& body) {
  try {
    reporting_as(name, body);
  } catch (const c10::Error& error) {
    throw std::runtime_error(error.what_without_backtrace());
  }
  return 0;
}

// Gives a result to the package that called a shim, which then owns it.
inline void hand_over(at::Tensor result, at::Tensor** handle) {
  *handle = std::make_unique<at::Tensor>(std::move(result)).release();
}

// Whether it is contiguous uint8, in real memory on the CPU.
bool is_byte_vector(const at::Tensor& tensor);

// The bytes of the argument `packed`. Throws ArgumentError.
class PackedBytes {
 public:
  explicit PackedBytes(const at::Tensor& packed);

  std::span<const std::byte> span() const { return span_; }
  // Checks the sum of bytes whose header has been read. Returns whether this is an odd call on
  // them.
  bool meet() const;

 private:
  const at::Tensor& packed_;
  at::Tensor aligned_;  // a file that is mapped into memory may hold them anywhere
  std::span<const std::byte> span_;
};

// Throws ArgumentError.
void check_packed_input(const at::Tensor& x);

// Defines an operator that runs in float32 on the CPU, and refuses gradients and other devices.
void define_packed(torch::Library& library, const Definition& definition, Kernel cpu, Kernel meta,
                   Kernel vmap);

}  // namespace onnxrnn::ops
