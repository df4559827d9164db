#pragma once

// Where `resets` and `mask` break the recurrence of one direction. Steps count as they are run.

#include "cpu/engine.h"

namespace onnxrnn::cpu {

class Breaks {
 public:
  Breaks(const std::array<View, kOperands>& views, bool reverse)
      : resets_(views[kResets]), mask_(views[kMask]), reverse_(reverse) {}

  bool any() const { return resets_.data != nullptr || can_skip(); }
  bool can_skip() const { return mask_.data != nullptr; }

  bool skips(Row row, int64_t step) const {
    return can_skip() && !is_set(mask_, row, reverse_ ? row.length - 1 - step : step);
  }

  // A reset lies between two times, so in reverse the first step has none before it.
  bool resets_before(Row row, int64_t step) const {
    if (resets_.data == nullptr || step >= row.length || (reverse_ && step == 0)) return false;
    return is_set(resets_, row, reverse_ ? row.length - step : step);
  }

 private:
  static bool is_set(const View& flags, Row row, int64_t time) {
    return static_cast<const uint8_t*>(flags.data)[time * flags.time + row.index * flags.row] != 0;
  }

  const View& resets_;
  const View& mask_;
  bool reverse_;
};

}  // namespace onnxrnn::cpu
