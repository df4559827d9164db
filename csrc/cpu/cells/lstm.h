#pragma once

#include "cpu/cells/site.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// i = f(x Wi + h Ri + Pi c + bi), and f likewise; c = f c + i g(x Wc + h Rc + bc);
// o = f(x Wo + h Ro + Po c + bo), with the new c; h = o h(c), then any projection.
template <bool Projected>
struct LstmCell {
  static constexpr Role kF{0, ActivationKind::Sigmoid};
  static constexpr Role kG{1, ActivationKind::Tanh};
  static constexpr Role kH{2, ActivationKind::Tanh, false};
  // A gate's number also names its bias, its slot and its sum in the record.
  enum Gate : uint8_t { kInput, kOutput, kForget, kNew, kGateCount };
  static constexpr int kPeephole = kGateCount;  // plus the gate: its constant and its slot
  static constexpr int kProjectionSlot = kPeephole + 3;
  enum Saved : uint8_t { kOldCell = kGateCount, kOldHidden, kUnprojected, kUnclipped };
  static constexpr int kUnprojectedPlane = kOwnPlanes;
  static constexpr int kCellTrace = kOwnPlanes + 1;
  static constexpr int kGateTrace = kOwnPlanes + 2;  // plus the gate; h(c) comes last

  static constexpr CellSpec kSpec = [] {
    const List<int, 4> gates{kInput, kOutput, kForget, kNew};
    CellSpec spec{
        .input = {.matrix = kW, .gates = gates},
        .stages = {{.matrix = kR, .gates = gates, .saved = kOldHidden}},
        .states = {hidden_state(Projected ? 1 : 0), kCellState},
        .terms = {},
        .ports = {{kY, kNextHidden, Projected ? 1 : 0}, {kCells, kCellTrace}},
        .planes = kGateTrace + kGateCount + 1,
        .constants = kPeephole + 3,
        .saved = (Projected ? kUnclipped : kOldHidden) + 1,
        .slots = kProjectionSlot + (Projected ? 1 : 0),
    };
    if (Projected) {
      spec.stages.add({kProjection, {0}, kProjectionSlot, kUnprojectedPlane, kUnprojected});
    }
    spec.add_biases(kGateCount);
    for (int gate = 0; gate < 3; ++gate) {
      spec.terms.add({kPeepholes, gate, kPeephole + gate, kPeephole + gate});
    }
    for (int block = 0; block <= kGateCount; ++block) {
      spec.ports.add({kGates, kGateTrace + block, 0, block});
    }
    return spec;
  }();

  template <int Stage, class S>
  ONNXRNN_INLINE static void forward(const S& site) {
    if constexpr (Stage == 0) {
      run_gates(site);
    } else {
      const auto bound = site.options.projection_clip;
      site.save(kUnclipped, site.product(0));
      site.set_plane(kNextHidden, clamp(site.product(0), -bound, bound));
    }
    if constexpr (Stage == 1 || !Projected) site.save(kOldHidden, site.plane(kHidden));
  }

  template <int Stage, class S>
  ONNXRNN_INLINE static void backward(const S& site) {
    if constexpr (Stage == 1) {
      const auto passed = magnitude(site.saved(kUnclipped)) <= site.options.projection_clip;
      site.set_slot(kProjectionSlot, keep(passed, site.hidden_gradient()));
      site.clear_plane(kHidden);
    } else {
      gates_backward(site, Projected ? site.plane(kUnprojectedPlane) : site.hidden_gradient());
      site.clear_plane(Projected ? kUnprojectedPlane : int{kHidden});
    }
  }

 private:
  template <class S, class V = typename S::V>
  ONNXRNN_INLINE static V bound_cell(const S& site, V cell) {
    const auto bound = site.options.cell_clip;
    return site.has_cell_clip() ? clamp(cell, -bound, bound) : cell;
  }

  template <class S, class V = typename S::V>
  ONNXRNN_INLINE static V gate_sum(const S& site, Gate gate, V cell) {
    V sum = site.input(gate) + site.constant(gate) + site.product(gate);
    if (gate == kForget) sum += site.options.forget_bias;
    if (gate != kNew && site.has_peepholes()) sum = fma(site.constant(kPeephole + gate), cell, sum);
    site.save(gate, sum);
    return sum;
  }

  template <class S, class V = typename S::V>
  ONNXRNN_INLINE static void run_gates(const S& site) {
    const V old = site.plane(kCell);
    const V input = site.template apply<kF>(gate_sum(site, kInput, old));
    const V fresh = site.template apply<kG>(gate_sum(site, kNew, old));
    const V forget =
        site.has_input_forget() ? 1 - input : site.template apply<kF>(gate_sum(site, kForget, old));
    const V cell = bound_cell(site, fma(input, fresh, forget * old));
    const V output = site.template apply<kF>(gate_sum(site, kOutput, cell));
    const V squashed = site.template apply<kH>(cell);
    site.save(kOldCell, old);
    site.set_plane(kCell, cell);
    site.set_plane(Projected ? kUnprojectedPlane : int{kNextHidden}, output * squashed);
    if constexpr (Projected) site.save(kUnprojected, output * squashed);
    if (site.options.cells_traced) site.set_plane(kCellTrace, cell);
    if (site.has_gates_traced()) {
      const std::array<V, kGateCount + 1> trace{input, output, forget, fresh, squashed};
      unroll<kGateCount + 1>(ONNXRNN_EACH(i) { site.set_plane(kGateTrace + i, trace[i]); });
    }
  }

  template <class S, class V = typename S::V>
  ONNXRNN_INLINE static void gates_backward(const S& site, V d_hidden) {
    const V old = site.saved(kOldCell);
    const auto input = site.template differentiate<kF>(site.saved(kInput));
    const auto fresh = site.template differentiate<kG>(site.saved(kNew));
    const auto forget = site.has_input_forget()
                            ? typename S::Activated{1 - input.value, V{}}
                            : site.template differentiate<kF>(site.saved(kForget));
    const V unbounded = fma(input.value, fresh.value, forget.value * old);
    const V cell = bound_cell(site, unbounded);
    const auto output = site.template differentiate<kF>(site.saved(kOutput));
    const auto squashed = site.template differentiate<kH>(cell);
    const auto with_trace = [&](int block, V gradient) __attribute__((always_inline)) {
      return site.has_gates_traced() ? gradient + site.plane(kGateTrace + block) : gradient;
    };

    const V d_output = with_trace(kOutput, d_hidden * squashed.value) * output.slope;
    V d_cell =
        fma(with_trace(kGateCount, d_hidden * output.value), squashed.slope, site.plane(kCell));
    if (site.options.cells_traced) d_cell += site.plane(kCellTrace);
    if (site.has_peepholes()) d_cell = fma(d_output, site.constant(kPeephole + kOutput), d_cell);
    if (site.has_cell_clip()) d_cell = keep(cell == unbounded, d_cell);

    V d_forget = with_trace(kForget, d_cell * old);
    V d_input = with_trace(kInput, d_cell * fresh.value);
    if (site.has_input_forget()) d_input -= d_forget;
    d_input *= input.slope;
    d_forget *= forget.slope;
    V d_old = d_cell * forget.value;
    if (site.has_peepholes()) {
      d_old = fma(d_input, site.constant(kPeephole + kInput), d_old);
      d_old = fma(d_forget, site.constant(kPeephole + kForget), d_old);
      site.set_slot(kPeephole + kInput, d_input * old);
      site.set_slot(kPeephole + kOutput, d_output * cell);
      site.set_slot(kPeephole + kForget, d_forget * old);
    }
    site.set_slot(kInput, d_input);
    site.set_slot(kOutput, d_output);
    site.set_slot(kForget, d_forget);
    site.set_slot(kNew, with_trace(kNew, d_cell * input.value) * fresh.slope);
    site.set_plane(kCell, d_old);
  }
};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
