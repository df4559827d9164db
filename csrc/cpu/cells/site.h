#pragma once

// What a cell sees: one vector of hidden units of one sequence at one step.

#include "cpu/cells/activations.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// One of the cell's activations: its place among f, g and h, and its default.
struct Role {
  int index;
  ActivationKind usual;
  bool clipped = true;
};

// A plain site has the default attributes, so that their tests vanish from the common case.
template <class T, bool Plain>
struct Site {
  using V = Vec<T>;
  struct Activated {
    V value;
    V slope;
  };

  const Step<T>& step;
  const CellOptions<T>& options;
  int64_t row;
  int64_t unit;
  const T* inputs = nullptr;
  const T* products = nullptr;
  int64_t input_gate = kLanes<T>;  // strides
  int64_t product_gate = kLanes<T>;

  ONNXRNN_INLINE bool has(bool CellOptions<T>::* option) const { return !Plain && options.*option; }
  ONNXRNN_INLINE bool has_peepholes() const { return has(&CellOptions<T>::peepholes); }
  ONNXRNN_INLINE bool has_input_forget() const { return has(&CellOptions<T>::input_forget); }
  ONNXRNN_INLINE bool has_cell_clip() const { return has(&CellOptions<T>::cell_clipped); }
  ONNXRNN_INLINE bool has_mask() const { return has(&CellOptions<T>::masked); }
  ONNXRNN_INLINE bool has_gates_traced() const { return has(&CellOptions<T>::gates_traced); }
  ONNXRNN_INLINE bool training() const { return step.records != nullptr; }

  ONNXRNN_INLINE V input(int gate) const { return load(inputs + gate * input_gate); }
  ONNXRNN_INLINE V product(int gate) const { return load(products + gate * product_gate); }
  ONNXRNN_INLINE V constant(int index) const {
    return load(step.constants + index * step.width + unit);
  }
  ONNXRNN_INLINE V plane(int index) const { return load(in_plane(index)); }
  ONNXRNN_INLINE void set_plane(int index, V value) const { store(in_plane(index), value); }
  ONNXRNN_INLINE void clear_plane(int index) const { set_plane(index, V{}); }
  ONNXRNN_INLINE V saved(int index) const { return load(in_record(index)); }
  ONNXRNN_INLINE void save(int index, V value) const {
    if (training()) store(in_record(index), value);
  }
  // Slots are multiplied whole, so the lanes past the last unit must hold zeros.
  ONNXRNN_INLINE void set_slot(int index, V value) const {
    store(step.slots + row * step.slot_row + index * step.width + unit,
          keep(first_lanes<T>(step.end_unit - unit), value));
  }
  // The gradient of this step's h, from the next step and from Y.
  ONNXRNN_INLINE V hidden_gradient() const { return plane(kHidden) + plane(kNextHidden); }

  template <Role As>
  ONNXRNN_INLINE V apply(V x) const {
    return value_at<As>(clipped<As>(x));
  }

  template <Role As>
  ONNXRNN_INLINE Activated differentiate(V x) const {
    const V bounded = clipped<As>(x);
    const V value = value_at<As>(bounded);
    const V derivative = is_usual<As>() ? usual_slope<As.usual>(value)
                                        : slope(options.functions[As.index], bounded, value);
    return {value, clips<As>() ? keep(bounded == x, derivative) : derivative};
  }

 private:
  ONNXRNN_INLINE T* in_plane(int index) const {
    return step.planes[index] + row * step.plane_row + unit;
  }
  ONNXRNN_INLINE T* in_record(int index) const {
    return step.records + row * step.record_row + index * step.width + unit;
  }
  template <Role As>
  ONNXRNN_INLINE bool is_usual() const {
    return Plain || options.functions[As.index].kind == As.usual;
  }
  template <Role As>
  ONNXRNN_INLINE V value_at(V x) const {
    return is_usual<As>() ? activate_usual<As.usual>(x) : activate(options.functions[As.index], x);
  }
  template <Role As>
  ONNXRNN_INLINE bool clips() const {
    return As.clipped && has(&CellOptions<T>::clipped);
  }
  template <Role As>
  ONNXRNN_INLINE V clipped(V x) const {
    return clips<As>() ? clamp(x, -options.clip, options.clip) : x;
  }
};

template <class Cell, int Stage, bool Forward, bool Plain, class T>
void visit_sites(const Step<T> step) {
  const CellOptions<T> options = *step.options;
  for (int64_t row = 0; row < step.rows; ++row) {
    Site<T, Plain> site{step, options, row, step.first_unit};
    for (; site.unit < step.end_unit; site.unit += kLanes<T>) {
      if constexpr (Forward) {
        constexpr int kInputGates = Cell::kSpec.input.gates.count;
        constexpr int kStageGates = Cell::kSpec.stages[Stage].gates.count;
        // A group is at least a vector, and a range of units begins with one.
        const int64_t group = kLanes<T> >= kStoredWidth ? kLanes<T> : step.group;
        const int64_t first = site.unit & -group;
        site.inputs = step.inputs + row * step.input_row + first * kInputGates + site.unit - first;
        site.products = step.products + row * step.product_row +
                        (first - step.first_unit) * kStageGates + site.unit - first;
        const bool is_full = first + group <= step.end_unit;
        site.input_gate = is_full ? group : step.last_input_gate;
        site.product_gate = is_full ? group : step.last_product_gate;
        Cell::template forward<Stage>(site);
      } else {
        Cell::template backward<Stage>(site);
      }
    }
  }
}

template <class Cell, int Stage, bool Forward, class T>
void run_stage(const Step<T>& step) {
  step.options->plain ? visit_sites<Cell, Stage, Forward, true>(step)
                      : visit_sites<Cell, Stage, Forward, false>(step);
}

template <class Cell, class T>
constexpr CellKernels<T> cell_kernels() {
  constexpr int kLast = Cell::kSpec.stages.count - 1;
  return {Cell::kSpec,
          {run_stage<Cell, 0, true, T>, run_stage<Cell, kLast, true, T>},
          {run_stage<Cell, 0, false, T>, run_stage<Cell, kLast, false, T>}};
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
