#pragma once

#include "cpu/cells/site.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// Both forms have z = f(x Wz + h Rz + bz), r likewise, and h = (1 - z) n + z h.
struct GruBase {
  static constexpr Role kF{0, ActivationKind::Sigmoid};
  static constexpr Role kG{1, ActivationKind::Tanh};
  // The gates' numbers also name their biases, and their sums in the record.
  enum Gate : uint8_t { kUpdate, kReset, kNew, kGateCount };
  enum Saved : uint8_t { kOldHidden = kGateCount, kOwnSaved };

  template <class S>
  ONNXRNN_INLINE static auto gate(const S& site, Gate which, typename S::V input) {
    const auto sum = input + site.constant(which) + site.product(which);
    site.save(which, sum);
    return site.template apply<kF>(sum);
  }

  template <class S, class V = typename S::V>
  ONNXRNN_INLINE static void blend(const S& site, V update, V new_sum) {
    const V old = site.plane(kHidden);
    site.save(kNew, new_sum);
    site.save(kOldHidden, old);
    site.set_plane(kNextHidden, fma(1 - update, site.template apply<kG>(new_sum), update * old));
  }

  // Returns the gradient of n's sum.
  template <class S>
  ONNXRNN_INLINE static auto blend_backward(const S& site, int update_slot) {
    const auto update = site.template differentiate<kF>(site.saved(kUpdate));
    const auto fresh = site.template differentiate<kG>(site.saved(kNew));
    const auto gradient = site.hidden_gradient();
    site.set_slot(update_slot, gradient * (site.saved(kOldHidden) - fresh.value) * update.slope);
    site.set_plane(kHidden, gradient * update.value);
    return gradient * (1 - update.value) * fresh.slope;
  }
};

// n = g(x Wn + (r h) Rn + bn): the second product waits for r, so it is a stage of its own.
struct GruCell : GruBase {
  static constexpr int kUpdatePlane = kOwnPlanes;
  static constexpr int kResetHiddenPlane = kOwnPlanes + 1;
  static constexpr int kResetHidden = kOwnSaved;

  static constexpr CellSpec kSpec = [] {
    CellSpec spec{
        .input = {.matrix = kW, .gates = {kUpdate, kReset, kNew}},
        .stages = {{.matrix = kR, .gates = {kUpdate, kReset}, .saved = kOldHidden},
                   {kR, {kNew}, kNew, kResetHiddenPlane, kResetHidden}},
        .states = {hidden_state(1)},
        .terms = {},
        .ports = {{kY, kNextHidden, 1}},
        .planes = kOwnPlanes + 2,
        .constants = kGateCount,
        .saved = kOwnSaved + 1,
        .slots = kGateCount,
    };
    spec.add_biases(kGateCount);
    return spec;
  }();

  template <int Stage, class S>
  ONNXRNN_INLINE static void forward(const S& site) {
    if constexpr (Stage == 0) {
      site.set_plane(kUpdatePlane, gate(site, kUpdate, site.input(kUpdate)));
      const auto reset_hidden = gate(site, kReset, site.input(kReset)) * site.plane(kHidden);
      site.set_plane(kResetHiddenPlane, reset_hidden);
      site.save(kResetHidden, reset_hidden);
    } else {
      blend(site, site.plane(kUpdatePlane),
            site.input(kNew) + site.constant(kNew) + site.product(0));
    }
  }

  template <int Stage, class S>
  ONNXRNN_INLINE static void backward(const S& site) {
    if constexpr (Stage == 1) {
      site.set_slot(kNew, blend_backward(site, kUpdate));
    } else {
      const auto reset = site.template differentiate<kF>(site.saved(kReset));
      const auto gradient = site.plane(kResetHiddenPlane);
      site.set_slot(kReset, gradient * site.saved(kOldHidden) * reset.slope);
      site.set_plane(kHidden, fma(gradient, reset.value, site.plane(kHidden)));
      site.clear_plane(kResetHiddenPlane);
    }
  }
};

// n = g(x Wn + Wbn + r (h Rn + Rbn))
struct GruLinearBeforeResetCell : GruBase {
  static constexpr int kRecurrentNewBias = kGateCount;
  static constexpr int kRecurrentNew = kOwnSaved;
  // In this order the first three are W's gradients and the last three R's.
  enum Slot : uint8_t { kInputNewSlot, kUpdateSlot, kResetSlot, kRecurrentNewSlot, kSlots };

  static constexpr CellSpec kSpec{
      .input = {.matrix = kW, .gates = {kNew, kUpdate, kReset}},
      .stages = {{kR, {kUpdate, kReset, kNew}, kUpdateSlot, kHidden, kOldHidden}},
      .states = {hidden_state()},
      .terms = {{kInputBias, kUpdate, kUpdate, kUpdateSlot},
                {kRecurrentBias, kUpdate, kUpdate, kUpdateSlot},
                {kInputBias, kReset, kReset, kResetSlot},
                {kRecurrentBias, kReset, kReset, kResetSlot},
                {kInputBias, kNew, kNew, kInputNewSlot},
                {kRecurrentBias, kNew, kRecurrentNewBias, kRecurrentNewSlot}},
      .ports = {{kY, kNextHidden}},
      .planes = kOwnPlanes,
      .constants = kGateCount + 1,
      .saved = kOwnSaved + 1,
      .slots = kSlots,
  };

  template <int Stage, class S>
  ONNXRNN_INLINE static void forward(const S& site) {
    const auto reset = gate(site, kReset, site.input(kResetSlot));
    const auto update = gate(site, kUpdate, site.input(kUpdateSlot));
    const auto recurrent = site.product(kNew) + site.constant(kRecurrentNewBias);
    site.save(kRecurrentNew, recurrent);
    blend(site, update, fma(reset, recurrent, site.input(kInputNewSlot) + site.constant(kNew)));
  }

  template <int Stage, class S>
  ONNXRNN_INLINE static void backward(const S& site) {
    const auto reset = site.template differentiate<kF>(site.saved(kReset));
    const auto gradient = blend_backward(site, kUpdateSlot);
    site.set_slot(kInputNewSlot, gradient);
    site.set_slot(kRecurrentNewSlot, gradient * reset.value);
    site.set_slot(kResetSlot, gradient * site.saved(kRecurrentNew) * reset.slope);
  }
};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
