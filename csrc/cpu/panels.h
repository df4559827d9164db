#pragma once

// A view of packed weights, which multiplies by them. They may be a call's own, or stored ones.

#include <bit>

#include "cpu/kernels/kernels.h"
#include "cpu/range.h"

namespace onnxrnn::cpu {

// The rows of a product's left operand, or of its result.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

// A panel holds `width` columns of the product for every term of its sums. The columns come in
// groups of `width` units, gate after gate. A last group that is not full has its gates end to end,
// which saves products.
struct PanelLayout {
  int gates = 0;
  int64_t units = 0;
  int64_t depth = 0;
  int64_t width = 1;   // a power of two, as a division would show in a small step
  int64_t stride = 0;  // from panel to panel, in elements
  ElementType type = ElementType::Float32;

  int64_t groups_in(int64_t count) const {
    return count >> std::countr_zero(static_cast<uint64_t>(width));
  }
  int64_t left_over(int64_t count) const { return count & (width - 1); }
  int64_t panels_for(int64_t count) const { return groups_in(count * gates + width - 1); }
  int64_t bytes_for(int64_t count) const { return panels_for(count) * stride * size_of(type); }
  int64_t column_of(int gate, int64_t unit) const {
    const int64_t first = unit - left_over(unit);
    return first * gates + gate * std::min(width, units - first) + left_over(unit);
  }
};

template <class T>
struct Panels : PanelLayout {
  const std::byte* data = nullptr;
  void (*kernel)(const Product<T>&) = nullptr;

  // `unit` is the first of a group.
  const std::byte* at(int64_t unit) const { return data + bytes_for(unit); }

  // `c` is where the first of `own` goes.
  void multiply(Range own, Rows<const T> a, int64_t rows, Rows<T> c, bool last_first) const {
    Product<T> all = product(own, {0, depth}, a, rows, c);
    all.last_first = last_first;
    kernel(all);
  }

  // Adds some of the sum's terms to `c`.
  void add_terms(Range own, Range terms, Rows<const T> a, int64_t rows, Rows<T> c) const {
    if (terms.size() == 0) return;
    Product<T> some = product(own, terms, a, rows, c);
    some.accumulate = true;
    kernel(some);
  }

 private:
  Product<T> product(Range own, Range terms, Rows<const T> a, int64_t rows, Rows<T> c) const {
    return {.a = a.data + terms.begin,
            .a_row = a.stride,
            .b = at(own.begin) + terms.begin * width * size_of(type),
            .b_panel = stride,
            .c = c.data,
            .c_row = c.stride,
            .rows = rows,
            .columns = panels_for(own.size()) * width,
            .depth = terms.size()};
  }
};

}  // namespace onnxrnn::cpu
