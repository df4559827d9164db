#pragma once

// Reading and writing the caller's element types as vectors of the arithmetic type.

#include <array>

#include "cpu/kernels/kernels.h"
#include "cpu/kernels/vector.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

using Halves = VectorOf<uint16_t, kLanes<float>>::Type;
// AVX-512's unmasked conversions draw a false warning from GCC 12.
inline constexpr uint16_t kAllLanes = 0xffff;

template <class T>
struct Native {
  using Stored = T;
  using Value = T;
  ONNXRNN_INLINE static Vec<T> read(const T* source) { return load(source); }
  ONNXRNN_INLINE static void write(T* target, Vec<T> value) { store(target, value); }
};

ONNXRNN_INLINE Bits<float> read_widened(const uint16_t* source) {
  const Halves halves = load<uint16_t, kLanes<float>>(source);
  // GCC splits the generic conversion in two.
#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  return bits_as<Bits<float>>(_mm512_maskz_cvtepu16_epi32(kAllLanes, bits_as<__m256i>(halves)));
#elif defined(__AVX2__) && ONNXRNN_VECTOR_BYTES == 32
  return bits_as<Bits<float>>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#elif defined(__aarch64__) && ONNXRNN_VECTOR_BYTES == 16
  return vmovl_u16(halves);
#elif defined(__SSE2__) && ONNXRNN_VECTOR_BYTES == 16
  return bits_as<Bits<float>>(
      _mm_unpacklo_epi16(_mm_cvtsi64_si128(bits_as<int64_t>(halves)), _mm_setzero_si128()));
#else
  return __builtin_convertvector(halves, Bits<float>);
#endif
}

struct BFloat16 {
  using Stored = uint16_t;
  using Value = float;

  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    return bits_as<Vec<float>>(read_widened(source) << 16);
  }

  ONNXRNN_INLINE static void write(uint16_t* target, Vec<float> value) {
    const auto bits = bits_as<Bits<float>>(value);
    const Bits<float> nearest_even = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
    const auto is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    store(target, __builtin_convertvector(is_nan ? splat(0x7fc0U) : nearest_even, Halves));
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Value = float;

#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(load<uint16_t, 16>(source)));
  }
  ONNXRNN_INLINE static void write(uint16_t* target, Vec<float> value) {
    store(target,
          bits_as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT)));
  }
#elif defined(__F16C__) && ONNXRNN_VECTOR_BYTES == 32
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    return _mm256_cvtph_ps(bits_as<__m128i>(load<uint16_t, 8>(source)));
  }
  ONNXRNN_INLINE static void write(uint16_t* target, Vec<float> value) {
    store(target, bits_as<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
  }
#elif defined(__aarch64__) && ONNXRNN_VECTOR_BYTES == 16
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
  }
  ONNXRNN_INLINE static void write(uint16_t* target, Vec<float> value) {
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }
#else
  static constexpr uint32_t kRebias = (127U - 15U) << 23;

  // Subnormals go through normal floats, as the kernels run with denormals flushed.
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    const Bits<float> bits = read_widened(source);
    const Bits<float> magnitude = bits & 0x7fffU;
    const Bits<float> normal = (magnitude << 13) + kRebias;
    const Vec<float> subnormal =
        __builtin_convertvector(bits_as<Mask<float>>(magnitude), Vec<float>) * 0x1p-24F;
    Bits<float> result = magnitude < 0x400U ? bits_as<Bits<float>>(subnormal) : normal;
    result = magnitude >= 0x7c00U ? normal + kRebias : result;
    return bits_as<Vec<float>>(result | ((bits & 0x8000U) << 16));
  }

  ONNXRNN_INLINE static void write(uint16_t* target, Vec<float> value) {
    const auto bits = bits_as<Bits<float>>(value);
    const Bits<float> magnitude = bits & 0x7fffffffU;
    const Bits<float> normal = (magnitude - kRebias + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    // Floats near 0.5 are spaced as float16's subnormals are, so the sum does the rounding.
    const Bits<float> subnormal =
        bits_as<Bits<float>>(bits_as<Vec<float>>(magnitude) + 0.5F) - bits_as<uint32_t>(0.5F);
    Bits<float> result = magnitude < bits_as<uint32_t>(0x1p-14F) ? subnormal : normal;
    result = magnitude >= bits_as<uint32_t>(0x1p16F) ? splat(0x7c00U) : result;
    result = magnitude > 0x7f800000U ? splat(0x7e00U) : result;
    store(target, __builtin_convertvector(result | ((bits >> 16) & 0x8000U), Halves));
  }
#endif
};

#if defined(__x86_64__) && ONNXRNN_VECTOR_BYTES == 16
// For the baseline set, on a processor that has F16C.
struct Float16ByF16c : Float16 {
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    Vec<float> result;
    asm("vcvtph2ps %1, %0"
        : "=x"(result)
        : "m"(*reinterpret_cast<const VectorOf<uint16_t, 4>::Unaligned*>(source)));
    return result;
  }
};
#endif

// Reads `count` elements that lie `stride` apart; the other lanes are zero.
template <class Element>
ONNXRNN_INLINE auto read_some(const typename Element::Stored* source, int64_t stride,
                              int64_t count) {
  constexpr int kCount = kLanes<typename Element::Value>;
  if (stride == 1 && count >= kCount) [[likely]] {
    return Element::read(source);
  }
#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<Element, Native<float>>) {
    if (stride == 1) return Vec<float>(_mm512_maskz_loadu_ps((1U << count) - 1, source));
  }
#elif defined(__AVX2__) && ONNXRNN_VECTOR_BYTES == 32
  if constexpr (std::is_same_v<Element, Native<float>>) {
    const auto mask = bits_as<__m256i>(first_lanes<float>(count));
    if (stride == 1) return Vec<float>(_mm256_maskload_ps(source, mask));
  }
#endif
  std::array<typename Element::Stored, kCount> elements{};
  if (stride == 1) {
    copy_few<kCount / 2>(elements.data(), source, count);
  } else {
    for (int64_t i = 0; i < least(count, kCount); ++i) elements[i] = source[i * stride];
  }
  return Element::read(elements.data());
}

template <class Element>
ONNXRNN_INLINE void write_some(typename Element::Stored* target, Vec<typename Element::Value> value,
                               int64_t count) {
  constexpr int kCount = kLanes<typename Element::Value>;
  if (count >= kCount) [[likely]] {
    Element::write(target, value);
    return;
  }
#if defined(__AVX512F__) && ONNXRNN_VECTOR_BYTES == 64
  if constexpr (std::is_same_v<Element, Native<float>>) {
    return _mm512_mask_storeu_ps(target, (1U << count) - 1, value);
  }
#endif
  std::array<typename Element::Stored, kCount> elements{};
  Element::write(elements.data(), value);
  copy_few<kCount / 2>(target, elements.data(), count);
}

// Calls body with the element class for `type`.
template <class T, class Body>
ONNXRNN_INLINE void with_element(ElementType type, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (type == ElementType::Float16) return body(Float16{});
    if (type == ElementType::BFloat16) return body(BFloat16{});
  }
  if (type != kElementTypeOf<T>) __builtin_trap();  // rather than misread it
  body(Native<T>{});
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
