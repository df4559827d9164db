#pragma once

// The forward driver for a few long sequences through a tiny layer. X is multiplied by W a chunk at
// a time, and then one kernel runs all the chunk's steps.

#include "cpu/weights.h"

namespace onnxrnn::cpu {

class TinyJob : public Job<float> {
 public:
  TinyJob(const Problem& problem, const Machine& machine, const Schedule& schedule, int direction,
          const Dealt& dealt, int parts, Scratch& scratch, Interruption& interruption);

  void run(Crew::Member member) const;

 private:
  const float* arrange(const Weights<float>& weights, Scratch& scratch) const;
  void run_together(const Batch& batch) const;
  void run_chunk(const Batch& batch, Range steps) const;
  // `done` steps of the chunk come before these.
  void run_steps(const Batch& batch, Range steps, int64_t done) const;
  void run_between_breaks(const Batch& batch, Range steps) const;
  // Between some steps of one sequence and the rows of a buffer.
  Transfer<float> over_time(Operand operand, Row row, Range steps, int64_t columns, float* buffer,
                            int64_t buffer_row) const;

  const TinyKernel& tiny_;
  const Dealt dealt_;
  const int64_t state_row_;
  const int64_t x_row_;
  const int64_t input_row_;
  Weights<float> input_;
  std::array<const float*, kMaxStages> weights_{};
  float* const x_;
  float* const inputs_;  // [steps, sequences, input_row_]
  float* const hidden_;  // [1 + steps, sequences, state_row_]
  float* const states_;  // the cells, then a stage's operand
  float* const held_;    // h and c of the rows at a break, then a row of zeros
};

}  // namespace onnxrnn::cpu
