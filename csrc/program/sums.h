#pragma once

// The instructions that add to their targets, as gradients need. Where the rows share a target, it
// gets the sum over them, in an order that does not depend on the threads.

#include <algorithm>

#include "cpu/scratch.h"
#include "program/instruction.h"

namespace onnxrnn::program {

// target += source
template <class T>
class Add : public Instruction {
 public:
  static constexpr const char* kName = "add";

  explicit Add(Reader& read)
      : shape_(read.shape(1, 1)), source_(read.source(shape_)), target_(read.target(shape_)) {
    Reader::require(source_.type == kTypeOf<T> && target_.type == kTypeOf<T> &&
                        source_.strides[0] == 1 && target_.strides[0] == 1,
                    "contiguous operands of its own type");
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    const cpu::Kernels<T>& kernels = products_of<T>(*frame.machine.kernels);
    const int64_t together = frame.row_stride<T>(target_) == 0 ? frame.rows : 1;
    const int64_t stride = frame.row_stride<T>(source_);
    const int64_t in_vectors = shape_.sizes[0] / kernels.lanes * kernels.lanes;
    for (int64_t row = 0; row < frame.rows; row += together) {
      const T* const source = frame.at<T>(source_, row);
      T* const target = frame.at<T>(target_, row);
      kernels.add_column_sums(source, stride, together, in_vectors, target);
      for (int64_t column = in_vectors; column < shape_.sizes[0]; ++column) {
        T sum = 0;
        for (int64_t i = 0; i < together; ++i) sum += source[i * stride + column];
        target[column] += sum;
      }
    }
  }

 private:
  Shape shape_;
  View source_;
  View target_;
};

// C += A B for each of a batch. Rows that share C are joined into one deep product.
template <class T>
class AddProduct : public Instruction {
 public:
  static constexpr const char* kName = "add_product";

  explicit AddProduct(Reader& read)
      : kernels_(products_of<T>(read.kernels)), shape_(read.shape(3, 3)), c_(read.target(shape_)) {
    depth_ = read.shape(1, 1).sizes[0];
    a_ = read.source({3, {shape_.sizes[0], shape_.sizes[1], depth_}});
    b_ = read.source({3, {shape_.sizes[0], depth_, shape_.sizes[2]}});
    Reader::require(a_.type == kTypeOf<T> && b_.type == kTypeOf<T> && c_.type == kTypeOf<T> &&
                        c_.strides[2] == 1,
                    "operands of one type, and a result with contiguous lines");
    read.work += static_cast<double>(shape_.elements()) * static_cast<double>(depth_);
  }

  void run(Frame& frame) const override {
    const bool is_shared = frame.row_stride<T>(c_) == 0;
    const int64_t together = is_shared ? std::max<int64_t>(kDepth / depth_, 1) : 1;
    for (int64_t row = 0; row < frame.rows; row += together) {
      for (int64_t i = 0; i < shape_.sizes[0]; ++i) {
        add_rows(frame, i, {row, std::min(row + together, frame.rows)});
      }
    }
  }

 private:
  static constexpr int64_t kDepth = 256;
  static constexpr int64_t kLines = 48;  // of A at a time: a multiple of every tile's

  // Calls body(first element, terms before it, terms, their stride) for all the rows' terms.
  template <class Body>
  void each_run_of_terms(const Frame& frame, const View& view, int axis, cpu::Range rows,
                         const Body& body) const {
    const int64_t row = frame.row_stride<T>(view);
    const int64_t term = depth_ == 1 ? row : view.strides[axis];
    const int64_t together = row == depth_ * term ? rows.size() : 1;
    for (int64_t done = 0; done < rows.size(); done += together) {
      body(frame.at<T>(view, rows.begin + done), done * depth_, together * depth_, term);
    }
  }

  void add_rows(const Frame& frame, int64_t i, cpu::Range rows) const {
    const int64_t depth = rows.size() * depth_;
    const int64_t columns = shape_.sizes[2];
    const int64_t panel = cpu::stride_for<T>(depth * kernels_.lanes);
    const int64_t line = cpu::stride_for<T>(depth);
    const int parts = frame.parts_for(static_cast<double>(shape_.sizes[1] * columns) *
                                      static_cast<double>(depth));
    cpu::Scratch scratch(frame.machine.workspace);
    T* const panels = scratch.take<T>({(columns + kernels_.lanes - 1) / kernels_.lanes, panel});
    T* const lines = scratch.take<T>({parts, kLines, line});
    each_run_of_terms(frame, b_, 1, rows, [&](T* b, int64_t before, int64_t terms, int64_t term) {
      kernels_.pack({{b + i * b_.strides[0], cpu::kElementTypeOf<T>, 0, term, b_.strides[2]},
                     terms,
                     columns,
                     panels + before * kernels_.lanes,
                     panel,
                     kernels_.lanes});
    });
    const auto copy = arrays_of<T>(*frame.machine.kernels).copy;
    frame.in_parts(parts, [&](int part) {
      const cpu::Range own = cpu::piece_of(shape_.sizes[1], part, parts, 8);
      T* const own_lines = lines + part * kLines * line;
      for (int64_t first = own.begin; first < own.end; first += kLines) {
        const int64_t count = std::min(kLines, own.end - first);
        const auto gather = [&](T* a, int64_t before, int64_t terms, int64_t term) {
          copy({a + i * a_.strides[0] + first * a_.strides[1], a_.strides[1], term},
               {own_lines + before, line, 1}, count, terms);
        };
        each_run_of_terms(frame, a_, 2, rows, gather);
        T* const c = frame.at<T>(c_, rows.begin) + i * c_.strides[0] + first * c_.strides[1];
        kernels_.multiply({own_lines, line, panels, panel, c, c_.strides[1], count, columns, depth,
                           /*accumulate=*/true});
      }
    });
  }

  const cpu::Kernels<T>& kernels_;
  Shape shape_;
  View c_;
  int64_t depth_;
  View a_;
  View b_;
};

// table[b, indices[b, k], :] += source[b, k, :], where the table may first be cleared.
template <class T>
class Scatter : public Instruction {
 public:
  static constexpr const char* kName = "scatter";

  explicit Scatter(Reader& read) : shape_(read.shape(3, 3)), source_(read.source(shape_)) {
    const auto [batch, count, width] =
        std::array{shape_.sizes[0], shape_.sizes[1], shape_.sizes[2]};
    indices_ = read.source({2, {batch, count}});
    entries_ = read.shape(1, 1).sizes[0];
    table_ = read.target({3, {batch, entries_, width}});
    message_ = read.text();
    clears_ = read.number(0, 1, "whether it clears") == 1;
    Reader::require(
        table_.type == kTypeOf<T> && source_.type == kTypeOf<T> && indices_.type == Type::Float64,
        "a table of its own type, and indices in float64");
    Reader::require(table_.strides[2] == 1 && table_.strides[1] == width, "a contiguous table");
    read.work += kWorkOfElement * static_cast<double>(shape_.elements());
  }

  void run(Frame& frame) const override {
    const int64_t width = shape_.sizes[2];
    for (int64_t row = 0; row < frame.rows; ++row) {
      for_each_index(shape_, 2, [&](const Extents& index) {
        T* const table = frame.at<T>(table_, row) + offset_of(table_, index, 1);
        if (clears_ && index[1] == 0) std::fill_n(table, entries_ * width, T{0});
        const double entry = frame.at<double>(indices_, row)[offset_of(indices_, index, 2)];
        if (!(entry >= 0 && entry < static_cast<double>(entries_))) {
          return frame.fail(message_.c_str());
        }
        const T* const from = frame.at<T>(source_, row) + offset_of(source_, index, 2);
        T* const to = table + static_cast<int64_t>(entry) * width;
        for (int64_t i = 0; i < width; ++i) to[i] += from[i * source_.strides[2]];
      });
    }
  }

 private:
  Shape shape_;
  View source_;
  View indices_;
  int64_t entries_;
  View table_;
  std::string message_;
  bool clears_;
};

}  // namespace onnxrnn::program
