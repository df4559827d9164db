#pragma once

// Reductions, products, random numbers, and checks of the data.

#include <algorithm>
#include <limits>

#include "program/instruction.h"

namespace onnxrnn::program {

// target = scale * (a reduction of the source's last axis)
template <class T>
class Reduce : public Instruction {
 public:
  static constexpr const char* kName = "reduce";

  explicit Reduce(Reader& read) : shape_(read.shape(2, kMaxRank)), source_(read.source(shape_)) {
    target_ = read.target({shape_.rank - 1, shape_.sizes});
    const auto reductions = arrays_of<T>(read.kernels).reductions;
    apply_ = reductions[read.number(0, std::ssize(reductions) - 1, "a reduction")].apply;
    const double scale = read.real();
    Reader::require(source_.type == kTypeOf<T> && target_.type == kTypeOf<T> && scale > 0 &&
                        scale <= 1 && (target_.strides[shape_.rank - 2] == 1),
                    "a contiguous result of its source's type, and a scale in (0, 1]");
    scale_ = static_cast<T>(scale);
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    const int outer = shape_.rank - 2;
    for (int64_t row = 0; row < frame.rows; ++row) {
      for_each_index(shape_, outer, [&](const Extents& index) {
        apply_({frame.at<T>(source_, row) + offset_of(source_, index, outer),
                source_.strides[outer], source_.strides[outer + 1]},
               shape_.from_end(2), shape_.from_end(1), scale_,
               frame.at<T>(target_, row) + offset_of(target_, index, outer));
      });
    }
  }

 private:
  Shape shape_;
  View source_;
  View target_;
  decltype(cpu::Reduction<T>::apply) apply_;
  T scale_;
};

// C = A B for each of a batch. B lies in panels, as stored weights do: [panels, depth, 16].
template <class T>
class Product : public Instruction {
 public:
  static constexpr const char* kName = "product";

  explicit Product(Reader& read) : shape_(read.shape(3, 3)), c_(read.target(shape_)) {
    const auto [batch, lines, columns] =
        std::array{shape_.sizes[0], shape_.sizes[1], shape_.sizes[2]};
    depth_ = read.shape(1, 1).sizes[0];
    a_ = read.source({3, {batch, lines, depth_}});
    b_ = read.source({4, {batch, columns / kPanel, depth_, kPanel}});
    Reader::require(a_.type == kTypeOf<T> && b_.type == kTypeOf<T> && c_.type == kTypeOf<T>,
                    "operands of one type");
    Reader::require(columns % kPanel == 0 && a_.strides[2] == 1 && c_.strides[2] == 1 &&
                        b_.strides[2] == kPanel && b_.strides[3] == 1,
                    "contiguous lines, and whole panels");
    read.work += static_cast<double>(shape_.elements()) * static_cast<double>(depth_);
  }

  void run(Frame& frame) const override {
    const int parts = frame.parts_for(static_cast<double>(shape_.elements()) *
                                      static_cast<double>(depth_ * frame.rows));
    frame.in_parts(parts, [&](int part) {
      run_columns(frame, cpu::piece_of(shape_.sizes[2], part, parts, kPanel));
    });
  }

 private:
  static constexpr int64_t kPanel = cpu::kStoredWidth;

  void run_columns(const Frame& frame, cpu::Range columns) const {
    if (columns.size() == 0) return;
    const auto multiply = products_of<T>(*frame.machine.kernels)
                              .multiply_stored[static_cast<int>(cpu::kElementTypeOf<T>)];
    // Rows that share B go through the wide tiles together.
    const bool rows_are_lines = shape_.sizes[1] == 1 && frame.row_stride<T>(b_) == 0;
    for (int64_t row = 0; row < (rows_are_lines ? 1 : frame.rows); ++row) {
      for (int64_t i = 0; i < shape_.sizes[0]; ++i) {
        multiply(
            {.a = frame.at<T>(a_, row) + i * a_.strides[0],
             .a_row = rows_are_lines ? frame.row_stride<T>(a_) : a_.strides[1],
             .b = frame.at<T>(b_, row) + i * b_.strides[0] + columns.begin / kPanel * b_.strides[1],
             .b_panel = b_.strides[1],
             .c = frame.at<T>(c_, row) + i * c_.strides[0] + columns.begin,
             .c_row = rows_are_lines ? frame.row_stride<T>(c_) : c_.strides[1],
             .rows = rows_are_lines ? frame.rows : shape_.sizes[1],
             .columns = columns.size(),
             .depth = depth_});
      }
    }
  }

  Shape shape_;
  View c_;
  int64_t depth_;
  View a_;
  View b_;
};

// Uniform numbers in [0, 1), which are a function of a seed, this instruction's salt and their
// place.
template <class T>
class Random : public Instruction {
 public:
  static constexpr const char* kName = "random";

  explicit Random(Reader& read)
      : shape_(read.shape(1, 1)),
        target_(read.target(shape_)),
        seed_(read.source({})),
        salt_(read.number(0, INT64_MAX, "a salt")) {
    Reader::require(
        target_.type == kTypeOf<T> && target_.strides[0] == 1 && seed_.type == Type::Int64,
        "a contiguous result, and a seed in int64");
    read.work += 8 * kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    constexpr int kDigits = std::numeric_limits<T>::digits;
    constexpr T kUnit = T{1} / static_cast<T>(uint64_t{1} << kDigits);
    for (int64_t row = 0; row < frame.rows; ++row) {
      uint64_t state = mixed(mixed(*frame.at<int64_t>(seed_, row)) + salt_);
      for (T& number : std::span(frame.at<T>(target_, row), shape_.sizes[0])) {
        state += 0x9e3779b97f4a7c15;
        number = static_cast<T>(static_cast<int64_t>(mixed(state) >> (64 - kDigits))) * kUnit;
      }
    }
  }

 private:
  // The constants are those of SplitMix64, by Steele, Lea and Flood.
  static uint64_t mixed(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  Shape shape_;
  View target_;
  View seed_;
  uint64_t salt_;
};

// Fails the call, with a message, if an element is 0.
template <class T>
class Check : public Instruction {
 public:
  static constexpr const char* kName = "check";

  explicit Check(Reader& read)
      : shape_(read.shape(1, 1)), source_(read.source(shape_)), message_(read.text()) {
    Reader::require(source_.type == kTypeOf<T>, "a source of its own type");
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    for (int64_t row = 0; row < frame.rows; ++row) {
      const T* const truths = frame.at<T>(source_, row);
      for (int64_t i = 0; i < shape_.sizes[0]; ++i) {
        if (truths[i * source_.strides[0]] == 0) frame.fail(message_.c_str());
      }
    }
  }

 private:
  Shape shape_;
  View source_;
  std::string message_;
};

}  // namespace onnxrnn::program
