// Probes of what one core can do, with the kernels' own vectors. limits.py compiles this.

#include <array>

#include "cpu/kernels/byte_products.h"

namespace {

using namespace onnxrnn::cpu::probe;
constexpr int kChains = 12;  // enough independent sums to fill every FMA pipe

ONNXRNN_INLINE float total(const std::array<Vec<float>, kChains>& sums) {
  Vec<float> sum{};
  unroll<kChains>(ONNXRNN_EACH(i) { sum += sums[i]; });
  return sum[0];
}

}  // namespace

// Does `count` multiply-adds on single floats.
extern "C" float multiply_add(int64_t count, float factor) {
  std::array<Vec<float>, kChains> sums;
  unroll<kChains>(ONNXRNN_EACH(i) { sums[i] = splat(factor + static_cast<float>(i)); });
  const Vec<float> scale = splat(factor);
  for (int64_t left = count / kChains / kLanes<float>; left > 0; --left) {
    unroll<kChains>(ONNXRNN_EACH(i) { accumulate(sums[i], scale, scale); });
  }
  return total(sums);
}

// Does `count` exact multiply-adds on bytes, as the int8 kernels do.
extern "C" uint32_t multiply_add_bytes(int64_t count, const std::byte* bytes) {
  std::array<Words, kChains> sums{};
  const Terms terms(bytes, 4);
  for (int64_t left = count / kChains / kVectorBytes; left > 0; --left) {
    // Each sum stands for the weights of another, so that every product is made anew.
    unroll<kChains>(ONNXRNN_EACH(i) { terms.add_to(sums[i], sums[(i + 1) % kChains]); });
  }
  Words sum{};
  unroll<kChains>(ONNXRNN_EACH(i) { sum += sums[i]; });
  return sum[0];
}

// Reads `count` floats `passes` times, forth and back in runs, as the kernels read R.
extern "C" float read_floats(const float* data, int64_t count, int64_t passes) {
  constexpr int64_t kGroup = int64_t{kChains} * kLanes<float>;
  constexpr int64_t kRun = 64 * kGroup;
  std::array<Vec<float>, kChains> sums{};
  const int64_t runs = divide_up(count, kRun);
  for (int64_t pass = 0; pass < passes; ++pass) {
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t begin = (pass % 2 == 0 ? turn : runs - 1 - turn) * kRun;
      for (int64_t at = begin; at + kGroup <= least(begin + kRun, count); at += kGroup) {
        unroll<kChains>(ONNXRNN_EACH(i) { sums[i] += load(data + at + i * kLanes<float>); });
      }
    }
  }
  return total(sums);
}
