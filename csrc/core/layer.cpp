#include "core/layer.h"

#include <algorithm>

#include "core/error.h"

namespace onnxrnn {

int Layer::gates() const {
  if (cell == CellKind::Rnn) return 1;
  return is_lstm(cell) ? 4 : 3;
}

int Layer::block_of(Operand operand, int gate) const {
  if (operand == kProjection) return gate;
  // Peepholes follow the gates' order, less the last gate (c); SRU's bias likewise, less z.
  const bool lacks_last = operand == kPeepholes || (operand == kInputBias && cell == CellKind::Sru);
  const bool after_gap = lacks_last && gate_order[gates() - 1] < gate_order[gate];
  return gate_order[gate] - (after_gap ? 1 : 0);
}

std::span<const ActivationKind> default_activations(CellKind cell) {
  static constexpr std::array kKinds{ActivationKind::Sigmoid, ActivationKind::Tanh,
                                     ActivationKind::Tanh};
  const std::span<const ActivationKind> kinds = kKinds;
  if (cell == CellKind::Rnn) return kinds.last(1);
  return is_lstm(cell) ? kinds : kinds.first(2);
}

Layer plain_layer(CellKind cell, Direction direction) {
  Layer layer;
  layer.cell = cell;
  layer.direction = direction;
  layer.activations = parse_activations(default_activations(cell), layer.directions(), "", {}, {});
  return layer;
}

Direction parse_direction(std::string_view direction) {
  if (direction == "forward") return Direction::Forward;
  if (direction == "reverse") return Direction::Reverse;
  if (direction == "bidirectional") return Direction::Bidirectional;
  reject("direction must be 'forward', 'reverse' or 'bidirectional', got ", in_quotes(direction));
}

bool parse_layout(int64_t layout) {
  if (layout != 0 && layout != 1) reject("layout must be 0 or 1, got ", layout);
  return layout == 1;
}

double parse_clip(std::string_view argument, std::optional<double> clip) {
  const double bound = clip.value_or(kNoClip);
  if (!(bound > 0)) reject(argument, " must be greater than 0, got ", bound);
  return bound;
}

std::array<uint8_t, 4> parse_gate_order(std::string_view order, std::string_view own) {
  if (!std::ranges::is_permutation(order, own)) {
    reject("gate_order must be an arrangement of '", own, "', got ", in_quotes(order));
  }
  std::array<uint8_t, 4> positions{0, 1, 2, 3};
  for (size_t gate = 0; gate < own.size(); ++gate) {
    positions[gate] = static_cast<uint8_t>(order.find(own[gate]));
  }
  return positions;
}

std::array<uint8_t, 4> torch_gate_order(CellKind cell) {
  static const auto lstm = parse_gate_order("ifco", "iofc");
  static const auto gru = parse_gate_order("rzh", "zrh");
  if (cell == CellKind::Rnn) return Layer().gate_order;
  return is_lstm(cell) ? lstm : gru;
}

}  // namespace onnxrnn
