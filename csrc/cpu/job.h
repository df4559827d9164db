#pragma once

// What the forward and backward drivers share: one direction's sizes, options and buffers, and the
// order in which its sequences and steps are taken.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <type_traits>
#include <vector>

#include "cpu/breaks.h"
#include "cpu/crew.h"
#include "cpu/engine.h"
#include "cpu/float_mode.h"
#include "cpu/packed.h"
#include "cpu/plan.h"
#include "cpu/range.h"
#include "cpu/scratch.h"

namespace onnxrnn::cpu {

// The sequences, longest first, so that those still running at any step are a prefix.
struct Schedule {
  std::span<const Row> rows;
  int64_t real_steps = 0;

  Schedule(const Problem& problem, Scratch& scratch);
};

// A job's share of the sequences: every `groups`th of the schedule, from number `group` on.
struct Dealt {
  std::span<const Row> rows;
  int group;
  int groups;
};

// Sequences that go through time together.
struct Batch {
  const Row* rows;
  int64_t count;
  int64_t first;  // its first sequence's place in the schedule

  int64_t steps() const { return rows[0].length; }
  int64_t running_at(int64_t step) const {
    if (rows[count - 1].length > step) return count;
    return std::partition_point(rows, rows + count, [&](Row row) { return row.length > step; }) -
           rows;
  }
};

// Consecutive steps of a batch whose rows, laid end to end, go through one product.
struct Chunk {
  Range steps;
  int64_t rows = 0;
};

// The most steps that have at most `most_rows` rows: from `edge` on, or else those before it.
inline Chunk chunk_at(const Batch& batch, int64_t edge, bool onward, int64_t most_rows) {
  int64_t steps = 0;
  int64_t rows = 0;
  for (const int64_t left = onward ? batch.steps() - edge : edge; steps < left; ++steps) {
    const int64_t running = batch.running_at(onward ? edge + steps : edge - 1 - steps);
    if (rows + running > most_rows) break;
    rows += running;
  }
  return {onward ? Range{edge, edge + steps} : Range{edge - steps, edge}, rows};
}

// Calls visit(time, its rows, its first row in the chunk) for each step.
template <class Visit>
void for_each_step(const Batch& batch, const Chunk& chunk, const Visit& visit) {
  int64_t offset = 0;
  for (int64_t time = chunk.steps.begin; time < chunk.steps.end; ++time) {
    const int64_t running = batch.running_at(time);
    visit(time, running, offset);
    offset += running;
  }
}

template <class T>
const Kernels<T>& kernels_of(const Machine& machine) {
  if constexpr (std::is_same_v<T, float>) {
    return machine.kernels->single;
  } else {
    return machine.kernels->wide;
  }
}

template <class T>
class Weights;

template <class T>
class Job {
 public:
  const Crew& crew() const { return crew_; }

 protected:
  Job(const Problem& problem, const Machine& machine, int direction, std::span<const Row> rows,
      int parts, Scratch& scratch, Interruption& interruption);

  // How many units a stage's pointwise part has, and how deep its product is.
  int64_t units_of(int stage) const {
    return stage == spec_.stages.count - 1 ? sizes_.output : sizes_.hidden;
  }
  int64_t depth_of(int stage) const { return stage == 0 ? sizes_.output : sizes_.hidden; }
  int64_t whole_vectors(int64_t size) const { return (size + lanes_ - 1) & -lanes_; }
  // Parts meet at cache lines, so that no two write to one.
  Range share_of(int64_t units, int part) const {
    return piece_of(units, part, crew_.parts(), kCacheLine / sizeof(T));
  }
  // One gate's rows of a matrix among `views`, which are the operands or their gradients.
  View gate_of(const std::array<View, kOperands>& views, Operand matrix, int gate) const {
    return advanced(views[matrix], layer_.block_of(matrix, gate) * sizes_.hidden, 0);
  }

  int64_t batches() const { return (std::ssize(rows_) + kMaxRows - 1) / kMaxRows; }
  // The job's sequences are every `every`th of the schedule, from `first` on.
  Batch batch_at(int64_t index, int64_t first = 0, int64_t every = 1) const {
    const int64_t begin = index * batch_rows_;
    const int64_t count = std::min(std::ssize(rows_) - begin, batch_rows_);
    return {rows_.data() + begin, count, first + begin * every};
  }

  // Between `columns` of `view` at one step and the same columns of `buffer`.
  Transfer<T> transfer(const View& view, const Batch& batch, Range rows, int64_t step,
                       Range columns, T* buffer, int64_t buffer_row) const {
    return {.view = advanced(view, 0, columns.begin),
            .rows = batch.rows + rows.begin,
            .count = rows.size(),
            .step = step,
            .reverse = reverse_,
            .columns = columns.size(),
            .buffer = buffer + rows.begin * buffer_row + columns.begin,
            .buffer_row = buffer_row,
            .buffer_vector = lanes_};
  }

  // Calls work on the whole range; on pieces of a very wide one, until the call is interrupted.
  template <class Work>
  void in_pieces(Range range, const Work& work) const {
    constexpr int64_t kPiece = 384;  // a multiple of every tile's width
    if (!interruption_.watched() || range.size() <= 3 * kPiece) return work(range);
    for (int64_t first = range.begin; first < range.end; first += kPiece) {
      if (first > range.begin && interruption_.requested()) return;
      work(Range{first, std::min(first + kPiece, range.end)});
    }
  }

  T* plane(int index) const { return planes_ + index * batch_rows_ * plane_row_; }
  // Fills some rows of a plane from a state, or with zeros when there is none.
  void load_state(const View& state, const Batch& batch, Range rows, int64_t columns,
                  T* target) const;
  void fill_constants(int part) const;
  // Product 0 is with W, and the stages' follow. With a scratch, they get panels of their own if
  // that pays when they multiply `rows` rows, `passes` times.
  Weights<T> weights_of(int product) const;
  Weights<T> weights_of(int product, int64_t rows, int64_t passes, Scratch& scratch) const;
  // Writes the zeros past a sequence's end.
  void clear_padding(Row row) const;
  // A skipped step's results are dropped, but its record meets the gradients, and must be finite.
  void clear_skipped_records(Row row, int64_t place) const;
  // Some units of one row of a plane.
  std::span<T> units_in(T* plane, int64_t row, Range units) const {
    return {plane + row * plane_row_ + units.begin, static_cast<size_t>(units.size())};
  }
  // Room for each state of the rows that skip a step; null without a mask.
  T* take_held_states(Scratch& scratch) const {
    if (!breaks_.can_skip()) return nullptr;
    return scratch.take<T>({spec_.states.count, batch_rows_, plane_row_});
  }
  // Calls visit(state, row, room for its units) for each state that `stage` writes, in each of
  // `rows` that skips `step`. `held` comes from take_held_states.
  template <class Visit>
  void for_each_skipped(T* held, const Batch& batch, Range rows, int64_t step, int stage,
                        Range units, const Visit& visit) const {
    for (int64_t r = rows.begin; breaks_.can_skip() && r < rows.end; ++r) {
      if (!breaks_.skips(batch.rows[r], step)) continue;
      for (int index = 0; index < spec_.states.count; ++index) {
        const State& state = spec_.states[index];
        if (state.stage == stage) visit(state, r, units_in(held, index * batch_rows_ + r, units));
      }
    }
  }
  // Zeroes those units of each of `rows` that has a reset before `step`.
  void reset(T* plane, const Batch& batch, Range rows, int64_t step, Range units) const;
  static void clear(const View& output, int64_t time, int64_t row, int64_t columns);
  // Everything of a Step that is the same for every step.
  Step<T> blank_step() const;
  T* records_at(const Batch& batch, int64_t step) const {
    if (records_ == nullptr) return nullptr;
    return records_ + (step * sizes_.batch + batch.first) * record_size_;
  }

  Interruption& interruption_;
  const bool has_long_steps_;  // so that reading the clock in each costs nothing
  const Layer& layer_;
  const PackedLayer* const packed_;
  const int direction_;
  const Sizes<int64_t> sizes_;
  const std::array<View, kOperands>& views_;
  const KernelSet& kernel_set_;
  const Kernels<T>& kernels_;
  const CellKernels<T>& cell_;
  const CellSpec& spec_;
  const int64_t lanes_;
  const int64_t group_;  // how many units lie side by side in a forward product's result
  const bool reverse_;
  const Breaks breaks_;
  const std::span<const Row> rows_;
  const int64_t batch_rows_;
  const int64_t width_;
  const int64_t plane_row_;
  const int64_t record_size_;
  const Crew crew_;
  CellOptions<T> options_;
  T* const own_constants_;  // null with packed weights
  const T* const constants_;
  T* const planes_;
  T* records_ = nullptr;
};

// Only the calling thread can learn of an interruption, so it watches until the others have ended.
void run_watched(int workers, const std::function<void(int)>& work, const Machine& machine,
                 Interruption& interruption);

// Runs every part of every job. Jobs come direction by direction.
template <class Jobs>
void run_jobs(const Jobs& jobs, const Sharing& sharing, const Machine& machine,
              Interruption& interruption) {
  const int together = sharing.groups * (sharing.directions_apart ? 2 : 1);
  const auto work = [&](int worker) {
    const KernelFloatMode mode;
    for (size_t index = worker / sharing.parts; index < jobs.size(); index += together) {
      jobs[index].run(Crew::Member(jobs[index].crew(), worker % sharing.parts));
    }
  };
  const int workers = together * sharing.parts;
  if (workers == 1) {
    work(0);
  } else if (interruption.watched()) {
    run_watched(workers, std::cref(work), machine, interruption);
  } else {
    machine.run(workers, std::cref(work));
  }
  interruption.throw_if_requested();
}

}  // namespace onnxrnn::cpu
