#pragma once

// Runs programs over time, in chunks of steps. Only what follows from the state goes step by step:
// the other stages take all the steps of a chunk as their rows.

#include <functional>
#include <optional>

#include "program/program.h"

namespace onnxrnn::program {

// The memory behind a port.
struct Slot {
  std::byte* data;
  int64_t step;      // bytes from one step's copy to the next; 0 where all share one
  bool holds_chunk;  // only, and not all steps
  // A state has a copy before each step, and one after the last. Between chunks it is kept here.
  std::byte* carried = nullptr;
};

struct Binding {
  size_t slot;
  int64_t shift;  // 1 for the later of a state's two copies
};

struct Stage {
  const Program* program;
  std::vector<Binding> bindings;  // for each port
};

enum StageNumber : uint8_t {
  kStart,   // once
  kBefore,  // for each chunk
  kStep,
  kAfter,
  kSums,    // for each chunk, adding to slots that the steps share
  kFinish,  // once
  kStages
};

struct Loop {
  std::array<Stage, kStages> stages;
  std::vector<Slot> slots;
  int64_t chunk;
  bool reverse;
  std::optional<size_t> goes_on;         // a slot of one bool, which ends the loop if it is false
  std::function<void(cpu::Range)> fill;  // called as a chunk begins, with its steps

  // Returns how many steps it took. Throws ArgumentError if the data are at fault, except that a
  // loop with `goes_on` just ends before a step that fails.
  int64_t run(int64_t steps, cpu::Machine machine) const;
};

}  // namespace onnxrnn::program
