// Calls that ATen's own recurrent operators can express go to them, and so to cuDNN on a GPU.

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_pack_padded_sequence.h>
#include <ATen/ops/_pad_packed_sequence.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gru.h>
#include <ATen/ops/lstm.h>
#include <ATen/ops/rnn_relu.h>
#include <ATen/ops/rnn_tanh.h>
#include <ATen/ops/stack.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <vector>

#include "portable/padding.h"
#include "portable/portable.h"

namespace onnxrnn::portable {
namespace {

using at::Tensor;

bool is_relu_rnn(const Layer& layer) {
  const auto relu = [&](int d) { return layer.activations[d][0].kind == ActivationKind::Relu; };
  return layer.cell == CellKind::Rnn && relu(0) && relu(layer.directions() - 1);
}

// cuDNN asks on every call for flatten_parameters(), which the caller of an operator cannot follow.
class WithoutFlatteningAdvice : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("flatten_parameters") == std::string::npos) outer_->process(warning);
  }

 private:
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

Tensor in_torch_order(const Layer& layer, Operand operand, const Tensor& tensor) {
  const auto order = torch_gate_order(layer.cell);
  if (order == layer.gate_order) return tensor.contiguous();
  const auto blocks = tensor.tensor_split(layer.gates());
  std::vector<Tensor> arranged(blocks.size());
  for (int gate = 0; gate < layer.gates(); ++gate) {
    arranged[order[gate]] = blocks[layer.block_of(operand, gate)];
  }
  return at::cat(arranged);
}

std::vector<Tensor> torch_parameters(const Layer& layer, const Directions& operands) {
  std::vector<Tensor> parameters;
  for (int direction = 0; direction < layer.directions(); ++direction) {
    const Tensors& own = operands[direction];
    for (const Operand operand : {kW, kR, kInputBias, kRecurrentBias}) {
      if (own[operand].defined())
        parameters.push_back(in_torch_order(layer, operand, own[operand]));
    }
    if (own[kProjection].defined()) parameters.push_back(own[kProjection].contiguous());
  }
  // cuDNN always adds biases. If the first weight's storage is laid out as it wants, it takes them
  // from there unchecked, and in a flattened stack of layers that is the next layer's weights.
  if (!operands[0][kInputBias].defined()) parameters[0] = parameters[0].clone();
  return parameters;
}

// Reverses each sequence within its own length.
Tensor reversed(const Tensor& sequence, const Tensor& lengths) {
  if (!lengths.defined()) return sequence.flip(0);
  const Tensor last = lengths.to(sequence.device(), at::kLong).sub(1);
  const Tensor time = at::arange(sequence.size(0), last.options()).unsqueeze(1);
  const Tensor source = time.where(time.gt(last), last.sub(time));
  return sequence.gather(0, source.unsqueeze(2).expand_as(sequence));
}

struct Results {
  Tensor y;
  std::vector<Tensor> states;
};

// `batch_sizes` is undefined unless x is packed.
Results call_aten(const Layer& layer, const Tensor& x, const Tensor& batch_sizes,
                  const std::vector<Tensor>& states, const std::vector<Tensor>& parameters,
                  bool biased) {
  const WithoutFlatteningAdvice quiet;
  // cuDNN has a backward pass only in training mode, for which it keeps much memory.
  const auto is_trained = [](const Tensor& tensor) { return tensor.requires_grad(); };
  const bool train =
      at::GradMode::is_enabled() && (is_trained(x) || std::ranges::any_of(states, is_trained) ||
                                     std::ranges::any_of(parameters, is_trained));
  const bool both = layer.directions() == 2;
  const auto call = [&](const auto& function, const auto& state) {
    return batch_sizes.defined()
               ? function(x, batch_sizes, state, parameters, biased, 1, 0.0, train, both)
               : function(x, state, parameters, biased, 1, 0.0, train, both, false);
  };
  if (is_lstm(layer.cell)) {
    const auto [y, h, c] = call([](const auto&... all) { return at::lstm(all...); }, states);
    return {y, {h, c}};
  }
  const auto single_state = [&](const auto&... all) {
    if (layer.cell != CellKind::Rnn) return at::gru(all...);
    return is_relu_rnn(layer) ? at::rnn_relu(all...) : at::rnn_tanh(all...);
  };
  const auto [y, h] = call(single_state, states[0]);
  return {y, {h}};
}

Results call_aten_packed(const Layer& layer, const Tensor& x, const Tensor& lengths,
                         std::vector<Tensor> states, const std::vector<Tensor>& parameters,
                         bool biased) {
  // ATen refuses empty sequences, so each takes one step on zeros, which the caller discards.
  const auto [sorted, host_order] = lengths.to(at::kCPU, at::kLong).clamp_min(1).sort(0, true);
  const Tensor order = host_order.to(x.device());
  const Tensor inverse = order.argsort();
  const auto [packed, batch_sizes] =
      at::_pack_padded_sequence(x.index_select(1, order), sorted, false);
  for (Tensor& state : states) state = state.index_select(1, order);
  Results results = call_aten(layer, packed, batch_sizes, states, parameters, biased);
  results.y = std::get<0>(at::_pad_packed_sequence(results.y, batch_sizes, false, 0, x.size(0)))
                  .index_select(1, inverse);
  for (Tensor& state : results.states) state = state.index_select(1, inverse);
  return results;
}

}  // namespace

// This lists what ATen has, so whatever is added to Layer or Operand goes to the portable loop.
bool aten_can_express(const Layer& layer, OperandSet used, const Sizes<int64_t>& sizes) {
  constexpr std::array kCells{CellKind::Rnn, CellKind::GruLinearBeforeReset, CellKind::Lstm,
                              CellKind::ProjectedLstm};
  if (std::ranges::find(kCells, layer.cell) == kCells.end()) return false;

  Layer known = plain_layer(layer.cell, layer.direction);
  known.gate_order = layer.gate_order;
  if (is_relu_rnn(layer))
    known.activations[0][0] = known.activations[1][0] = {ActivationKind::Relu};
  if (layer.directions() == 1) known.activations[1] = layer.activations[1];  // which nothing reads

  if (used[kInputBias] && used[kRecurrentBias]) used.reset(kInputBias).reset(kRecurrentBias);
  if (sizes.output < sizes.hidden) used.reset(kProjection);  // ATen tells a projection by its size
  for (const Operand operand : {kX, kW, kR, kLengths, kInitialH, kInitialC, kY, kFinalH, kFinalC}) {
    used.reset(operand);
  }
  return layer == known && used.none() &&
         std::min({sizes.steps, sizes.batch, sizes.input, sizes.hidden, sizes.output}) > 0;
}

void run_aten(const Layer& layer, Directions& operands) {
  const Tensors& first = operands[0];
  const Tensor& lengths = first[kLengths];
  const Padding padding(lengths, first[kX].size(0), first[kX].device());
  const bool flip = layer.direction == Direction::Reverse;
  Tensor x = padding.zero_steps(first[kX]);
  if (flip) x = reversed(x, lengths);

  const int64_t directions = layer.directions();
  const auto initial = [&](Operand state, int64_t columns) {
    if (!first[state].defined()) return x.new_zeros({directions, x.size(1), columns});
    return padding.zero_empty_rows(directions == 1 ? first[state].unsqueeze(0).contiguous()
                                                   : at::stack({first[state], operands[1][state]}));
  };
  std::vector<Tensor> states{initial(kInitialH, first[kR].size(1))};
  if (is_lstm(layer.cell)) states.push_back(initial(kInitialC, first[kR].size(0) / 4));

  const auto parameters = torch_parameters(layer, operands);
  const bool biased = first[kInputBias].defined();
  const Results results = lengths.defined()
                              ? call_aten_packed(layer, x, lengths, states, parameters, biased)
                              : call_aten(layer, x, Tensor(), states, parameters, biased);
  const auto ys = padding.zero_steps(flip ? reversed(results.y, lengths) : results.y)
                      .tensor_split(directions, 2);
  for (int direction = 0; direction < directions; ++direction) {
    operands[direction][kY] = ys[direction];
    operands[direction][kFinalH] = padding.zero_empty_rows(results.states.front()[direction]);
    operands[direction][kFinalC] = padding.zero_empty_rows(results.states.back()[direction]);
  }
}

}  // namespace onnxrnn::portable
