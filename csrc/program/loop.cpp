#include "program/loop.h"

#include <cstring>

#include "cpu/float_mode.h"
#include "cpu/scratch.h"

namespace onnxrnn::program {
namespace {

// In multiply-adds. Less than elsewhere, because the threads have no time to fall asleep.
constexpr double kWorkOfThreadInLoop = 200'000;
constexpr double kWorkOfLongStep = 1e6;  // beside which reading the clock costs nothing

class Walk {
 public:
  Walk(const Loop& loop, const cpu::Machine& machine)
      : loop_(loop),
        machine_(machine),
        scratch_(machine.workspace),
        interruption_(machine.check),
        stepper_(*loop.stages[kStep].program, 1, machine, scratch_, kWorkOfThreadInLoop) {}

  void run_rows(StageNumber number, cpu::Range steps) {
    const Stage& stage = loop_.stages[number];
    if (stage.program->instructions() == 0) return;
    regions_.resize(stage.bindings.size());
    bind(stage, steps.begin, regions_.data());
    if (number == kBefore || number == kAfter) {
      return check(stage.program->run(regions_, steps.size(), machine_, {}, kWorkOfThreadInLoop));
    }
    cpu::Scratch scratch(machine_.workspace);
    Runner runner(*stage.program, steps.size(), machine_, scratch, kWorkOfThreadInLoop);
    std::ranges::copy(regions_, runner.ports());
    check(runner.run(steps.size()));
  }

  // Returns whether the loop goes on. If not, `chunk` ends where the loop did.
  bool run_chunk(cpu::Range& chunk) {
    first_ = chunk.begin;
    run_rows(kBefore, chunk);
    carry(loop_.reverse ? chunk.end : chunk.begin, /*inward=*/true);
    const bool is_long = loop_.stages[kStep].program->work() > kWorkOfLongStep;
    bool goes_on = true;
    for (int64_t done = 0; done < chunk.size() && goes_on; ++done) {
      const int64_t step = loop_.reverse ? chunk.end - 1 - done : chunk.begin + done;
      bind(loop_.stages[kStep], step, stepper_.ports());
      const char* const fault = stepper_.run(1);
      if (fault != nullptr && loop_.goes_on) {
        chunk.end = step;
        goes_on = false;
        break;
      }
      check(fault);
      if ((is_long || done == 0) && interruption_.requested()) interruption_.throw_if_requested();
      goes_on = !loop_.goes_on || *place(*loop_.goes_on, step) != std::byte{0};
      if (!goes_on) chunk.end = step + 1;
    }
    carry(loop_.reverse ? chunk.begin : chunk.end, /*inward=*/false);
    run_rows(kAfter, chunk);
    run_rows(kSums, chunk);
    return goes_on;
  }

 private:
  static void check(const char* fault) {
    if (fault != nullptr) reject(fault);
  }

  std::byte* place(size_t number, int64_t step) const {
    const Slot& slot = loop_.slots[number];
    return slot.data + (slot.holds_chunk ? step - first_ : step) * slot.step;
  }

  void bind(const Stage& stage, int64_t step, Region* regions) const {
    for (const auto [slot, shift] : stage.bindings) {
      *regions++ = {place(slot, step + shift), loop_.slots[slot].step};
    }
  }

  void carry(int64_t step, bool inward) const {
    for (size_t i = 0; i < loop_.slots.size(); ++i) {
      std::byte* const carried = loop_.slots[i].carried;
      if (carried == nullptr) continue;
      std::byte* const copy = place(i, step);
      std::memcpy(inward ? copy : carried, inward ? carried : copy, loop_.slots[i].step);
    }
  }

  const Loop& loop_;
  const cpu::Machine& machine_;
  cpu::Scratch scratch_;
  Interruption interruption_;
  Runner stepper_;
  std::vector<Region> regions_;
  int64_t first_ = 0;  // of the chunk
};

}  // namespace

int64_t Loop::run(int64_t steps, cpu::Machine machine) const {
  if (goes_on && reverse) reject("a loop that stops on its data must run forward");
  if (machine.workspace == nullptr) machine.workspace = &thread_workspace();
  const cpu::KernelFloatMode mode;
  Walk walk(*this, machine);
  walk.run_rows(kStart, {0, 1});
  int64_t done = 0;
  for (bool is_going = true; is_going && done < steps;) {
    const int64_t size = std::min(chunk, steps - done);
    const int64_t first = reverse ? steps - done - size : done;
    cpu::Range own{first, first + size};
    {
      const auto usual = cpu::KernelFloatMode::suspended();
      fill(own);
    }
    is_going = walk.run_chunk(own);
    done += own.size();
  }
  walk.run_rows(kFinish, {0, 1});
  return done;
}

}  // namespace onnxrnn::program
