#pragma once

// Elementary functions on vectors, accurate to a few units in the last place. NaN passes through.

#include <array>
#include <limits>

#include "cpu/kernels/vector.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// Each gives x where x is NaN. The bound comes first, as x86's own minimum and maximum want it.
template <class V>
ONNXRNN_INLINE V at_most(V x, Scalar<V> bound) {
  V limit = splat(bound);
  hold_in_register(limit);  // GCC finds the single instruction only for a bound it cannot see
  return limit < x ? limit : x;
}

template <class V>
ONNXRNN_INLINE V at_least(V x, Scalar<V> bound) {
  V limit = splat(bound);
  hold_in_register(limit);
  return limit > x ? limit : x;
}

template <class V>
ONNXRNN_INLINE V clamp(V x, Scalar<V> low, Scalar<V> high) {
  return at_most(at_least(x, low), high);
}

template <class V>
ONNXRNN_INLINE V magnitude(V x) {
  return keep(~bits_as<Mask<Scalar<V>>>(splat(Scalar<V>{-0.0})), x);
}

// The constant term comes first. Horner's rule runs on pairs of terms, which halves its latency.
template <class T, size_t Terms>
ONNXRNN_INLINE Vec<T> polynomial(Vec<T> x, const std::array<T, Terms>& coefficients) {
  constexpr int kPairs = (Terms + 1) / 2;
  const auto pair = [&](size_t index) __attribute__((always_inline)) {
    const Vec<T> even = splat(coefficients[2 * index]);
    return 2 * index + 1 < Terms ? fma(x, splat(coefficients[2 * index + 1]), even) : even;
  };
  Vec<T> sum = pair(kPairs - 1);
  unroll<kPairs - 1>(ONNXRNN_EACH(i) { sum = fma(sum, x * x, pair(kPairs - 2 - i)); });
  return sum;
}

template <class T>
struct ExpConstants;

// kSeries is (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2. At kLowest the power of two becomes 0, and
// at kHighest infinite. kLn2High has few enough bits for its product with an exponent to be exact.
template <>
struct ExpConstants<float> {
  static constexpr float kLowest = -88.0F;
  static constexpr float kHighest = 88.7F;
  static constexpr float kLn2High = 0x1.62e4p-1F;
  static constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  // A minimax fit: the relative error of e^r - 1 is 1.3e-8.
  static constexpr std::array kSeries{0.49999997F, 0.16666543F, 0.0416672F, 0.00836658F,
                                      0.001388251F};
};

template <>
struct ExpConstants<double> {
  static constexpr double kLowest = -709.0;
  static constexpr double kHighest = 709.7;
  static constexpr double kLn2High = 0x1.62e42feep-1;
  static constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
  static constexpr auto kSeries = [] {
    std::array<double, 12> taylor{0.5};
    for (int i = 1; i < 12; ++i) taylor[i] = taylor[i - 1] / (i + 2);
    return taylor;
  }();
};

// e^x = scale * (1 + fraction), which gives e^x - 1 without cancellation near 0.
template <class V>
struct Exponential {
  V scale;
  V fraction;

  // x lies between kLowest and kHighest.
  ONNXRNN_INLINE explicit Exponential(V x) {
    using T = Scalar<V>;
    using Constants = ExpConstants<T>;
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    // Adding this rounds to an integer and leaves the biased exponent in the lowest bits.
    constexpr T kRounder = T(3LL << (kMantissa - 1)) + (std::numeric_limits<T>::max_exponent - 1);
    const V rounded = fma(x, splat(T(1.4426950408889634)), splat(kRounder));
    const V n = rounded - kRounder;
    const V r = fma(n, splat(-Constants::kLn2Low), fma(n, splat(-Constants::kLn2High), x));
    scale = bits_as<V>(bits_as<Bits<T>>(rounded) << kMantissa);
    fraction = fma(polynomial(r, Constants::kSeries), r * r, r);
  }

  ONNXRNN_INLINE V value() const { return scale * (fraction + 1); }
  ONNXRNN_INLINE V minus_one() const { return fma(scale, fraction, scale - 1); }
};

template <class V>
ONNXRNN_INLINE Exponential<V> exponential(V x) {
  using Constants = ExpConstants<Scalar<V>>;
  return Exponential<V>(clamp(x, Constants::kLowest, Constants::kHighest));
}

template <class V>
ONNXRNN_INLINE V sigmoid(V x) {
  const Exponential<V> e = exponential(-x);
  return 1 / fma(e.scale, e.fraction + 1, splat(Scalar<V>{1}));
}

template <class V>
ONNXRNN_INLINE V tanh(V x) {
  const V e = Exponential<V>(clamp(x + x, -40, 40)).minus_one();
  return e / (e + 2);
}

template <class V>
ONNXRNN_INLINE V softplus(V x) {
  using T = Scalar<V>;
  // log(1 + e) = 2 atanh(s), and s is at most 1/3.
  constexpr auto kSeries = [] {
    std::array<T, sizeof(T) == 4 ? 7 : 16> odd_reciprocals{};
    for (size_t i = 0; i < odd_reciprocals.size(); ++i) odd_reciprocals[i] = T(2) / T(2 * i + 1);
    return odd_reciprocals;
  }();
  const V e = exponential(-magnitude(x)).value();
  const V s = e / (e + 2);
  return fma(s, polynomial(s * s, kSeries), at_least(x, 0));
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
