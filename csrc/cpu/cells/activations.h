#pragma once

// ONNX's eleven activations and their derivatives.

#include <limits>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/maths.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// The two that cells have by default, which are compiled into each gate.
template <ActivationKind Kind, class V>
ONNXRNN_INLINE V activate_usual(V x) {
  static_assert(Kind == ActivationKind::Sigmoid || Kind == ActivationKind::Tanh);
  if constexpr (Kind == ActivationKind::Sigmoid) {
    return sigmoid(x);
  } else {
    return tanh(x);
  }
}

// Their derivative where their value is y.
template <ActivationKind Kind, class V>
ONNXRNN_INLINE V usual_slope(V y) {
  return Kind == ActivationKind::Sigmoid ? y * (1 - y) : fma(-y, y, splat(Scalar<V>{1}));
}

// Those that take an exponential. All gates call one copy: beside their work a call costs little,
// and inlined into each gate they would take several times as long to compile as the cells do.
template <class T>
[[gnu::noinline]] Vec<T> activate_exponential(const Function<T>& function, Vec<T> x) {
  switch (function.kind) {
    case ActivationKind::Sigmoid:
      return sigmoid(x);
    case ActivationKind::Tanh:
      return tanh(x);
    case ActivationKind::ScaledTanh:
      return function.alpha * tanh(function.beta * x);
    case ActivationKind::Elu:
      return x < 0 ? function.alpha * exponential(x).minus_one() : x;
    case ActivationKind::Softplus:
      return softplus(x);
    default:
      __builtin_trap();
  }
}

template <class T>
ONNXRNN_INLINE Vec<T> activate(const Function<T>& function, Vec<T> x) {
  constexpr T kLargest = std::numeric_limits<T>::max() / 4;
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case ActivationKind::Relu:
      return at_least(x, 0);
    case ActivationKind::Affine:
      return fma(x, splat(alpha), splat(beta));
    case ActivationKind::LeakyRelu:
      return x < 0 ? x * alpha : x;
    case ActivationKind::ThresholdedRelu:
      return keep(~(x < alpha), x);
    case ActivationKind::HardSigmoid:
      return clamp(x * alpha + beta, 0, 1);
    case ActivationKind::Softsign:
      x = clamp(x, -kLargest, kLargest);  // so that infinity gives 1
      return x / (magnitude(x) + 1);
    default:
      return activate_exponential(function, x);
  }
}

template <class T>
[[gnu::noinline]] Vec<T> exponential_slope(const Function<T>& function, Vec<T> x, Vec<T> y) {
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case ActivationKind::Sigmoid:
      return usual_slope<ActivationKind::Sigmoid>(y);
    case ActivationKind::Tanh:
      return usual_slope<ActivationKind::Tanh>(y);
    case ActivationKind::ScaledTanh:
      return alpha * beta * usual_slope<ActivationKind::Tanh>(tanh(beta * x));
    case ActivationKind::Elu:
      return x < 0 ? alpha * exponential(x).value() : splat(T{1});
    case ActivationKind::Softplus:
      return sigmoid(x);
    default:
      __builtin_trap();
  }
}

// The derivative at x, where the function's value is y. At a corner it is the portable path's.
template <class T>
ONNXRNN_INLINE Vec<T> slope(const Function<T>& function, Vec<T> x, Vec<T> y) {
  const Vec<T> one = splat(T{1});
  const T alpha = function.alpha;
  const T beta = function.beta;
  switch (function.kind) {
    case ActivationKind::Relu:
      return keep(~(x <= 0), one);
    case ActivationKind::Affine:
      return splat(alpha);
    case ActivationKind::LeakyRelu:
      return x < 0 ? splat(alpha) : one;
    case ActivationKind::ThresholdedRelu:
      return keep(~(x < alpha), one);
    case ActivationKind::HardSigmoid:
      return keep(y == x * alpha + beta, splat(alpha));
    case ActivationKind::Softsign:
      y = 1 / (magnitude(x) + 1);
      return y * y;
    default:
      return exponential_slope(function, x, y);
  }
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
