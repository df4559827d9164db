#pragma once

// The machine's vector, through GCC's and Clang's vector extensions. The build defines ONNXRNN_ISA,
// the namespace that keeps each instruction set's code apart, and the vector's size.

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__FMA__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "cpu/kernels/kernels.h"

#define ONNXRNN_INLINE [[gnu::always_inline]] inline

namespace onnxrnn::cpu::ONNXRNN_ISA {

inline constexpr int kVectorBytes = ONNXRNN_VECTOR_BYTES;
#if ONNXRNN_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  // NOLINTBEGIN(modernize-use-using): GCC drops these attributes from a dependent alias
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(Lanes * sizeof(T)), aligned(sizeof(T))));
  // NOLINTEND(modernize-use-using)
};

template <class T>
inline constexpr int kLanes = kVectorBytes / static_cast<int>(sizeof(T));
template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::Type;
template <class V>
using Scalar = std::remove_cvref_t<decltype(V{}[0])>;
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Mask = Vec<Integer<T>>;
template <class T>
using Bits = Vec<std::make_unsigned_t<Integer<T>>>;

// Calls body(0), ..., body(Count - 1) with constants, so that arrays of vectors stay in registers.
template <int Count, class Body>
ONNXRNN_INLINE void unroll(const Body& body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, Index>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}
// NOLINTNEXTLINE(bugprone-macro-parentheses): a parameter's name
#define ONNXRNN_EACH(index) [&](auto index) __attribute__((always_inline))
// The same as a loop, for a body that needs no constant. It compiles several times as fast.
// NOLINTBEGIN(bugprone-macro-parentheses): a variable's name
#define ONNXRNN_FOR(index, count) \
  _Pragma("GCC unroll 32") for (int index = 0; index < (count); ++index)
// NOLINTEND(bugprone-macro-parentheses)

ONNXRNN_INLINE int64_t least(int64_t a, int64_t b) {
  return a < b ? a : b;
}
ONNXRNN_INLINE int64_t divide_up(int64_t a, int64_t b) {
  return (a + b - 1) / b;
}

template <class To, class From>
ONNXRNN_INLINE To bits_as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
ONNXRNN_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T, int Lanes = kLanes<T>>
ONNXRNN_INLINE typename VectorOf<T, Lanes>::Type load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T, Lanes>::Unaligned*>(source);
}

template <class T, class V>
ONNXRNN_INLINE void store(T* target, V value) {
  *reinterpret_cast<typename VectorOf<T, sizeof(V) / sizeof(T)>::Unaligned*>(target) = value;
}

// Copies fewer than 2 * Piece elements in pieces of fixed size, which needs no call.
template <int Piece, class T>
ONNXRNN_INLINE void copy_few(T* target, const T* source, int64_t count) {
  if (count & Piece) {
    std::memcpy(target, source, Piece * sizeof(T));
    target += Piece;
    source += Piece;
  }
  if constexpr (Piece > 1) copy_few<Piece / 2>(target, source, count);
}

// True in the first `count` lanes.
template <class T>
ONNXRNN_INLINE Mask<T> first_lanes(int64_t count) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    return Mask<T>{Lane...} < static_cast<Integer<T>>(least(count, kLanes<T>));
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Zero outside the mask, even where the value is NaN.
template <class V>
ONNXRNN_INLINE V keep(Mask<Scalar<V>> mask, V value) {
  return bits_as<V>(mask & bits_as<Mask<Scalar<V>>>(value));
}

// a * b + c. The compiler's own contraction is off, so that every tile rounds alike.
template <class V>
ONNXRNN_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(Scalar<V>) == 4;
#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm512_fmadd_pd(a, b, c);
#elif defined(__FMA__) && ONNXRNN_VECTOR_BYTES == 32
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm256_fmadd_pd(a, b, c);
#elif defined(__aarch64__) && ONNXRNN_VECTOR_BYTES == 16
  if constexpr (kSingle) return vfmaq_f32(c, a, b);
  if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// Stops the compiler from loading a value again for each instruction that uses it.
template <class V>
ONNXRNN_INLINE void hold_in_register([[maybe_unused]] V& value) {
#if defined(__AVX512F__) || (defined(__AVX2__) && ONNXRNN_VECTOR_BYTES == 32)
  asm("" : "+v"(value));
#endif
}

// sum += a * b, in place: left alone, GCC moves sums between registers, and spills some.
template <class V>
ONNXRNN_INLINE void accumulate(V& sum, V a, V b) {
#if defined(__AVX512F__) || (defined(__FMA__) && ONNXRNN_VECTOR_BYTES == 32)
  V result = sum;
  if constexpr (sizeof(Scalar<V>) == 4) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  } else {
    asm("vfmadd231pd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  }
  sum = result;
#else
  sum = fma(a, b, sum);
#endif
}

inline constexpr int kLevel1 = 3;
inline constexpr int kLevel2 = 2;

// The address need not be valid.
template <int Bytes, int Level>
ONNXRNN_INLINE void prefetch(const void* address) {
  unroll<(Bytes + kCacheLine - 1) / kCacheLine>(ONNXRNN_EACH(line) {
    __builtin_prefetch(static_cast<const char*>(address) + line * kCacheLine, 0, Level);
  });
}

// Moves a pointer on, out of the optimiser's sight. Otherwise it derives all of a tile's pointers
// from one, with more offsets than there are registers.
template <class Item>
ONNXRNN_INLINE void advance(Item*& pointer, int64_t count) {
  pointer += count;
  asm("" : "+r"(pointer));
}

// Lane j of the result is lane Pick(j) of a and b laid end to end.
template <auto Pick, class V>
ONNXRNN_INLINE V shuffle(V a, V b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
    return __builtin_shuffle(a, b, Mask<Scalar<V>>{Pick(Lane)...});
#endif
  }(std::make_integer_sequence<int, kLanes<Scalar<V>>>{});
}

// Within each group of Group lanes, takes runs of Run lanes from a and b in turn: from the group's
// lower half when Half is 0, else from its upper half.
template <int Lanes, int Group, int Run, int Half>
constexpr int interleaved_lane(int lane) {
  const int run = lane % Group / Run;
  return run % 2 * Lanes + lane / Group * Group + Half * Group / 2 + run / 2 * Run + lane % Run;
}

template <int Group, int Run, int Half, class V>
ONNXRNN_INLINE V interleave(V a, V b) {
  return shuffle<interleaved_lane<kLanes<Scalar<V>>, Group, Run, Half>>(a, b);
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
