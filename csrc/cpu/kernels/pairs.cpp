// The product on bfloat16 operands. Two neighbouring terms fill 32 bits, and one instruction adds
// both their products to a float. So these are the float tiles, on half the depth.
//
// Without AVX512-BF16 the two instructions are emulated, which only tests have a use for.

#include "cpu/kernels/dot.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {
namespace {

constexpr int kWidth = kLanes<float>;

ONNXRNN_INLINE void write_rounded(uint16_t* target, Vec<float> values) {
#ifdef __AVX512BF16__
  store(target, bits_as<Halves>(_mm512_cvtneps_pbh(values)));
#else
  BFloat16::write(target, values);
#endif
}

struct Pairs : Native<float> {
  ONNXRNN_INLINE static void add_product(Vec<float>& sum, Vec<float> a, Vec<float> b) {
#ifdef __AVX512BF16__
    Vec<float> total = sum;  // GCC copies the intrinsic's sums between registers
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    sum = total;
#else
    const auto term = [](Vec<float> pair, int shift) __attribute__((always_inline)) {
      return bits_as<Vec<float>>(bits_as<Bits<float>>(pair) << shift & 0xffff0000U);
    };
    sum = fma(term(a, 16), term(b, 16), fma(term(a, 0), term(b, 0), sum));
#endif
  }
};

// In a row as the caller keeps it, a pair may start at any term.
struct PairsInRow : Pairs {
  using Stored = uint16_t;
  ONNXRNN_INLINE static Vec<float> read(const uint16_t* source) {
    return bits_as<Vec<float>>(load(source));
  }
};

void round_rows(const Matrix<const float>& a, const Matrix<float>& target, int64_t rows,
                int64_t depth) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < depth; k += kWidth) {
      std::array<uint16_t, kWidth> halves;
      write_rounded(halves.data(),
                    read_some<Native<float>>(a.data + row * a.row + k, 1, depth - k));
      std::memcpy(target.data + row * target.row + k / 2, halves.data(), sizeof(halves));
    }
  }
}

void round_panels(float* panels, int64_t stride, int64_t count, int64_t depth) {
  for (; count > 0; --count, panels += stride) {
    const auto line = [&](int64_t k) __attribute__((always_inline)) {
      std::array<uint16_t, kWidth> halves;
      write_rounded(halves.data(), load(panels + k * kWidth));
      return read_widened(halves.data());
    };
    for (int64_t k = 0; k < depth; k += 2) {
      const Bits<float> second = k + 1 < depth ? line(k + 1) << 16 : Bits<float>{};
      store(panels + k / 2 * kWidth, bits_as<Vec<float>>(line(k) | second));
    }
  }
}

void multiply_pairs(const Product<float>& product) {
  Product<float> halved = product;
  halved.depth = divide_up(product.depth, 2);
  multiply<Pairs, kWidth>(halved);
}

}  // namespace

extern constinit const PairKernels kPairs{round_rows, round_panels, multiply_pairs,
                                          dot_elements<PairsInRow>};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
