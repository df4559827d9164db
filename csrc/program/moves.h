#pragma once

// The instructions that move elements.

#include <cmath>
#include <cstring>
#include <limits>

#include "program/instruction.h"

namespace onnxrnn::program {

// Calls body with a value of the C++ type that holds `type`.
template <class Body>
void with_type(Type type, const Body& body) {
  switch (type) {
    case Type::Float32:
      return body(float{});
    case Type::Float64:
      return body(double{});
    case Type::Bool:
    case Type::UInt8:
      return body(uint8_t{});
    case Type::Int8:
      return body(int8_t{});
    case Type::Int16:
      return body(int16_t{});
    case Type::Int32:
      return body(int32_t{});
    case Type::Int64:
      return body(int64_t{});
  }
}

// target = source, in another type if they differ.
class Copy : public Instruction {
 public:
  static constexpr const char* kName = "copy";

  explicit Copy(Reader& read)
      : shape_(read.shape(2, kMaxRank)),
        source_(read.source(shape_, /*may_go_back=*/true)),
        target_(read.target(shape_)) {
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    if (source_.type == target_.type && source_.type == Type::Float32) {
      return each_matrix<float, float>(frame, frame.machine.kernels->arrays->single.copy);
    }
    if (source_.type == target_.type && source_.type == Type::Float64) {
      return each_matrix<double, double>(frame, frame.machine.kernels->arrays->wide.copy);
    }
    with_type(source_.type, [&]<class From>(From) {
      with_type(target_.type, [&]<class To>(To) { convert<From, To>(frame); });
    });
  }

 private:
  template <class From, class To, class Body>
  void each_matrix(const Frame& frame, const Body& body) const {
    const int outer = shape_.rank - 2;
    cpu::Matrix<const From> from{frame.at<From>(source_), source_.strides[outer],
                                 source_.strides[outer + 1]};
    cpu::Matrix<To> to{frame.at<To>(target_), target_.strides[outer], target_.strides[outer + 1]};
    if (outer == 0 && shape_.sizes[0] == 1) {  // the rows can be the lines
      from.row = frame.row_stride<From>(source_);
      to.row = frame.row_stride<To>(target_);
      return body(from, to, frame.rows, shape_.sizes[1]);
    }
    for (int64_t row = 0; row < frame.rows; ++row) {
      for_each_index(shape_, outer, [&](const Extents& index) {
        from.data = frame.at<From>(source_, row) + offset_of(source_, index, outer);
        to.data = frame.at<To>(target_, row) + offset_of(target_, index, outer);
        body(from, to, shape_.from_end(2), shape_.from_end(1));
      });
    }
  }

  template <class From, class To>
  static bool fits(From value) {
    constexpr double kExact = 0x1p53;  // integers are computed in doubles
    if constexpr (std::is_same_v<From, To> ||
                  (std::is_floating_point_v<From> && std::is_floating_point_v<To>)) {
      return true;
    } else {
      const auto real = static_cast<double>(value);
      return std::abs(real) < kExact &&
             real >= static_cast<double>(std::numeric_limits<To>::lowest()) &&
             real <= static_cast<double>(std::numeric_limits<To>::max());
    }
  }

  template <class From, class To>
  [[gnu::noinline]] void convert(Frame& frame) const {
    const bool is_flag = source_.type == Type::Bool;
    const auto each_element = [&](cpu::Matrix<const From> from, cpu::Matrix<To> to, int64_t rows,
                                  int64_t columns) __attribute__((noinline)) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; ++column) {
          From value = from.data[row * from.row + column * from.column];
          if (is_flag) value = value != 0;
          if (!fits<From, To>(value)) {
            frame.fail("an integer must fit its type, and be below 2^53 in size");
            value = 0;
          }
          // NOLINTNEXTLINE(bugprone-signed-char-misuse): these bytes are numbers
          to.data[row * to.row + column * to.column] = static_cast<To>(value);
        }
      }
    };
    each_matrix<From, To>(frame, each_element);
  }

  Shape shape_;
  View source_;
  View target_;
};

// target[to] = source[from] for each pair in a table: for moves that strides cannot describe.
class Shuffle : public Instruction {
 public:
  static constexpr const char* kName = "shuffle";

  explicit Shuffle(Reader& read) {
    const Shape from = read.shape(1, 1);
    source_ = read.source(from);
    const Shape to = read.shape(1, 1);
    target_ = read.target(to);
    Reader::require(
        source_.type == target_.type && source_.strides[0] == 1 && target_.strides[0] == 1,
        "contiguous arrays of one type");
    // A copy, which nothing can change once it has been checked.
    const std::span<const std::byte> table = read.bytes();
    pairs_.resize(table.size() / sizeof(Pair));
    Reader::require(!pairs_.empty(), "a table");
    std::memcpy(pairs_.data(), table.data(), pairs_.size() * sizeof(Pair));
    for (const Pair pair : pairs_) {
      Reader::require(pair.from < from.sizes[0] && pair.to < to.sizes[0], "places in its arrays");
    }
    read.work += 3 * kWorkOfElement * static_cast<double>(pairs_.size());
  }

  void run(Frame& frame) const override {
    with_type(source_.type, [&]<class T>(T) {
      for (int64_t row = 0; row < frame.rows; ++row) {
        const T* const source = frame.at<T>(source_, row);
        T* const target = frame.at<T>(target_, row);
        _Pragma("GCC unroll 4") for (const Pair pair : pairs_) target[pair.to] = source[pair.from];
      }
    });
  }

 private:
  struct Pair {
    uint32_t from;
    uint32_t to;
  };

  View source_;
  View target_;
  std::vector<Pair> pairs_;
};

// target[b, k, :] = table[b, indices[b, k], :]
template <class T>
class Gather : public Instruction {
 public:
  static constexpr const char* kName = "gather";

  explicit Gather(Reader& read) : shape_(read.shape(3, 3)), target_(read.target(shape_)) {
    const auto [batch, count, width] =
        std::array{shape_.sizes[0], shape_.sizes[1], shape_.sizes[2]};
    entries_ = read.shape(1, 1).sizes[0];
    table_ = read.source({3, {batch, entries_, width}});
    indices_ = read.source({2, {batch, count}});
    message_ = read.text();
    Reader::require(
        table_.type == kTypeOf<T> && target_.type == kTypeOf<T> && indices_.type == Type::Float64,
        "a table of its own type, and indices in float64");
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    const auto copy = arrays_of<T>(*frame.machine.kernels).copy;
    for (int64_t row = 0; row < frame.rows; ++row) {
      for_each_index(shape_, 2, [&](const Extents& index) {
        double entry = frame.at<double>(indices_, row)[offset_of(indices_, index, 2)];
        if (!(entry >= 0 && entry < static_cast<double>(entries_))) {
          frame.fail(message_.c_str());
          entry = 0;
        }
        const T* const from = frame.at<T>(table_, row) +
                              offset_of(table_, {index[0], static_cast<int64_t>(entry)}, 2);
        T* const to = frame.at<T>(target_, row) + offset_of(target_, index, 2);
        if (shape_.sizes[2] == 1) {
          *to = *from;
        } else {
          copy({from, 0, table_.strides[2]}, {to, 0, target_.strides[2]}, 1, shape_.sizes[2]);
        }
      });
    }
  }

 private:
  Shape shape_;
  View target_;
  int64_t entries_;
  View table_;
  View indices_;
  std::string message_;
};

}  // namespace onnxrnn::program
