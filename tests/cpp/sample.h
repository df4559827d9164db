#pragma once

// A random call of the engine, with each operand of each direction in a buffer of its own.

#include <algorithm>
#include <cmath>

#include "cpu/packed.h"
#include "support.h"

namespace onnxrnn::cpu {

template <class T>
using Buffers = std::array<std::array<std::vector<T>, kOperands>, 2>;

struct Shape {
  CellKind cell;
  Sizes<int64_t> sizes;
  bool busy;            // ragged, bidirectional, and with every optional operand of the cell
  bool broken = false;  // by resets and a mask
};

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  return stream << "cell " << static_cast<int>(shape.cell) << ", T " << shape.sizes.steps << ", N "
                << shape.sizes.batch << ", I " << shape.sizes.input << ", H " << shape.sizes.hidden
                << (shape.busy ? ", busy" : "") << (shape.broken ? ", broken" : "");
}

// Each size for each cell, plain, busy and broken.
inline std::vector<Shape> shapes_of(std::initializer_list<std::array<int64_t, 4>> sizes) {
  std::vector<Shape> shapes;
  for (const auto [steps, batch, input, hidden] : sizes) {
    for (int kind = 0; kind < kCellKinds; ++kind) {
      const auto cell = static_cast<CellKind>(kind);
      for (const bool busy : {false, true}) {
        const int64_t projected = busy ? hidden + 9 : hidden / 2 + 1;
        const int64_t output = cell == CellKind::ProjectedLstm ? projected : hidden;
        shapes.push_back({cell, {steps, batch, input, hidden, output}, busy});
      }
      shapes.push_back({cell, shapes.back().sizes, true, true});
    }
  }
  return shapes;
}

template <class T>
void expect_close(const std::vector<T>& actual, const std::vector<double>& expected,
                  double tolerance, Operand operand) {
  double scale = 1;
  for (const double value : expected) scale = std::max(scale, std::abs(value));
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i], tolerance * scale)
        << "operand " << +operand << ", at " << i;
  }
}

template <class T>
class Sample {
 public:
  explicit Sample(const Shape& shape)
      : sizes(shape.sizes),
        layer(plain_layer(shape.cell, shape.busy ? Direction::Bidirectional : Direction::Forward)),
        busy_(shape.busy),
        broken_(shape.broken) {
    std::mt19937 random(1);
    for (int64_t n = 0; shape.busy && n < sizes.batch; ++n) {
      lengths.push_back(n == 0 ? sizes.steps : static_cast<int64_t>(random() % (sizes.steps + 1)));
    }
    for (int64_t i = 0; broken_ && i < sizes.steps * sizes.batch; ++i) {
      resets.push_back(static_cast<uint8_t>(random() % 5 == 0));
      mask.push_back(static_cast<uint8_t>(random() % 4 != 0));
    }
    for_each_operand([&](int direction, Operand operand) {
      const bool matrix = operand == kW || operand == kR || operand == kProjection;
      const double bound = matrix ? 1 / std::sqrt(static_cast<double>(columns(operand))) : 1;
      values[direction][operand] = random_values<T>(count(operand), bound, random);
      gradients[direction][operand] =
          random_values<T>(count(operand), operand >= kFirstOutput ? 1 : 0, random);
    });
  }

  template <class Visit>
  void for_each_operand(const Visit& visit) const {
    for (int direction = 0; direction < layer.directions(); ++direction) {
      for (int operand = 0; operand < kOperands; ++operand) {
        if (has(static_cast<Operand>(operand))) visit(direction, static_cast<Operand>(operand));
      }
    }
  }

  int64_t columns(Operand operand) const { return extent_of(operand, layer, sizes).columns; }

  void run(const Machine& machine, bool with_backward) {
    Problem problem{layer, sizes, sizeof(T) == 8, lengths, views(values)};
    const int64_t steps = with_backward ? layer.directions() * sizes.steps * sizes.batch : 0;
    std::vector<T> records(steps * record_size(problem, machine));
    problem.records = records.data();
    problem.may_round = machine.kernels->pairs != nullptr;
    forward(problem, machine);
    if (with_backward) backward(problem, views(gradients), machine);
  }

  std::vector<std::byte> pack(const KernelSet& kernels, ElementType storage) {
    const Problem problem{layer, sizes, false, lengths, views(values)};
    std::vector<std::byte> bytes(packed_size(problem, storage, kernels));
    write_packed(problem, storage, kernels, bytes);
    return bytes;
  }

  // Without a view of any weight.
  void run_packed(const Machine& machine, std::span<const std::byte> bytes, bool last_first) {
    const PackedLayer packed = read_packed(bytes, *machine.kernels);
    Problem problem{packed.layer,  sizes,   false,   lengths,
                    views(values), nullptr, &packed, last_first};
    for (auto& own : problem.views) std::fill(&own[kR], &own[kLengths], View{});
    forward(problem, machine);
  }

  // The function whose gradient the backward pass finds.
  double loss() const {
    double sum = 0;
    for_each_operand([&](int direction, Operand operand) {
      if (operand < kFirstOutput) return;
      const std::vector<T>& output = values[direction][operand];
      for (size_t i = 0; i < output.size(); ++i)
        sum += output[i] * gradients[direction][operand][i];
    });
    return sum;
  }

  Sizes<int64_t> sizes;
  Layer layer;
  std::vector<int64_t> lengths;
  std::vector<uint8_t> resets;
  std::vector<uint8_t> mask;
  Buffers<T> values;
  Buffers<T> gradients;

 private:
  bool has(Operand operand) const {
    const bool sru = layer.cell == CellKind::Sru;
    const bool lstm = is_lstm(layer.cell);
    if (is_flag(operand) || (broken_ && operand >= kCells)) return false;
    if (operand == kR || operand == kRecurrentBias || operand == kFinalH) return !sru;
    if (operand == kProjection) return layer.cell == CellKind::ProjectedLstm;
    if (operand == kPeepholes || operand == kGates) return lstm && busy_;
    if (operand == kInitialC || operand == kCells) return (lstm || sru) && busy_;
    if (operand == kInitialH) return !sru && busy_;
    if (operand == kHighway) return sru;
    if (operand == kCellMask) return sru && busy_;
    if (operand == kFinalC) return lstm || sru;
    return operand != kLengths;
  }

  static bool is_sequence(Operand operand) {
    return operand == kX || operand == kHighway || operand == kY || operand >= kCells;
  }
  int64_t step_size(Operand operand) const {
    const bool flat = operand == kInputBias || operand == kRecurrentBias || operand == kPeepholes;
    return (flat ? 1 : extent_of(operand, layer, sizes).rows) * columns(operand);
  }
  int64_t count(Operand operand) const {
    return (is_sequence(operand) ? sizes.steps : 1) * step_size(operand);
  }

  Views views(Buffers<T>& buffers) {
    Views result{};
    for_each_operand([&](int direction, Operand operand) {
      result[direction][operand] =
          view_of(buffers[direction][operand], is_sequence(operand) ? step_size(operand) : 0,
                  columns(operand));
    });
    if (broken_ && &buffers == &values) {
      for (auto& own : result) {
        own[kResets] = {resets.data(), {}, sizes.batch, 1, 1};
        own[kMask] = {mask.data(), {}, sizes.batch, 1, 1};
      }
    }
    return result;
  }

  bool busy_;
  bool broken_;
};

}  // namespace onnxrnn::cpu
