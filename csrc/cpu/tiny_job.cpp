#include "cpu/tiny_job.h"

#include <cstring>

namespace onnxrnn::cpu {
namespace {

constexpr int64_t kChunkSteps = 48;
constexpr int64_t kTogether = 2;

// With these for its sequences, a transfer's rows can be steps.
constexpr auto kCountingRows = [] {
  std::array<Row, kChunkSteps> rows{};
  for (int64_t i = 0; i < kChunkSteps; ++i) rows[i] = {i, 1};
  return rows;
}();

}  // namespace

TinyJob::TinyJob(const Problem& problem, const Machine& machine, const Schedule& schedule,
                 int direction, const Dealt& dealt, int parts, Scratch& scratch,
                 Interruption& interruption)
    : Job(problem, machine, direction, dealt.rows, parts, scratch, interruption),
      tiny_(*tiny_kernel(problem, machine)),
      dealt_(dealt),
      state_row_((tiny_.halves + 1) / 2 * lanes_),
      x_row_(stride_for<float>(sizes_.input)),
      input_row_(round_up(sizes_.hidden, group_) * spec_.input.gates.count),
      input_(weights_of(0, schedule.real_steps, 1, scratch)),
      x_(scratch.take<float>({kChunkSteps, x_row_})),
      inputs_(scratch.take<float>({kChunkSteps * kTogether, input_row_})),
      hidden_(scratch.take<float>({(1 + kChunkSteps) * kTogether, state_row_})),
      states_(scratch.take<float>({2 * kTogether, state_row_})),
      held_(scratch.take<float>({2 * kTogether + 1, state_row_})) {
  std::fill_n(held_ + 2 * kTogether * state_row_, state_row_, 0.0F);
  for (int stage = 0; stage < spec_.stages.count; ++stage) {
    weights_[stage] = arrange(weights_of(1 + stage), scratch);
  }
}

// Each pack writes whole vectors, so a gate in a lower half goes before the one that follows it.
const float* TinyJob::arrange(const Weights<float>& weights, Scratch& scratch) const {
  const int64_t whole = tiny_.halves / 2;
  const int64_t row = (tiny_columns(weights.gates(), tiny_.halves) + 1) * lanes_;
  const int64_t depth = round_up(sizes_.hidden, kTinyDepthGrain);
  auto* const arranged = scratch.take<float>({depth, row});
  std::fill(arranged + sizes_.hidden * row, arranged + depth * row, 0.0F);
  weights.for_each_vector(scratch, [&](int gate, int64_t unit, const View& source) {
    const int64_t column = unit < whole * lanes_
                               ? gate * whole * lanes_ + unit
                               : (2 * whole * weights.gates() + gate) * lanes_ / 2;
    kernels_.pack({source, sizes_.hidden, std::min(lanes_, sizes_.hidden - unit), arranged + column,
                   lanes_, row});
  });
  return arranged;
}

void TinyJob::run(Crew::Member /*member*/) const {
  fill_constants(0);
  input_.pack({0, sizes_.hidden});
  const int64_t together = tiny_.pair == nullptr ? 1 : kTogether;
  for (int64_t first = 0; first < std::ssize(rows_); first += together) {
    run_together({&rows_[first], std::min(together, std::ssize(rows_) - first),
                  dealt_.group + first * dealt_.groups});
  }
}

void TinyJob::run_together(const Batch& batch) const {
  std::fill_n(hidden_, kTogether * state_row_, 0.0F);
  std::fill_n(states_, kTogether * state_row_, 0.0F);
  const auto state = [&](Operand operand, Range rows, float* buffer) {
    return transfer(views_[operand], batch, rows, 0, {0, sizes_.hidden}, buffer, state_row_);
  };
  if (views_[kInitialH].data != nullptr) kernels_.load(state(kInitialH, {0, batch.count}, hidden_));
  if (views_[kInitialC].data != nullptr) kernels_.load(state(kInitialC, {0, batch.count}, states_));

  // The shorter sequence comes last, so the other goes on alone in the same place.
  int64_t time = 0;
  for (Batch running = batch; running.count > 0; --running.count) {
    const int64_t last = running.count - 1;
    while (time < batch.rows[last].length) {
      if (interruption_.requested()) return;
      const Range steps{time, std::min(time + kChunkSteps, batch.rows[last].length)};
      run_chunk(running, steps);
      time = steps.end;
    }
    for (const auto& [operand, buffer] : {std::pair{kFinalH, hidden_}, {kFinalC, states_}}) {
      if (views_[operand].data == nullptr) continue;
      if (time == 0) std::fill_n(buffer + last * state_row_, state_row_, 0.0F);
      kernels_.store(state(operand, {last, last + 1}, buffer));
    }
    clear_padding(batch.rows[last]);
    clear_skipped_records(batch.rows[last], batch.first + last * dealt_.groups);
  }
}

void TinyJob::run_chunk(const Batch& batch, Range steps) const {
  for (int64_t r = 0; r < batch.count; ++r) {
    const Transfer<float> gather = over_time(kX, batch.rows[r], steps, sizes_.input, x_, x_row_);
    Rows<const float> x{x_, x_row_};
    if (gather.view.type == ElementType::Float32 && gather.view.column == 1) {
      x = {static_cast<const float*>(gather.view.data), gather.view.row};
    } else {
      kernels_.load(gather);
    }
    input_.multiply({0, sizes_.hidden}, x, steps.size(),
                    {inputs_ + r * input_row_, batch.count * input_row_}, false);
  }
  breaks_.any() ? run_between_breaks(batch, steps) : run_steps(batch, steps, 0);
  const int64_t step_size = batch.count * state_row_;
  for (int64_t r = 0; r < batch.count && views_[kY].data != nullptr; ++r) {
    kernels_.store(over_time(kY, batch.rows[r], steps, sizes_.hidden,
                             hidden_ + step_size + r * state_row_, step_size));
  }
  std::copy_n(hidden_ + steps.size() * step_size, step_size, hidden_);
}

void TinyJob::run_steps(const Batch& batch, Range steps, int64_t done) const {
  (batch.count == 1 ? tiny_.single
                    : tiny_.pair)({.steps = steps.size(),
                                   .units = sizes_.hidden,
                                   .weights = weights_,
                                   .constants = constants_,
                                   .width = width_,
                                   .inputs = inputs_ + done * batch.count * input_row_,
                                   .input_row = input_row_,
                                   .group = group_,
                                   .last_input_gate = input_.last_gate_stride(),
                                   .hidden = hidden_ + done * batch.count * state_row_,
                                   .cell = states_,
                                   .spare = states_ + kTogether * state_row_,
                                   .records = records_at(batch, steps.begin),
                                   .record_row = record_size_ * dealt_.groups,
                                   .record_step = record_size_ * sizes_.batch});
}

// The kernel runs from one break to the next. A step that a row skips is a run of its own.
void TinyJob::run_between_breaks(const Batch& batch, Range steps) const {
  const auto any_row = [&](bool (Breaks::*test)(Row, int64_t) const, int64_t step) {
    return (breaks_.*test)(batch.rows[0], step) ||
           (batch.count > 1 && (breaks_.*test)(batch.rows[1], step));
  };
  const auto copy = [&](const float* source, float* target) {
    for (int64_t i = 0; i < state_row_; i += 4)
      std::memcpy(target + i, source + i, 4 * sizeof(float));
  };
  const float* const zeros = held_ + 2 * kTogether * state_row_;
  for (Range run{steps.begin, steps.begin}; run.end < steps.end; run.begin = run.end) {
    const bool is_skipped = any_row(&Breaks::skips, run.end++);
    while (!is_skipped && run.end < steps.end && !any_row(&Breaks::skips, run.end) &&
           !any_row(&Breaks::resets_before, run.end)) {
      ++run.end;
    }
    // The state before a step is also the Y of the last one, which a reset must leave.
    float* const before = hidden_ + (run.begin - steps.begin) * batch.count * state_row_;
    std::array<bool, kTogether> resets{};
    std::array<bool, kTogether> skips{};
    for (int64_t r = 0, at = 0; r < batch.count; ++r, at += state_row_) {
      resets[r] = breaks_.resets_before(batch.rows[r], run.begin);
      skips[r] = breaks_.skips(batch.rows[r], run.begin);
      if (resets[r]) {
        copy(before + at, held_ + at);
        copy(zeros, before + at);
        copy(zeros, states_ + at);
      }
      if (skips[r]) copy(states_ + at, held_ + kTogether * state_row_ + at);
    }
    if (!skips[0] || !skips[batch.count - 1]) run_steps(batch, run, run.begin - steps.begin);
    for (int64_t r = 0, at = 0; r < batch.count; ++r, at += state_row_) {
      if (skips[r]) {
        copy(before + at, before + batch.count * state_row_ + at);
        copy(held_ + kTogether * state_row_ + at, states_ + at);
      }
      if (resets[r]) copy(held_ + at, before + at);
    }
  }
}

Transfer<float> TinyJob::over_time(Operand operand, Row row, Range steps, int64_t columns,
                                   float* buffer, int64_t buffer_row) const {
  View view = advanced(views_[operand], row.index, 0);
  view.row = view.time;
  view = advanced(view, reverse_ ? row.length - 1 - steps.begin : steps.begin, 0);
  view.row = reverse_ ? -view.time : view.time;
  return {view, kCountingRows.data(), steps.size(), 0, false, columns, buffer, buffer_row, lanes_};
}

}  // namespace onnxrnn::cpu
