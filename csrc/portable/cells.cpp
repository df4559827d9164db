#include "portable/cells.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/where.h>

#include <limits>

namespace onnxrnn::portable {
namespace {

using at::Tensor;

// Unlike clamp, whose slope at a bound depends on the torch version, this has slope 1 there.
Tensor bounded(const Tensor& x, double low, double high) {
  return x.masked_fill(x < low, low).masked_fill(x > high, high);
}

Tensor clipped(const Tensor& x, double bound) {
  // A bound beyond the dtype's range bounds nothing, and masked_fill would refuse it.
  const double largest = x.scalar_type() == at::kDouble ? std::numeric_limits<double>::max()
                                                        : std::numeric_limits<float>::max();
  return bound > largest ? x : bounded(x, -bound, bound);
}

Tensor activate(const Activation& activation, const Tensor& x) {
  const double alpha = activation.alpha;
  const double beta = activation.beta;
  switch (activation.kind) {
    case ActivationKind::Sigmoid:
      return x.sigmoid();
    case ActivationKind::Tanh:
      return x.tanh();
    case ActivationKind::Relu:
      return x.relu();
    case ActivationKind::Affine:
      return x * alpha + beta;
    case ActivationKind::LeakyRelu:
      return at::where(x < 0, x * alpha, x);
    case ActivationKind::ThresholdedRelu:
      return x.masked_fill(x < alpha, 0);
    case ActivationKind::ScaledTanh:
      return (x * beta).tanh() * alpha;
    case ActivationKind::HardSigmoid:
      return bounded(x * alpha + beta, 0, 1);
    case ActivationKind::Elu:
      // The unused branch must stay finite, or its zero gradient becomes NaN.
      return at::where(x < 0, x.masked_fill(x > 0, 0).expm1() * alpha, x);
    case ActivationKind::Softsign: {
      const Tensor finite = clipped(x, 1e18);  // so that infinity gives 1
      return finite / (finite.abs() + 1);
    }
    case ActivationKind::Softplus:
      return at::softplus(x, 1, 40);  // from 40 on, x itself is exact in double
  }
  TORCH_INTERNAL_ASSERT(false, "unknown activation");
}

Tensor gate(const StepInputs& step, int role, const Tensor& sum) {
  return activate(step.activations[role], clipped(sum, step.layer.clip));
}

// Takes a tensor's gates apart along `axis`, and numbers them as the cell does.
class Gates {
 public:
  Gates(const Layer& layer, Operand operand, const Tensor& tensor, int64_t count, int64_t axis = -1)
      : layer_(layer), operand_(operand) {
    if (tensor.defined()) blocks_ = tensor.tensor_split(count, axis);
  }
  Tensor operator[](int index) const {
    return blocks_.empty() ? Tensor() : blocks_[layer_.block_of(operand_, index)];
  }

 private:
  const Layer& layer_;
  Operand operand_;
  std::vector<Tensor> blocks_;
};

Tensor plus(const Tensor& sum, const Tensor& term) {
  return term.defined() ? sum + term : sum;
}

Tensor recurrent_product(const StepInputs& step) {
  return at::linear(step.hidden, step.operands[kR], step.operands[kRecurrentBias]);
}

StepOutputs rnn(const StepInputs& step) {
  return {gate(step, 0, step.projected + recurrent_product(step))};
}

StepOutputs gru(const StepInputs& step) {
  const Gates inputs(step.layer, kW, step.projected, 3);
  Tensor update;
  Tensor recurrent;
  if (step.layer.cell == CellKind::GruLinearBeforeReset) {
    const Gates products(step.layer, kR, recurrent_product(step), 3);
    update = gate(step, 0, inputs[0] + products[0]);
    recurrent = gate(step, 0, inputs[1] + products[1]) * products[2];
  } else {
    const Gates weights(step.layer, kR, step.operands[kR], 3, 0);
    const Gates biases(step.layer, kRecurrentBias, step.operands[kRecurrentBias], 3);
    update = gate(step, 0, inputs[0] + at::linear(step.hidden, weights[0], biases[0]));
    const Tensor reset = gate(step, 0, inputs[1] + at::linear(step.hidden, weights[1], biases[1]));
    recurrent = at::linear(reset * step.hidden, weights[2], biases[2]);
  }
  return {(1 - update) * gate(step, 1, inputs[2] + recurrent) + update * step.hidden};
}

StepOutputs lstm(const StepInputs& step) {
  const Layer& layer = step.layer;
  const Gates sums(layer, kW, step.projected + recurrent_product(step), 4);
  const Gates peepholes(layer, kPeepholes, step.operands[kPeepholes], 3);
  const auto peeping_gate = [&](int index, const Tensor& cell, double bias = 0) {
    const Tensor sum = bias == 0 ? sums[index] : sums[index] + bias;
    return gate(step, 0, peepholes[index].defined() ? sum + peepholes[index] * cell : sum);
  };
  const Tensor input = peeping_gate(0, step.cell);
  const Tensor forget =
      layer.input_forget ? 1 - input : peeping_gate(2, step.cell, layer.forget_bias);
  const Tensor fresh = gate(step, 1, sums[3]);
  const Tensor cell = clipped(forget * step.cell + input * fresh, layer.cell_clip);
  const Tensor output = peeping_gate(1, cell);
  const Tensor squashed = activate(step.activations[2], cell);
  Tensor hidden = output * squashed;
  if (layer.cell == CellKind::ProjectedLstm) {
    hidden = clipped(at::linear(hidden, step.operands[kProjection]), layer.projection_clip);
  }
  return {hidden, cell,
          step.trace_gates ? at::cat({input, output, forget, fresh, squashed}, -1) : Tensor()};
}

StepOutputs sru(const StepInputs& step) {
  const Gates inputs(step.layer, kW, step.projected, 3);
  const Gates biases(step.layer, kInputBias, step.operands[kInputBias], 2);
  const Tensor forget = gate(step, 0, plus(inputs[0], biases[0]));
  const Tensor reset = gate(step, 0, plus(inputs[1], biases[1]));
  const Tensor cell = forget * step.cell + (1 - forget) * inputs[2];
  Tensor squashed = activate(step.activations[1], cell);
  if (step.operands[kCellMask].defined()) squashed = squashed * step.operands[kCellMask];
  return {reset * squashed + (1 - reset) * step.highway, cell};
}

}  // namespace

Tensor project_inputs(const Layer& layer, const Tensors& operands, const Tensor& x) {
  return at::linear(x, operands[kW], layer.cell == CellKind::Sru ? Tensor() : operands[kInputBias]);
}

StepOutputs run_cell(const StepInputs& step) {
  switch (step.layer.cell) {
    case CellKind::Rnn:
      return rnn(step);
    case CellKind::Gru:
    case CellKind::GruLinearBeforeReset:
      return gru(step);
    case CellKind::Lstm:
    case CellKind::ProjectedLstm:
      return lstm(step);
    case CellKind::Sru:
      return sru(step);
  }
  TORCH_INTERNAL_ASSERT(false, "unknown cell");
}

}  // namespace onnxrnn::portable
