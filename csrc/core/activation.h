#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace onnxrnn {

enum class ActivationKind : uint8_t {
  Sigmoid,
  Tanh,
  Relu,
  Affine,
  LeakyRelu,
  ThresholdedRelu,
  ScaledTanh,
  HardSigmoid,
  Elu,
  Softsign,
  Softplus,
};

struct Activation {
  ActivationKind kind = ActivationKind::Tanh;
  double alpha = 0;
  double beta = 0;

  bool operator==(const Activation&) const = default;
};

// ONNX's f, g and h for one direction. A cell with fewer ignores the rest.
using Activations = std::array<Activation, 3>;

// ONNX's name for an activation, and how many of alpha and beta, in that order, it takes.
std::string_view name_of(ActivationKind kind);
int parameters_of(ActivationKind kind);

// Resolves ONNX's three activation attributes. `names` is comma-joined; when it is empty every
// direction gets `defaults`, whose size is the number of activations that the cell has.
std::array<Activations, 2> parse_activations(std::span<const ActivationKind> defaults,
                                             int directions, std::string_view names,
                                             std::span<const double> alphas,
                                             std::span<const double> betas);

}  // namespace onnxrnn
