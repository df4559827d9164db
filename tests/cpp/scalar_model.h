#pragma once

// The cells' equations in plain loops and doubles, with the default activations.

#include <cmath>

#include "sample.h"

namespace onnxrnn::cpu {

// One sequence in one direction.
class ScalarModel {
  using Vector = std::vector<double>;

 public:
  ScalarModel(Sample<double>& sample, int direction, int64_t row)
      : sample_(sample),
        values_(sample.values[direction]),
        direction_(direction),
        row_(row),
        units_(sample.sizes.hidden),
        hidden_(read(kInitialH, 0)),
        cell_(read(kInitialC, 0)) {}

  void run() {
    const int64_t length = sample_.lengths.empty() ? sample_.sizes.steps : sample_.lengths[row_];
    for (int64_t turn = 0; turn < sample_.sizes.steps; ++turn) {
      const bool real = turn < length;
      const int64_t time = real && direction_ == 1 ? length - 1 - turn : turn;
      const int64_t boundary = time + direction_;  // the time whose reset comes before this step
      if (real && boundary < length && flag(sample_.resets, boundary, false)) {
        std::ranges::fill(hidden_, 0);
        std::ranges::fill(cell_, 0);
      }
      if (real && flag(sample_.mask, time, true)) step(time);
      write(kY, time, hidden_, real);
      write(kCells, time, cell_, real);
      write(kGates, time, gates_, real);
    }
    write(kFinalH, 0, hidden_, length > 0);
    write(kFinalC, 0, cell_, length > 0);
  }

 private:
  static double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

  bool flag(const std::vector<uint8_t>& flags, int64_t time, bool if_absent) const {
    return flags.empty() ? if_absent : flags[time * sample_.sizes.batch + row_] != 0;
  }
  double at(Operand operand, int64_t index) const {
    return values_[operand].empty() ? 0 : values_[operand][index];
  }
  int64_t start(Operand operand, int64_t time) const {
    return (time * sample_.sizes.batch + row_) * sample_.columns(operand);
  }
  Vector read(Operand operand, int64_t time) const {
    Vector result(sample_.columns(operand));
    for (int64_t i = 0; i < std::ssize(result); ++i)
      result[i] = at(operand, start(operand, time) + i);
    return result;
  }
  void write(Operand operand, int64_t time, const Vector& source, bool real) {
    for (int64_t i = 0; !values_[operand].empty() && i < sample_.columns(operand); ++i) {
      values_[operand][start(operand, time) + i] = real ? source[i] : 0;
    }
  }

  Vector affine(Operand matrix, const Vector& x, Operand bias) const {
    Vector result(extent_of(matrix, sample_.layer, sample_.sizes).rows);
    for (int64_t j = 0; j < std::ssize(result); ++j) {
      result[j] = bias != kNoOperand && j < sample_.columns(bias) ? at(bias, j) : 0;
      for (int64_t k = 0; k < std::ssize(x); ++k)
        result[j] += at(matrix, j * std::ssize(x) + k) * x[k];
    }
    return result;
  }

  void step(int64_t time) {
    const CellKind kind = sample_.layer.cell;
    const Vector x = affine(kW, read(kX, time), kInputBias);
    const Vector h = affine(kR, hidden_, kRecurrentBias);
    if (is_lstm(kind)) return lstm(x, h);
    if (kind == CellKind::Sru) return sru(x, read(kHighway, time));
    if (kind != CellKind::Rnn) return gru(x, h, kind == CellKind::GruLinearBeforeReset);
    for (int64_t u = 0; u < units_; ++u) hidden_[u] = std::tanh(x[u] + h[u]);
  }

  void gru(const Vector& x, const Vector& h, bool linear_before_reset) {
    const auto gate = [&](int64_t index) { return sigmoid(x[index] + h[index]); };
    Vector reset_hidden = hidden_;
    for (int64_t u = 0; u < units_; ++u) reset_hidden[u] *= gate(units_ + u);
    const Vector after_reset = affine(kR, reset_hidden, kRecurrentBias);
    for (int64_t u = 0; u < units_; ++u) {
      const int64_t n = 2 * units_ + u;
      const double recurrent = linear_before_reset ? gate(units_ + u) * h[n] : after_reset[n];
      hidden_[u] = (1 - gate(u)) * std::tanh(x[n] + recurrent) + gate(u) * hidden_[u];
    }
  }

  void lstm(const Vector& x, const Vector& h) {
    gates_.resize(5 * units_);
    Vector output(units_);
    for (int64_t u = 0; u < units_; ++u) {
      const auto gate = [&](int64_t block) {
        const int64_t j = block * units_ + u;
        const double sum = x[j] + h[j];
        return gates_[j] =
                   block == 3 ? std::tanh(sum) : sigmoid(sum + at(kPeepholes, j) * cell_[u]);
      };
      cell_[u] = gate(2) * cell_[u] + gate(0) * gate(3);
      gates_[4 * units_ + u] = std::tanh(cell_[u]);
      output[u] = gate(1) * std::tanh(cell_[u]);
    }
    hidden_ = values_[kProjection].empty() ? output : affine(kProjection, output, kNoOperand);
  }

  void sru(const Vector& x, const Vector& highway) {
    const Vector mask = values_[kCellMask].empty() ? Vector(units_, 1) : read(kCellMask, 0);
    for (int64_t u = 0; u < units_; ++u) {
      const double forget = sigmoid(x[u]);
      const double reset = sigmoid(x[units_ + u]);
      cell_[u] = forget * cell_[u] + (1 - forget) * x[2 * units_ + u];
      hidden_[u] = reset * std::tanh(cell_[u]) * mask[u] + (1 - reset) * highway[u];
    }
  }

  const Sample<double>& sample_;
  std::array<Vector, kOperands>& values_;
  int direction_;
  int64_t row_;
  int64_t units_;
  Vector hidden_;
  Vector cell_;
  Vector gates_;
};

inline void run_scalar_model(Sample<double>& sample) {
  for (int direction = 0; direction < sample.layer.directions(); ++direction) {
    for (int64_t row = 0; row < sample.sizes.batch; ++row)
      ScalarModel(sample, direction, row).run();
  }
}

}  // namespace onnxrnn::cpu
