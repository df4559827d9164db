#pragma once

// Lets the host end a long call, as Python does on Ctrl-C.

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace onnxrnn {

// Throws to end the call. Only the calling thread runs it.
using InterruptCheck = void (*)();

class Interruption {
 public:
  // Without a check, nothing is watched and no clock is read.
  explicit Interruption(InterruptCheck check) : check_(check) {
    if (check_ == nullptr) return;
    caller_ = std::this_thread::get_id();
    next_ = Clock::now() + kInterval;
  }

  bool watched() const { return check_ != nullptr; }
  bool on_calling_thread() const { return std::this_thread::get_id() == caller_; }

  // Any thread may ask. Once it is true, the results are discarded, so any work may be skipped.
  bool requested() {
    if (check_ == nullptr) return false;
    if (on_calling_thread() && !failure_ && Clock::now() >= next_) check();
    return requested_.load(std::memory_order_relaxed);
  }

  // For the calling thread, when the others have ended.
  void throw_if_requested() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  void check() {
    try {
      check_();
    } catch (...) {
      failure_ = std::current_exception();
      requested_.store(true, std::memory_order_relaxed);
    }
    next_ = Clock::now() + kInterval;
  }

  InterruptCheck check_;
  std::thread::id caller_;
  Clock::time_point next_;
  std::exception_ptr failure_;
  std::atomic<bool> requested_{false};
};

}  // namespace onnxrnn
