#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace onnxrnn::cpu {

// While it lives, this thread rounds to nearest, traps nothing and flushes denormals, which would
// slow a decaying state many times over. Then the caller's mode returns.
class KernelFloatMode {
 public:
  KernelFloatMode() : KernelFloatMode(kOurs) {}
  // The processor's usual mode instead, for the host's code that runs in the middle of a call.
  static KernelFloatMode suspended() { return KernelFloatMode(kUsual); }
  ~KernelFloatMode() {
    if (is_changed_) write(callers_);
  }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
  // A write is slow, and a program has set the mode before its layers do.
  explicit KernelFloatMode(uint64_t mode)
      : callers_(read()), is_changed_((callers_ & ~kRaised) != mode || mode == kUsual) {
    if (is_changed_) write(mode);
  }

  static constexpr uint64_t kRaised = 0x3f;  // x86's flags of past exceptions

#if defined(__x86_64__)
  static constexpr uint64_t kOurs = 0x9fc0;  // MXCSR: FTZ, DAZ, every exception masked
  static constexpr uint64_t kUsual = 0x1f80;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kOurs = uint64_t{1} << 24;  // FPCR: FZ
  static constexpr uint64_t kUsual = 0;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr uint64_t kOurs = 0;
  static constexpr uint64_t kUsual = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/) {}
#endif

  uint64_t callers_;
  bool is_changed_;
};

}  // namespace onnxrnn::cpu
