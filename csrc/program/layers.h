#pragma once

// The instructions that run packed layers. Where a layer's batch is 1, the rows take its place.

#include <optional>

#include "cpu/packed.h"
#include "feedforward/layer.h"
#include "program/instruction.h"

namespace onnxrnn::program {

// A convolution or a linear layer, on views of [batch, height, width, channels].
class Feedforward : public Instruction {
 public:
  static constexpr const char* kName = "feedforward";

  explicit Feedforward(Reader& read)
      : layer_(feedforward::read_packed(read.bytes())),
        from_(read.shape(4, 4)),
        x_(read.source(from_)),
        to_(read.shape(4, 4)),
        y_(read.target(to_)) {
    const feedforward::Form& form = layer_.form;
    const auto fits = [&](int axis) {
      const int64_t size = from_.sizes[1 + axis];
      return size >= form.least_size(axis) && to_.sizes[1 + axis] == form.output_size(axis, size);
    };
    Reader::require(from_.sizes[0] == to_.sizes[0] && fits(0) && fits(1) &&
                        from_.sizes[3] == form.inputs && to_.sizes[3] == form.outputs,
                    "operands of the sizes that its layer takes and gives");
    Reader::require(x_.type == Type::Float32 && y_.type == Type::Float32 && x_.strides[3] == 1 &&
                        y_.strides[3] == 1,
                    "operands in float32, with contiguous channels");
    read.work += static_cast<double>(to_.elements()) *
                 static_cast<double>(form.taps() * layer_.layout.channels);
  }

  void run(Frame& frame) const override {
    const bool rows_are_batch = from_.sizes[0] == 1;
    for (int64_t row = 0; row < (rows_are_batch ? 1 : frame.rows); ++row) {
      const auto images = [&]<class T>(T* data, const Shape& shape, const View& view) {
        return feedforward::Images<T>{
            data,
            {rows_are_batch ? frame.rows : shape.sizes[0], shape.sizes[1], shape.sizes[2]},
            {rows_are_batch ? frame.row_stride<float>(view) : view.strides[0], view.strides[1],
             view.strides[2]},
            1};
      };
      feedforward::run(layer_, images(frame.at<const float>(x_, row), from_, x_),
                       images(frame.at<float>(y_, row), to_, y_), frame.machine, false);
    }
  }

 private:
  feedforward::Layer layer_;
  Shape from_;
  View x_;
  Shape to_;
  View y_;
};

// An LSTM, GRU or RNN. Each operand is a view of [steps, directions, batch, columns].
class Recurrent : public Instruction {
 public:
  static constexpr const char* kName = "recurrent";

  explicit Recurrent(Reader& read) : packed_(cpu::read_packed(read.bytes(), read.kernels)) {
    const Shape shape = read.shape(2, 2);
    sizes_ = packed_.sizes;
    sizes_.steps = shape.sizes[0];
    sizes_.batch = shape.sizes[1];
    Reader::require(std::min({sizes_.input, sizes_.hidden, sizes_.output}) > 0, "units and inputs");
    for (const Operand operand :
         {kX, kLengths, kInitialH, kInitialC, kResets, kMask, kY, kFinalH, kFinalC}) {
      const bool is_possible =
          is_lstm(packed_.layer.cell) || (operand != kInitialC && operand != kFinalC);
      if (read.number(operand == kX ? 1 : 0, is_possible ? 1 : 0, "an operand's presence") == 1) {
        read_operand(read, operand);
      }
    }
    read.work += static_cast<double>(shape.elements() * packed_.layer.directions()) *
                 static_cast<double>(packed_.layer.gates() * sizes_.hidden) *
                 static_cast<double>(sizes_.input + sizes_.hidden + 40);
  }

  void run(Frame& frame) const override {
    const bool rows_are_batch = sizes_.batch == 1 && !lengths_;
    cpu::Problem problem{packed_.layer, sizes_, false, {}, {}, nullptr, &packed_};
    if (rows_are_batch) problem.sizes.batch = frame.rows;
    for (int64_t row = 0; row < (rows_are_batch ? 1 : frame.rows); ++row) {
      if (lengths_) {
        // A copy, as another thread of the caller's could change them after the check.
        const std::span lengths(reinterpret_cast<int64_t*>(frame.temporaries), sizes_.batch);
        for (int64_t n = 0; n < sizes_.batch; ++n) {
          const int64_t length = frame.at<int64_t>(*lengths_, row)[n * lengths_->strides[2]];
          lengths[n] = frame.is_trial ? sizes_.steps : std::clamp<int64_t>(length, 0, sizes_.steps);
          if (lengths[n] != length) frame.fail("each of sequence_lens must be in [0, T]");
        }
        problem.lengths = lengths;
      }
      for (const auto& [operand, view] : operands_) {
        const int64_t size = size_of(view.type);
        const Region& region = frame.regions[view.region];
        for (int direction = 0; direction < packed_.layer.directions(); ++direction) {
          problem.views[direction][operand] = {
              region.data + row * region.row + (view.offset + direction * view.strides[1]) * size,
              is_flag(operand) ? cpu::ElementType::Int8 : cpu::ElementType::Float32,
              view.strides[0],
              rows_are_batch ? (is_flag(operand) ? region.row : frame.row_stride<float>(view))
                             : view.strides[2],
              view.strides[3]};
        }
      }
      cpu::forward(problem, frame.machine);
    }
  }

 private:
  void read_operand(Reader& read, Operand operand) {
    const bool has_steps = operand == kX || operand == kY || is_flag(operand);
    const bool has_columns = operand != kLengths && !is_flag(operand);
    const Shape shape{4,
                      {has_steps ? sizes_.steps : 1, packed_.layer.directions(), sizes_.batch,
                       has_columns ? extent_of(operand, packed_.layer, sizes_).columns : 1}};
    View view = operand < kFirstOutput ? read.source(shape) : read.target(shape);
    if (!has_steps) view.strides[0] = 0;  // in reverse, the engine reads a state at the last step
    const Type type = has_columns ? Type::Float32 : (is_flag(operand) ? Type::Bool : Type::Int64);
    Reader::require(view.type == type && (operand < kFirstOutput || view.strides[3] == 1),
                    "operands of the layer's types, and contiguous results");
    if (operand == kLengths) {
      lengths_ = view;
      read.temporaries = std::max(read.temporaries, sizes_.batch * size_of(type));
    } else {
      operands_.emplace_back(operand, view);
    }
  }

  cpu::PackedLayer packed_;
  Sizes<int64_t> sizes_{};
  std::vector<std::pair<Operand, View>> operands_;
  std::optional<View> lengths_;
};

}  // namespace onnxrnn::program
