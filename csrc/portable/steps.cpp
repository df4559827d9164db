// The portable time loop. Lengths act through masks, so nothing waits for the device.

#include <ATen/ops/stack.h>

#include <vector>

#include "core/shape.h"
#include "portable/cells.h"
#include "portable/padding.h"

namespace onnxrnn::portable {
namespace {

using at::Tensor;

// Where rows rest, in padding or by the mask, and where their states are reset. Each is [T, N, 1].
class Breaks {
 public:
  Breaks(const Tensors& operands, const Padding& padding, bool reverse)
      : idle_(padding.steps()), shift_(reverse ? 1 : 0) {
    const auto column = [&](Operand flags) {
      return operands[flags].to(operands[kX].device()).unsqueeze(2);
    };
    if (operands[kResets].defined()) resets_ = padding.zero_steps(column(kResets));
    if (!operands[kMask].defined()) return;
    const Tensor skipped = column(kMask).logical_not();
    idle_ = idle_.defined() ? idle_.logical_or(skipped) : skipped;
  }

  Tensor zero_idle(const Tensor& x) const { return idle_.defined() ? x.masked_fill(idle_, 0) : x; }
  // These may be undefined.
  Tensor idle_at(int64_t time) const { return idle_.defined() ? idle_[time] : Tensor(); }
  Tensor reset_before(int64_t time) const {
    return resets_.defined() && time + shift_ < resets_.size(0) ? resets_[time + shift_] : Tensor();
  }

 private:
  Tensor idle_;
  Tensor resets_;
  int64_t shift_;
};

void run_direction(const Layer& layer, int direction, Tensors& operands, OperandSet wanted,
                   Interruption& interruption) {
  const Tensor& x = operands[kX];
  const int64_t steps = x.size(0);
  const c10::SymInt units = operands[kW].sym_size(0) / layer.gates();
  const Sizes<c10::SymInt> sizes{steps, x.sym_size(1), x.sym_size(2), units,
                                 operands[kR].defined() ? operands[kR].sym_size(1) : units};
  const Padding padding(operands[kLengths], steps, x.device());
  const auto initial = [&](Operand state) {
    if (operands[state].defined() && steps > 0) return padding.zero_empty_rows(operands[state]);
    return x.new_zeros_symint({sizes.batch, extent_of(state, layer, sizes).columns});
  };

  const Breaks breaks(operands, padding, layer.runs_backward(direction));

  StepInputs step{layer, layer.activations[direction], operands,           {},
                  {},    initial(kInitialH),           initial(kInitialC), wanted[kGates]};
  const auto projected = project_inputs(layer, operands, breaks.zero_idle(x)).unbind(0);
  const auto highways = operands[kHighway].defined()
                            ? padding.zero_steps(operands[kHighway]).unbind(0)
                            : std::vector<Tensor>(steps);
  constexpr std::array kSequences{kY, kCells, kGates};
  std::array<std::vector<Tensor>, kSequences.size()> sequences;
  for (size_t i = 0; i < kSequences.size(); ++i) {
    if (wanted[kSequences[i]]) sequences[i].resize(steps);
  }

  for (int64_t turn = 0; turn < steps; ++turn) {
    if (interruption.requested()) interruption.throw_if_requested();
    const int64_t time = layer.runs_backward(direction) ? steps - 1 - turn : turn;
    step.projected = projected[time];
    step.highway = highways[time];
    const Tensor idle = breaks.idle_at(time);
    if (const Tensor reset = breaks.reset_before(time); reset.defined()) {
      step.hidden = step.hidden.masked_fill(reset, 0);
      step.cell = step.cell.masked_fill(reset, 0);
    }
    const Tensor hidden = step.hidden;
    const Tensor cell = step.cell;
    if (idle.defined()) {  // a resting state, however large, must not overflow in a discarded step
      step.hidden = hidden.masked_fill(idle, 0);
      step.cell = cell.masked_fill(idle, 0);
    }
    const StepOutputs next = run_cell(step);
    step.hidden = idle.defined() ? hidden.where(idle, next.hidden) : next.hidden;
    if (next.cell.defined()) step.cell = idle.defined() ? cell.where(idle, next.cell) : next.cell;
    const std::array results{step.hidden, next.cell, next.gates};
    for (size_t i = 0; i < kSequences.size(); ++i) {
      if (!sequences[i].empty()) sequences[i][time] = results[i];
    }
  }

  for (size_t i = 0; i < kSequences.size(); ++i) {
    const c10::SymInt columns = extent_of(kSequences[i], layer, sizes).columns;
    operands[kSequences[i]] = sequences[i].empty() ? x.new_zeros_symint({0, sizes.batch, columns})
                                                   : padding.zero_steps(at::stack(sequences[i]));
  }
  operands[kFinalH] = step.hidden;
  operands[kFinalC] = step.cell;
}

}  // namespace

void run_steps(const Layer& layer, Directions& operands, OperandSet wanted, InterruptCheck check) {
  Interruption interruption(check);
  for (int direction = 0; direction < layer.directions(); ++direction) {
    run_direction(layer, direction, operands[direction], wanted, interruption);
  }
}

}  // namespace onnxrnn::portable
