#pragma once

// A step of a single sequence that reads about half of R.
//
// One row uses each weight once, so its product waits for the cache. A step takes the units in
// blocks, upward on even steps and downward on odd ones. For a block, the units behind it already
// have their new state, so the weights on that side serve this step and the next in one reading.
// The next step comes from the other side, and finds those terms summed.
//
// A part can work ahead only on the units that it owns. So that the bits do not depend on the
// parts, each sum is always cut in the same places: at the block's ends, and at the middle of H.

#include "cpu/panels.h"
#include "cpu/scratch.h"

namespace onnxrnn::cpu {

template <class T>
class Sweep {
 public:
  Sweep() = default;
  Sweep(const Panels<T>& weights, int64_t units, int64_t block, Scratch& scratch)
      : weights_(weights),
        units_(units),
        block_(block),
        middle_(piece_of(units, 0, 2, block).end),
        sums_row_(stride_for<T>(round_up(units, block) * weights.gates)),
        sums_(scratch.take<T>({2, sums_row_})) {}

  bool in_use() const { return sums_ != nullptr; }
  int64_t block() const { return block_; }

  // Runs `cell` on the units in `own`, which is the same at every step and made of whole blocks.
  // `afresh` if the state is not the one that the step before has worked ahead with.
  void run(Step<T>& step, int64_t time, bool afresh, Range own,
           void (*cell)(const Step<T>&)) const {
    const bool upward = time % 2 == 0;
    const int gates = weights_.gates;
    // Each has a row for this step and one for the next.
    const Rows<const T> states{step.planes[kHidden],
                               step.planes[kNextHidden] - step.planes[kHidden]};
    const Rows<T> sums{sums_ + (upward ? 0 : sums_row_), upward ? sums_row_ : -sums_row_};
    const int64_t blocks = (own.size() + block_ - 1) / block_;
    for (int row = afresh ? 0 : 1; row < 2; ++row) {
      std::fill_n(sums.data + row * sums.stride + own.begin * gates, blocks * block_ * gates, T{0});
    }
    const auto owned = [&](Range terms) {
      return terms.begin >= own.begin && terms.end <= own.end;
    };

    for (int64_t turn = 0; turn < blocks; ++turn) {
      const int64_t first = own.begin + (upward ? turn : blocks - 1 - turn) * block_;
      const Range block{first, std::min(first + block_, units_)};
      const Rows<T> target{sums.data + first * gates, sums.stride};
      for (const Range terms : beside(block, upward)) {
        if (afresh || !owned(terms)) weights_.add_terms(block, terms, states, 1, target);
      }
      weights_.add_terms(block, block, states, 1, target);
      for (const Range terms : beside(block, !upward)) {
        weights_.add_terms(block, terms, states, owned(terms) ? 2 : 1, target);
      }
      step.first_unit = block.begin;
      step.end_unit = block.end;
      step.products = target.data;
      cell(step);
    }
  }

 private:
  // The units above or below a block: those in its own half of H, then those in the other.
  std::array<Range, 2> beside(Range block, bool above) const {
    const bool low = block.begin < middle_;
    if (above) return {Range{block.end, low ? middle_ : units_}, {low ? middle_ : units_, units_}};
    return {Range{low ? 0 : middle_, block.begin}, {0, low ? 0 : middle_}};
  }

  Panels<T> weights_;
  int64_t units_ = 0;
  int64_t block_ = 0;
  int64_t middle_ = 0;
  int64_t sums_row_ = 0;
  T* sums_ = nullptr;
};

}  // namespace onnxrnn::cpu
