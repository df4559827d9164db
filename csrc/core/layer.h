#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>

#include "core/activation.h"

namespace onnxrnn {

// The cells' own gate orders: GRU z, r, h; LSTM i, o, f, c; SRU f, r, z.
// Packed weights hold the numbers of CellKind, Direction and ActivationKind.
enum class CellKind : uint8_t { Rnn, Gru, GruLinearBeforeReset, Lstm, ProjectedLstm, Sru };
inline constexpr int kCellKinds = 6;

constexpr bool is_lstm(CellKind cell) {
  return cell == CellKind::Lstm || cell == CellKind::ProjectedLstm;
}

enum class Direction : uint8_t { Forward, Reverse, Bidirectional };

// Everything that a layer reads or writes. For one direction each is at most three-dimensional:
// [time, row, column]. G is the number of gates, and Q is H unless the cell has a projection.
enum Operand : uint8_t {
  kX,              // [T, N, I]
  kR,              // [G*H, Q]
  kW,              // [G*H, I]
  kProjection,     // [Q, H]
  kInputBias,      // [G*H]; SRU's z gate has none
  kRecurrentBias,  // [G*H]
  kPeepholes,      // [3*H]
  kLengths,        // [N]
  kInitialH,       // [N, Q]
  kInitialC,       // [N, H]
  kHighway,        // [T, N, H]: what SRU's reset gate mixes in
  kCellMask,       // [N, H]: multiplies SRU's tanh(c)
  kResets,         // [T, N], bool
  kMask,           // [T, N], bool
  kY,              // [T, N, Q]
  kFinalH,         // [N, Q]
  kFinalC,         // [N, H]
  kCells,          // [T, N, H]: every step's cell state
  kGates,          // [T, N, 5*H]: every step's i, o, f and c gates, then h(cell)
  kOperands,
};
inline constexpr Operand kFirstOutput = kY;
inline constexpr Operand kNoOperand = kOperands;

constexpr bool is_flag(Operand operand) {
  return operand == kResets || operand == kMask;
}

inline constexpr double kNoClip = std::numeric_limits<double>::infinity();

// What a recurrent layer computes, apart from its tensors.
struct Layer {
  CellKind cell = CellKind::Rnn;
  Direction direction = Direction::Forward;
  std::array<Activations, 2> activations;
  // Where each of the cell's gates stands in the caller's weights and biases.
  std::array<uint8_t, 4> gate_order{0, 1, 2, 3};
  double clip = kNoClip;
  double cell_clip = kNoClip;
  double projection_clip = kNoClip;
  double forget_bias = 0;
  bool input_forget = false;

  bool operator==(const Layer&) const = default;

  int directions() const { return direction == Direction::Bidirectional ? 2 : 1; }
  bool runs_backward(int index) const { return direction == Direction::Reverse || index == 1; }
  int gates() const;
  // Which block of H rows or columns of `operand` holds the cell's gate number `gate`.
  int block_of(Operand operand, int gate) const;
};

std::span<const ActivationKind> default_activations(CellKind cell);

// A layer with the cell's default activations and nothing unusual.
Layer plain_layer(CellKind cell, Direction direction);

Direction parse_direction(std::string_view direction);
// True for ONNX's layout 1, in which the batch comes first.
bool parse_layout(int64_t layout);
double parse_clip(std::string_view argument, std::optional<double> clip);
// `order` is the caller's arrangement of the letters in `own`.
std::array<uint8_t, 4> parse_gate_order(std::string_view order, std::string_view own);
// torch.nn's, for the cells that it has.
std::array<uint8_t, 4> torch_gate_order(CellKind cell);

}  // namespace onnxrnn
