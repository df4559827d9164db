#pragma once

// The functions that step programs need beyond those of the cells. Each has C's results for zeros,
// infinities and NaN. Doubles are seldom hot, so most of theirs come from the C library.

#include <numbers>

#include "cpu/kernels/maths.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace onnxrnn::cpu::ONNXRNN_ISA {

template <class V>
inline constexpr bool kIsWide = sizeof(Scalar<V>) == 8;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();

template <class V, class Function, class... Others>
ONNXRNN_INLINE V by_lane(const Function& function, V x, Others... others) {
  for (int lane = 0; lane < kLanes<Scalar<V>>; ++lane) {
    x[lane] = static_cast<Scalar<V>>(function(x[lane], others[lane]...));
  }
  return x;
}

template <class V>
ONNXRNN_INLINE auto is_nan(V x) {
  return x != x;  // NOLINT(misc-redundant-expression)
}

template <class V>
ONNXRNN_INLINE auto has_sign(V x) {
  return bits_as<Mask<Scalar<V>>>(x) < 0;
}

template <class V>
ONNXRNN_INLINE V with_sign(V size, V sign) {
  using M = Mask<Scalar<V>>;
  return bits_as<V>(bits_as<M>(magnitude(size)) |
                    (bits_as<M>(sign) & bits_as<M>(splat(Scalar<V>{-0.0}))));
}

template <class V>
ONNXRNN_INLINE V larger(V a, V b) {
  return is_nan(a) ? a : (a > b ? a : b);
}

template <class V>
ONNXRNN_INLINE V smaller(V a, V b) {
  return is_nan(a) ? a : (a < b ? a : b);
}

// Ties go to the even integer.
template <class V>
ONNXRNN_INLINE V nearest(V x) {
  constexpr auto kWhole = Scalar<V>(1LL << (std::numeric_limits<Scalar<V>>::digits - 1));
  return magnitude(x) < kWhole ? with_sign((magnitude(x) + kWhole) - kWhole, x) : x;
}

template <class V>
ONNXRNN_INLINE V round_down(V x) {
  const V whole = nearest(x);
  return whole > x ? whole - 1 : whole;
}

template <class V>
ONNXRNN_INLINE V square_root(V x) {
#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  if constexpr (!kIsWide<V>) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX__) && ONNXRNN_VECTOR_BYTES == 32
  if constexpr (!kIsWide<V>) return _mm256_sqrt_ps(x);
#elif defined(__SSE2__) && ONNXRNN_VECTOR_BYTES == 16
  if constexpr (!kIsWide<V>) return _mm_sqrt_ps(x);
#elif defined(__aarch64__) && ONNXRNN_VECTOR_BYTES == 16
  if constexpr (!kIsWide<V>) return vsqrtq_f32(x);
#endif
  return by_lane([](double a) { return __builtin_sqrt(a); }, x);
}

// The cells' exponential overflows a little early.
template <class V>
ONNXRNN_INLINE V exp(V x) {
  const auto is_high = x > 80;
  const V power = exponential(is_high ? x - 1 : x).value();
  return is_high ? power * std::numbers::e_v<Scalar<V>> : power;
}

template <class V>
ONNXRNN_INLINE V exp_minus_one(V x) {
  return x > 40 ? exp(x) : exponential(x).minus_one();
}

// The coefficients of atanh(s) / s in s^2, or with alternating signs those of atan(s) / s.
template <size_t Terms>
constexpr std::array<float, Terms> odd_reciprocals(float sign) {
  std::array<float, Terms> series{};
  for (size_t i = 0; i < Terms; ++i)
    series[i] = (i % 2 == 1 ? sign : 1) / static_cast<float>(2 * i + 1);
  return series;
}

template <class V>
ONNXRNN_INLINE V log(V x) {
  if constexpr (kIsWide<V>) {
    return by_lane([](double a) { return __builtin_log(a); }, x);
  } else {
    // x = m * 2^n with m between the roots of 1/2 and 2, and log(m) = 2 atanh(s).
    constexpr auto kSeries = odd_reciprocals<5>(1);
    const auto bits = bits_as<Bits<float>>(x);
    const auto n = bits_as<Mask<float>>(bits - bits_as<uint32_t>(0.70710678F)) >> 23;
    const V m = bits_as<V>(bits - (bits_as<Bits<float>>(n) << 23));
    const V s = (m - 1) / (m + 1);
    const V usual = fma(__builtin_convertvector(n, V), splat(std::numbers::ln2_v<float>),
                        (s + s) * polynomial(s * s, kSeries));
    const V unusual = x == 0 ? splat(-kInfinity) : (x < 0 ? splat(kNotANumber) : x);
    return ((x > 0) & (x < kInfinity)) ? usual : unusual;
  }
}

// The quotient undoes the rounding of 1 + x.
template <class V>
ONNXRNN_INLINE V log_of_one_plus(V x) {
  const V sum = x + 1;
  return ((sum == 1) | (x == Scalar<V>{kInfinity})) ? x : log(sum) * (x / (sum - 1));
}

template <class V>
ONNXRNN_INLINE V power(V x, V y) {
  if constexpr (kIsWide<V>) {
    return by_lane([](double a, double b) { return __builtin_pow(a, b); }, x, y);
  } else {
    const V size = (magnitude(x) == 1) & ~is_nan(y) ? splat(1.0F) : exp(y * log(magnitude(x)));
    const auto is_whole = nearest(y) == y;
    const auto is_odd = is_whole & (nearest(y * 0.5F) != y * 0.5F);
    const V real = has_sign(x) & is_odd ? -size : size;
    const V result = (x < 0) & (x > -kInfinity) & ~is_whole ? splat(kNotANumber) : real;
    return ((y == 0) | (x == 1)) ? splat(1.0F) : result;
  }
}

// sin(x + Quarters * pi / 2)
template <int Quarters, class V>
ONNXRNN_INLINE V sine(V x) {
  if constexpr (!kIsWide<V>) {
    // Up to here the multiples of the first three parts of pi / 2 are exact.
    const auto is_far = bits_as<std::array<uint64_t, sizeof(V) / 8>>(magnitude(x) > 6000);
    uint64_t any_far = 0;
    for (const uint64_t lanes : is_far) any_far |= lanes;
    if (any_far == 0) [[likely]] {
      constexpr float kRounder = 0x1.8p23F;
      const V rounded = fma(x, splat(2 * std::numbers::inv_pi_v<float>), splat(kRounder));
      V r = x;
      for (const float part : {0x1.92p0F, 0x1.fb4p-12F, 0x1.444p-24F, 0x1.68c234p-39F}) {
        r = fma(rounded - kRounder, splat(-part), r);
      }
      constexpr std::array kSine{1.0F, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880};
      constexpr std::array kCosine{1.0F,        -1.0F / 2,    1.0F / 24,
                                   -1.0F / 720, 1.0F / 40320, -1.0F / 3628800};
      const Bits<float> quarter = bits_as<Bits<float>>(rounded) + Quarters;
      const V size = (quarter & 1) == 0 ? r * polynomial(r * r, kSine) : polynomial(r * r, kCosine);
      return (quarter & 2) == 0 ? size : -size;
    }
  }
  return by_lane([](double a) { return Quarters == 0 ? __builtin_sin(a) : __builtin_cos(a); }, x);
}

template <class V>
ONNXRNN_INLINE V angle(V y, V x) {
  if constexpr (kIsWide<V>) {
    return by_lane([](double a, double b) { return __builtin_atan2(a, b); }, y, x);
  } else {
    constexpr float kPi = std::numbers::pi_v<float>;
    constexpr auto kSeries = odd_reciprocals<9>(-1);
    const V low = smaller(magnitude(x), magnitude(y));
    const V high = larger(magnitude(x), magnitude(y));
    const V ratio = low == high ? keep(low > 0, splat(1.0F)) : low / high;
    const auto is_steep = ratio > 0.41421357F;  // tan(pi / 8)
    const V t = is_steep ? (ratio - 1) / (ratio + 1) : ratio;
    V result = fma(t, polynomial(t * t, kSeries), keep(is_steep, splat(kPi / 4)));
    result = magnitude(y) > magnitude(x) ? kPi / 2 - result : result;
    return with_sign(has_sign(x) ? kPi - result : result, y);
  }
}

template <class V>
ONNXRNN_INLINE V error_function(V x) {
  if constexpr (kIsWide<V>) {
    return by_lane([](double a) { return __builtin_erf(a); }, x);
  } else {
    constexpr auto kTaylor = [] {
      std::array<float, 10> series{};
      double factor = 2 * std::numbers::inv_sqrtpi;
      for (int i = 0; i < 10; factor /= -++i) series[i] = static_cast<float>(factor / (2 * i + 1));
      return series;
    }();
    // Formula 7.1.26 of Abramowitz and Stegun, whose error is 1.5e-7.
    constexpr std::array kTail{0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F,
                               1.061405429F};
    const V t = 1 / fma(magnitude(x), splat(0.3275911F), splat(1.0F));
    const V far = 1 - t * polynomial(t, kTail) * exponential(-x * x).value();
    return magnitude(x) < 1 ? x * polynomial(x * x, kTaylor) : with_sign(far, x);
  }
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
