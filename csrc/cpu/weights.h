#pragma once

// The weights of one forward product: the caller's or stored ones, read where they lie or from
// panels that this call fills.

#include <optional>

#include "cpu/job.h"
#include "cpu/panels.h"

namespace onnxrnn::cpu {

// A product's result has, for each group of units, that many columns for each gate.
template <class T>
class Weights {
 public:
  Weights() = default;
  Weights(const Kernels<T>& kernels, const List<View, 4>& gates, int64_t units, int64_t depth)
      : kernels_(&kernels),
        gates_(gates),
        panels_{{gates.count, units, depth, kernels.lanes, stride_for<T>(depth * kernels.lanes),
                 kElementTypeOf<T>},
                nullptr,
                kernels.multiply} {}
  Weights(const Kernels<T>& kernels, const Panels<T>& stored)
      : kernels_(&kernels), panels_(stored) {}

  int gates() const { return panels_.gates; }
  bool packed() const { return panels_.data != nullptr; }
  bool fills_panels() const { return own_ != nullptr; }
  const Panels<T>& panels() const { return panels_; }
  int64_t last_gate_stride() const {
    return packed() ? panels_.left_over(panels_.units) : panels_.width;
  }

  // From now on, products use the panels that pack() fills. Not for stored weights.
  void reserve_panels(Scratch& scratch) {
    own_ = scratch.take<T>({panels_.panels_for(panels_.units), panels_.stride});
    panels_.data = reinterpret_cast<const std::byte*>(own_);
    if (const int64_t few = panels_.left_over(panels_.units); few > 0) {
      last_rows_ = scratch.take<T>({gates(), few, stride_for<T>(panels_.depth)});
    }
  }

  // From now on products are in bfloat16 if they can be. Then `multiply` takes rounded rows.
  void round_with(const PairKernels* pairs) {
    if constexpr (std::is_same_v<T, float>) {
      if (pairs == nullptr || gates() == 0) return;
      const bool fills_vector = panels_.depth >= 2 * kernels_->lanes;
      if (!fills_panels() && (gates_[0].type != ElementType::BFloat16 || !fills_vector)) return;
      pairs_ = pairs;
      panels_.kernel = pairs->multiply;
    }
  }
  bool is_rounded() const { return pairs_ != nullptr; }

  // The units from `first` on, in the panels of those from `place` on.
  Weights moved(int64_t first, int64_t place) const {
    Weights result = *this;
    result.own_ = own_at(place);
    result.panels_.data = panels_.at(place);
    for (View& gate : result.gates_.items) gate = advanced(gate, first, 0);
    return result;
  }

  void pack(Range units) const {
    if (!fills_panels() || units.size() == 0) return;
    if (!is_rounded()) return pack_whole(gates_, panels_.depth, units);
    if (const auto pairs = gates_as_pairs()) return pack_whole(*pairs, panels_.depth / 2, units);
    if constexpr (std::is_same_v<T, float>) {
      // A group at a time, which is still in cache when it is rounded.
      for (int64_t unit = units.begin; unit < units.end; unit += kernels_->lanes) {
        const Range group{unit, std::min(unit + kernels_->lanes, units.end)};
        pack_whole(gates_, panels_.depth, group);
        pairs_->round_panels(own_at(unit), panels_.stride, panels_.panels_for(group.size()),
                             panels_.depth);
      }
    }
  }

  // `c` is where the first of `units` goes.
  void multiply(Range units, Rows<const T> a, int64_t rows, Rows<T> c, bool last_first) const {
    if (units.size() == 0) return;
    if (packed()) return panels_.multiply(units, a, rows, c, last_first);
    auto dot = kernels_->dot;
    if constexpr (std::is_same_v<T, float>) dot = is_rounded() ? pairs_->dot : dot;
    for (int turn = 0; turn < gates(); ++turn) {
      const int i = last_first ? gates() - 1 - turn : turn;
      dot({.a = a.data,
           .a_row = a.stride,
           .w = advanced(gates_[i], units.begin, 0),
           .c = c.data + i * kernels_->lanes,
           .c_row = c.stride,
           .c_vector = gates() * kernels_->lanes,
           .rows = rows,
           .units = units.size(),
           .depth = panels_.depth,
           .last_first = last_first});
    }
  }

  // Calls visit(gate, first unit, a view [depth, units]) for each vector of units, the last first.
  template <class Visit>
  void for_each_vector(Scratch& scratch, const Visit& visit) const {
    const int64_t lanes = kernels_->lanes;
    const int64_t row = packed() ? panels_.panels_for(panels_.units) * panels_.width : 0;
    T* const unfolded = scratch.take<T>({panels_.depth, row});
    for (int64_t column = 0; column < row; column += panels_.width) {
      // No kernel writes through a source's view.
      const View first{const_cast<std::byte*>(panels_.data), panels_.type, 0, panels_.width, 1};
      const View panel = advanced(first, 0, panels_.groups_in(column) * panels_.stride);
      kernels_->pack({panel, panels_.depth, panels_.width, unfolded + column, lanes, row});
    }
    for (int64_t unit = (panels_.units - 1) & -lanes; unit >= 0; unit -= lanes) {
      for (int gate = 0; gate < gates(); ++gate) {
        visit(gate, unit,
              packed()
                  ? View{unfolded + panels_.column_of(gate, unit), kElementTypeOf<T>, 0, row, 1}
                  : transposed(advanced(gates_[gate], unit, 0)));
      }
    }
  }

 private:
  // Rows of whole, aligned pairs can be moved as floats, which is half the work.
  std::optional<List<View, 4>> gates_as_pairs() const {
    List<View, 4> pairs;
    for (const View& gate : gates_) {
      if (gate.type != ElementType::BFloat16 || gate.column != 1 || gate.row % 2 != 0 ||
          panels_.depth % 2 != 0 || reinterpret_cast<uintptr_t>(gate.data) % sizeof(float) != 0) {
        return std::nullopt;
      }
      pairs.add({gate.data, ElementType::Float32, 0, gate.row / 2, 1});
    }
    return pairs;
  }

  void pack_whole(const List<View, 4>& sources, int64_t depth, Range units) const {
    const int64_t lanes = kernels_->lanes;
    const int64_t few = panels_.left_over(units.size());
    const int64_t last = units.end - few;
    const int64_t row = stride_for<T>(depth);
    for (int i = 0; i < gates(); ++i) {
      kernels_->pack({transposed(advanced(sources[i], units.begin, 0)), depth, last - units.begin,
                      own_at(units.begin) + i * panels_.stride, gates() * panels_.stride, lanes});
      if (few == 0) continue;
      // Panels that adjoin make a plain copy.
      kernels_->pack(
          {advanced(sources[i], last, 0), few, depth, last_rows_ + i * few * row, lanes, row});
    }
    if (few == 0) return;
    kernels_->pack({View{last_rows_, kElementTypeOf<T>, 0, 1, row}, depth, gates() * few,
                    own_at(last), panels_.stride, lanes});
  }

  T* own_at(int64_t unit) const { return own_ + panels_.panels_for(unit) * panels_.stride; }

  const Kernels<T>* kernels_ = nullptr;
  List<View, 4> gates_;
  Panels<T> panels_;
  const PairKernels* pairs_ = nullptr;
  T* own_ = nullptr;
  T* last_rows_ = nullptr;  // [gates, units left over, depth]
};

}  // namespace onnxrnn::cpu
