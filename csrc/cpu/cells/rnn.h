#pragma once

#include "cpu/cells/site.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// h = f(x W + h R + b)
struct RnnCell {
  static constexpr Role kF{0, ActivationKind::Tanh};
  enum Saved : uint8_t { kSum, kOldHidden, kSaved };

  static constexpr CellSpec kSpec{
      .input = {.matrix = kW, .gates = {0}},
      .stages = {{.matrix = kR, .gates = {0}, .saved = kOldHidden}},
      .states = {hidden_state()},
      .terms = {{kInputBias, 0, 0, 0}, {kRecurrentBias, 0, 0, 0}},
      .ports = {{kY, kNextHidden}},
      .planes = kOwnPlanes,
      .constants = 1,
      .saved = kSaved,
      .slots = 1,
  };

  template <int Stage, class S>
  ONNXRNN_INLINE static void forward(const S& site) {
    const auto sum = site.input(0) + site.constant(0) + site.product(0);
    site.save(kSum, sum);
    site.save(kOldHidden, site.plane(kHidden));
    site.set_plane(kNextHidden, site.template apply<kF>(sum));
  }

  template <int Stage, class S>
  ONNXRNN_INLINE static void backward(const S& site) {
    const auto hidden = site.template differentiate<kF>(site.saved(kSum));
    site.set_slot(0, site.hidden_gradient() * hidden.slope);
    site.clear_plane(kHidden);
  }
};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
