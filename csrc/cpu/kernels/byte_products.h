#pragma once

// Each instruction set's exact way to add four products of bytes to every 32-bit lane.
//
// Weights are any signed bytes. A row's terms are stored as the set wants them: `store` takes
// values in [-128, 127] + kOffset, and returns what the sums must start from.

#include "cpu/kernels/vector.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace onnxrnn::cpu::ONNXRNN_ISA {

using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;

ONNXRNN_INLINE void store_bytes(std::byte* target, Ints values) {
#if defined(__AVX2__) && ONNXRNN_VECTOR_BYTES == 32  // GCC narrows these one by one
  const auto wide = bits_as<__m256i>(values & 0xff);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storeu_si64(target, _mm_packus_epi16(halves, halves));
#else
  const auto bytes = __builtin_convertvector(values, VectorOf<int8_t, kLanes<float> >::Type);
  std::memcpy(target, &bytes, sizeof(bytes));
#endif
}

ONNXRNN_INLINE Words spread_quad(const std::byte* source) {
  uint32_t quad = 0;
  std::memcpy(&quad, source, sizeof(quad));
  return splat(quad);
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(ONNXRNN_EMULATED_VNNI)
#define ONNXRNN_VNNI
#endif

#if defined(__AVX2__) && !defined(ONNXRNN_VNNI) && \
    (ONNXRNN_VECTOR_BYTES == 32 || defined(__AVX512BW__))

// The instruction takes unsigned terms, and saturates each pair's sum at 16 bits. Magnitudes of at
// most 128 cannot. A negative term inverts the weight's bits, which unlike negation cannot
// overflow: |a| * ~w = a * w - |a|.
struct Terms {
  static constexpr int kOffset = 0;
  Words magnitudes;
  Words signs;

  ONNXRNN_INLINE static Ints store(std::byte* target, int64_t spare, Ints values) {
    store_bytes(target, values < 0 ? -values : values);
    store_bytes(target + spare, values < 0);
    return values < 0 ? -values : Ints{};
  }
  ONNXRNN_INLINE Terms(const std::byte* source, int64_t spare)
      : magnitudes(spread_quad(source)), signs(spread_quad(source + spare)) {}

  ONNXRNN_INLINE void add_to(Words& sum, Words weights) const {
    const auto ones = bits_as<Words>(splat(int16_t{1}));
    Words total = sum;
    Words pairs = weights ^ signs;
    // Left alone, GCC reorders a tile's sums, and spills them.
    asm("vpmaddubsw %1, %2, %1\n\tvpmaddwd %3, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(total), "+&v"(pairs)
        : "v"(magnitudes), "v"(ones));
    sum = total;
  }
};

#else

struct Terms {
#ifdef ONNXRNN_VNNI
  static constexpr int kOffset = 128;  // its terms are unsigned
#else
  static constexpr int kOffset = 0;
#endif
  Words quad;

  ONNXRNN_INLINE static Ints store(std::byte* target, int64_t /*spare*/, Ints values) {
    store_bytes(target, values);
    return Ints{};
  }
  ONNXRNN_INLINE Terms(const std::byte* source, int64_t /*spare*/) : quad(spread_quad(source)) {}

  ONNXRNN_INLINE void add_to(Words& sum, Words weights) const {
#if defined(__AVX512VNNI__)
    Words total = sum;  // GCC copies the intrinsic's sums between registers
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(quad), "v"(weights));
    sum = total;
#elif defined(__AVXVNNI__)
    Words total = sum;  // without the prefix, it would be AVX-512's instruction
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(quad), "x"(weights));
    sum = total;
#elif defined(ONNXRNN_EMULATED_VNNI)
    ONNXRNN_FOR (byte, 4) {
      sum +=
          (quad << (8 * byte) >> 24) * bits_as<Words>(bits_as<Ints>(weights << (8 * byte)) >> 24);
    }
#elif defined(__ARM_FEATURE_DOTPROD)
    sum = bits_as<Words>(
        vdotq_s32(bits_as<int32x4_t>(sum), bits_as<int8x16_t>(quad), bits_as<int8x16_t>(weights)));
#elif defined(__aarch64__)
    const auto a = bits_as<int8x16_t>(quad);
    const auto w = bits_as<int8x16_t>(weights);
    sum += bits_as<Words>(vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(w))),
                                     vpaddlq_s16(vmull_high_s8(a, w))));
#elif defined(__SSE2__) && ONNXRNN_VECTOR_BYTES == 16
    const auto widened = [](Words bytes, int shift) {
      return _mm_srai_epi16(_mm_slli_epi16(bits_as<__m128i>(bytes), shift), 8);
    };
    sum += bits_as<Words>(_mm_madd_epi16(widened(quad, 8), widened(weights, 8))) +
           bits_as<Words>(_mm_madd_epi16(widened(quad, 0), widened(weights, 0)));
#else
    ONNXRNN_FOR (byte, 4) {
      sum += bits_as<Words>((bits_as<Ints>(quad << (8 * byte)) >> 24) *
                            (bits_as<Ints>(weights << (8 * byte)) >> 24));
    }
#endif
  }
};

#endif

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
