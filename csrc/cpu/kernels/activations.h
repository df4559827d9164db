#pragma once

// ONNX's eleven activations and their derivatives.

#include <limits>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/maths.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

template <class T>
ONNXRNN_INLINE Vec<T> activate(const Function<T>& function, Vec<T> x) {
  constexpr T kLargest = std::numeric_limits<T>::max() / 4;
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case ActivationKind::Sigmoid:
      return sigmoid(x);
    case ActivationKind::Tanh:
      return tanh(x);
    case ActivationKind::Relu:
      return at_least(x, 0);
    case ActivationKind::Affine:
      return fma(x, splat(alpha), splat(beta));
    case ActivationKind::LeakyRelu:
      return x < 0 ? x * alpha : x;
    case ActivationKind::ThresholdedRelu:
      return keep(~(x < alpha), x);
    case ActivationKind::ScaledTanh:
      return alpha * tanh(beta * x);
    case ActivationKind::HardSigmoid:
      return clamp(x * alpha + beta, 0, 1);
    case ActivationKind::Elu:
      return x < 0 ? alpha * exponential(x).minus_one() : x;
    case ActivationKind::Softsign:
      x = clamp(x, -kLargest, kLargest);  // so that infinity gives 1
      return x / (magnitude(x) + 1);
    case ActivationKind::Softplus:
      return softplus(x);
  }
  __builtin_unreachable();
}

// The derivative at x, where the function's value is y. At a corner it is the portable path's.
template <class T>
ONNXRNN_INLINE Vec<T> slope(const Function<T>& function, Vec<T> x, Vec<T> y) {
  const Vec<T> one = splat(T{1});
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case ActivationKind::Sigmoid:
      return y * (1 - y);
    case ActivationKind::Tanh:
      return fma(-y, y, one);
    case ActivationKind::Relu:
      return keep(~(x <= 0), one);
    case ActivationKind::Affine:
      return splat(alpha);
    case ActivationKind::LeakyRelu:
      return x < 0 ? splat(alpha) : one;
    case ActivationKind::ThresholdedRelu:
      return keep(~(x < alpha), one);
    case ActivationKind::ScaledTanh:
      y = tanh(beta * x);
      return alpha * beta * fma(-y, y, one);
    case ActivationKind::HardSigmoid:
      return keep(y == x * alpha + beta, splat(alpha));
    case ActivationKind::Elu:
      return x < 0 ? alpha * exponential(x).value() : one;
    case ActivationKind::Softsign:
      y = 1 / (magnitude(x) + 1);
      return y * y;
    case ActivationKind::Softplus:
      return sigmoid(x);
  }
  __builtin_unreachable();
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
