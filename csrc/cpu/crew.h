#pragma once

// Threads that share a job in phases.
//
// The job has a fixed number of parts, and every member runs the same sequence of phases. A member
// takes its own part first, so that its weights stay in its cache, and then any part that nobody
// has taken. Members wait for parts, never for each other: whichever of them the thread pool really
// runs, and however late, the job ends.

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>

#include "cpu/scratch.h"

namespace onnxrnn::cpu {

class Crew {
  // How many phases of one part have been begun and finished. Others watch only the second, so the
  // first stays in its owner's cache.
  struct Progress {
    alignas(128) std::atomic<int64_t> begun{0};
    alignas(128) std::atomic<int64_t> finished{0};
  };

 public:
  Crew(int parts, Scratch& scratch) : parts_(parts) {
    if (parts == 1) return;
    size_t space = (parts + 1) * sizeof(Progress);
    void* bytes = scratch.take<Progress>({parts + 1});
    progress_ = static_cast<Progress*>(std::align(alignof(Progress), 1, bytes, space));
    std::uninitialized_default_construct_n(progress_, parts);
  }

  int parts() const { return parts_; }

  class Member {
   public:
    Member(const Crew& crew, int own_part)
        : progress_(crew.progress_), parts_(crew.parts_), own_(own_part) {}

    // Returns when work(part) has run, on some thread, for every part.
    template <class Work>
    void phase(const Work& work) {
      for (int turn = 0, part = own_; turn < parts_; ++turn) {
        if (parts_ == 1 || claim(progress_[part], turn == 0)) {
          work(part);
          if (parts_ == 1) return;
          progress_[part].finished.store(phase_ + 1, std::memory_order_release);
          if (turn > 0) last_theft_ = phase_;
        }
        if (++part == parts_) part = 0;
      }
      for (int part = 0; part < parts_; ++part) await(progress_[part]);
      ++phase_;
    }

   private:
    // Another's part is given a moment to finish, unless owners have just been seen missing.
    bool claim(Progress& part, bool own) const {
      constexpr int kSpinsBeforeTheft = 100;
      if (!own && last_theft_ < phase_ - 1 && finishes_within(part, kSpinsBeforeTheft))
        return false;
      int64_t expected = phase_;
      return part.begun.load(std::memory_order_relaxed) == phase_ &&
             part.begun.compare_exchange_strong(expected, phase_ + 1, std::memory_order_relaxed);
    }

    bool finishes_within(const Progress& part, int spins) const {
      for (; part.finished.load(std::memory_order_acquire) <= phase_; --spins) {
        if (spins == 0) return false;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
      return true;
    }

    void await(const Progress& part) const {
      // With more threads than cores, the part's owner may be waiting for this very core.
      constexpr int kSpinsBeforeYield = 400;
      if (finishes_within(part, kSpinsBeforeYield)) return;
      while (!finishes_within(part, 0)) std::this_thread::yield();
    }

    Progress* progress_;
    int parts_;
    int own_;
    int64_t phase_ = 0;
    int64_t last_theft_ = -2;
  };

 private:
  int parts_;
  Progress* progress_ = nullptr;
};

}  // namespace onnxrnn::cpu
