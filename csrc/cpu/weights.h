#pragma once

// The weights of one forward product, packed or read in place.

#include "cpu/job.h"

namespace onnxrnn::cpu {

// The rows of a product's left operand, or of its result.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
};

// A product's result has, for each vector of units, one vector for each gate. When the weights are
// packed, a last vector that is not full has its gates end to end, which saves products.
template <class T>
class Weights {
 public:
  Weights() = default;
  Weights(const Kernels<T>& kernels, const List<View, 4>& gates, int64_t units, int64_t depth)
      : kernels_(&kernels), gates_(gates), units_(units), depth_(depth) {}

  int gates() const { return gates_.count; }
  bool packed() const { return panels_ != nullptr; }
  int64_t last_gate_stride() const { return packed() ? left_over(units_) : kernels_->lanes; }

  // From now on, products use the panels that pack() fills.
  void reserve_panels(Scratch& scratch) {
    panel_ = stride_for<T>(depth_ * kernels_->lanes);
    panels_ = scratch.take<T>({vectors_in(units_ + kernels_->lanes - 1), gates(), panel_});
    if (left_over(units_) > 0) {
      last_rows_ = scratch.take<T>({gates(), left_over(units_), stride_for<T>(depth_)});
    }
  }

  // The units from `first` on, in the panels of those from `place` on.
  Weights moved(int64_t first, int64_t place) const {
    Weights result = *this;
    result.panels_ = panels_of(place);
    for (View& gate : result.gates_.items) gate = advanced(gate, first, 0);
    return result;
  }

  void pack(Range units) const {
    if (!packed()) return;
    const int64_t lanes = kernels_->lanes;
    const int64_t few = left_over(units.size());
    const int64_t last = units.end - few;
    const int64_t row = stride_for<T>(depth_);
    for (int i = 0; i < gates(); ++i) {
      kernels_->pack({transposed(advanced(gates_[i], units.begin, 0)), depth_, last - units.begin,
                      panels_of(units.begin) + i * panel_, gates() * panel_, lanes});
      if (few == 0) continue;
      // Panels that adjoin make a plain copy.
      kernels_->pack(
          {advanced(gates_[i], last, 0), few, depth_, last_rows_ + i * few * row, lanes, row});
    }
    if (few == 0) return;
    kernels_->pack({View{last_rows_, kElementTypeOf<T>, 0, 1, row}, depth_, gates() * few,
                    panels_of(last), panel_, lanes});
  }

  // `c` is where the first of `units` goes.
  void multiply(Range units, Rows<const T> a, int64_t rows, Rows<T> c, bool last_first) const {
    if (units.size() == 0) return;
    if (packed()) {
      Product<T> product = packed_product(units, {0, depth_}, a, rows, c);
      product.last_first = last_first;
      return kernels_->multiply(product);
    }
    for (int turn = 0; turn < gates(); ++turn) {
      const int i = last_first ? gates() - 1 - turn : turn;
      kernels_->dot({.a = a.data,
                     .a_row = a.stride,
                     .w = advanced(gates_[i], units.begin, 0),
                     .c = c.data + i * kernels_->lanes,
                     .c_row = c.stride,
                     .c_vector = gates() * kernels_->lanes,
                     .rows = rows,
                     .units = units.size(),
                     .depth = depth_,
                     .last_first = last_first});
    }
  }

  // Adds some of the sum's terms to `c`. For packed weights.
  void add_terms(Range units, Range terms, Rows<const T> a, int64_t rows, Rows<T> c) const {
    if (terms.size() == 0) return;
    Product<T> product = packed_product(units, terms, a, rows, c);
    product.accumulate = true;
    kernels_->multiply(product);
  }

 private:
  // The lanes are a power of two, and a division would show in a small step.
  int64_t vectors_in(int64_t units) const {
    return units >> std::countr_zero(static_cast<uint64_t>(kernels_->lanes));
  }
  int64_t left_over(int64_t units) const { return units & (kernels_->lanes - 1); }
  T* panels_of(int64_t unit) const { return panels_ + vectors_in(unit) * gates() * panel_; }

  Product<T> packed_product(Range units, Range terms, Rows<const T> a, int64_t rows,
                            Rows<T> c) const {
    const int64_t lanes = kernels_->lanes;
    return {.a = a.data + terms.begin,
            .a_row = a.stride,
            .b = panels_of(units.begin) + terms.begin * lanes,
            .b_panel = panel_,
            .c = c.data,
            .c_row = c.stride,
            .rows = rows,
            .columns = vectors_in(units.size() * gates() + lanes - 1) * lanes,
            .depth = terms.size()};
  }

  const Kernels<T>* kernels_ = nullptr;
  List<View, 4> gates_;
  int64_t units_ = 0;
  int64_t depth_ = 0;
  T* panels_ = nullptr;
  int64_t panel_ = 0;
  T* last_rows_ = nullptr;  // [gates, units left over, depth]
};

}  // namespace onnxrnn::cpu
