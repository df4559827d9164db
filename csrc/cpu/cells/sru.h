#pragma once

#include "cpu/cells/site.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// f = f(x Wf + bf), and r likewise; c = f c + (1 - f) x Wz; h = r g(c) mask + (1 - r) highway.
// Nothing multiplies the state by a matrix, so the stage has no product.
struct SruCell {
  static constexpr Role kF{0, ActivationKind::Sigmoid};
  static constexpr Role kG{1, ActivationKind::Tanh};
  // A gate's number also names its bias, its slot and its sum in the record.
  enum Gate : uint8_t { kForget, kReset, kNew, kGateCount };
  enum Saved : uint8_t { kOldCell = kGateCount, kSavedHighway, kSavedMask, kSaved };
  enum OwnPlane : uint8_t { kHighwayPlane = kOwnPlanes, kMaskPlane, kCellTrace, kPlanes };

  static constexpr CellSpec kSpec{
      .input = {.matrix = kW, .gates = {kForget, kReset, kNew}},
      .stages = {ProductSpec{}},
      .states = {hidden_state(), kCellState},
      .terms = {{kInputBias, kForget, kForget, kForget}, {kInputBias, kReset, kReset, kReset}},
      .ports = {{kHighway, kHighwayPlane},
                {kCellMask, kMaskPlane},
                {kY, kNextHidden},
                {kCells, kCellTrace}},
      .planes = kPlanes,
      .constants = 2,
      .saved = kSaved,
      .slots = kGateCount,
  };

  template <int Stage, class S, class V = typename S::V>
  ONNXRNN_INLINE static void forward(const S& site) {
    const V forget_sum = site.input(kForget) + site.constant(kForget);
    const V reset_sum = site.input(kReset) + site.constant(kReset);
    const V forget = site.template apply<kF>(forget_sum);
    const V reset = site.template apply<kF>(reset_sum);
    const V old = site.plane(kCell);
    const V highway = site.plane(kHighwayPlane);
    const V cell = fma(forget, old, (1 - forget) * site.input(kNew));
    V squashed = site.template apply<kG>(cell);
    if (site.has_mask()) {
      squashed *= site.plane(kMaskPlane);
      site.save(kSavedMask, site.plane(kMaskPlane));
    }
    site.save(kForget, forget_sum);
    site.save(kReset, reset_sum);
    site.save(kNew, site.input(kNew));
    site.save(kOldCell, old);
    site.save(kSavedHighway, highway);
    site.set_plane(kCell, cell);
    site.set_plane(kCellTrace, cell);
    site.set_plane(kNextHidden, fma(reset, squashed, (1 - reset) * highway));
  }

  template <int Stage, class S, class V = typename S::V>
  ONNXRNN_INLINE static void backward(const S& site) {
    const auto forget = site.template differentiate<kF>(site.saved(kForget));
    const auto reset = site.template differentiate<kF>(site.saved(kReset));
    const V old = site.saved(kOldCell);
    const V fresh = site.saved(kNew);
    const auto squashed =
        site.template differentiate<kG>(fma(forget.value, old, (1 - forget.value) * fresh));
    const V mask = site.has_mask() ? site.saved(kSavedMask) : V{} + 1;
    const V d_hidden = site.hidden_gradient();
    const V d_masked = d_hidden * reset.value;
    const V d_cell =
        fma(d_masked * mask, squashed.slope, site.plane(kCell) + site.plane(kCellTrace));
    site.set_slot(kForget, d_cell * (old - fresh) * forget.slope);
    site.set_slot(kReset,
                  d_hidden * (squashed.value * mask - site.saved(kSavedHighway)) * reset.slope);
    site.set_slot(kNew, d_cell * (1 - forget.value));
    site.clear_plane(kHidden);
    site.set_plane(kCell, d_cell * forget.value);
    site.set_plane(kHighwayPlane, d_hidden * (1 - reset.value));
    if (site.has_mask()) site.set_plane(kMaskPlane, d_masked * squashed.value);
  }
};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
