#pragma once

// The product with unpacked weights, for calls too short to repay packing: dot products along the
// weights' rows, four rows at a time.

#include <array>

#include "cpu/kernels/multiply.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

inline constexpr int kDotRows = kRegisters == 32 ? 6 : 3;
template <class T>
inline constexpr int kDotUnits = kLanes<T> < 4 ? kLanes<T> : 4;

// Writes the sum of each vector's lanes.
template <class T>
ONNXRNN_INLINE void store_lane_sums(T* target, const std::array<Vec<T>, kDotUnits<T>>& sums) {
  const auto fold = []<int Run>(Vec<T> a, Vec<T> b) __attribute__((always_inline)) {
    return interleave<kDotUnits<T>, Run, 0>(a, b) + interleave<kDotUnits<T>, Run, 1>(a, b);
  };
  Vec<T> groups = fold.template operator()<1>(sums[0], sums[1]);
  if constexpr (kDotUnits<T> == 4) {
    groups = fold.template operator()<2>(groups, fold.template operator()<1>(sums[2], sums[3]));
  }
  using Group = typename VectorOf<T, kDotUnits<T>>::Type;
  const auto parts = bits_as<std::array<Group, kLanes<T> / kDotUnits<T>>>(groups);
  Group total = parts[0];
  unroll<kLanes<T> / kDotUnits<T> - 1>(ONNXRNN_EACH(part) { total += parts[part + 1]; });
  store(target, total);
}

template <class Element, int Rows, class T = typename Element::Value>
ONNXRNN_INLINE void dot_tile(const T* a, int64_t a_row,
                             const std::array<const typename Element::Stored*, kDotUnits<T>>& w,
                             const typename Element::Stored* ahead, int64_t depth, T* c,
                             int64_t c_row) {
  constexpr int kWidth = kLanes<T>;
  constexpr int kUnits = kDotUnits<T>;
  std::array<std::array<Vec<T>, kUnits>, Rows> sums{};
  const auto add_terms = [&](int64_t k, const auto& filter) __attribute__((always_inline)) {
    std::array<Vec<T>, Rows> values;
    unroll<Rows>(ONNXRNN_EACH(r) { values[r] = filter(load(a + r * a_row + k)); });
    unroll<kUnits>(ONNXRNN_EACH(u) {
      Vec<T> weight = filter(Element::read(w[u] + k));
      if constexpr (Rows > 1) hold_in_register(weight);
      unroll<Rows>(ONNXRNN_EACH(r) { sums[r][u] = fma(values[r], weight, sums[r][u]); });
    });
  };

  constexpr int kBytes = kUnits * kWidth * sizeof(*ahead);
  int64_t k = 0;
  for (; k + kWidth <= depth; k += kWidth) {
    unroll<(kBytes + kCacheLine - 1) / kCacheLine>(ONNXRNN_EACH(line) {
      __builtin_prefetch(ahead + k * kUnits + line * kCacheLine / sizeof(*ahead));
    });
    add_terms(k, [](Vec<T> value) __attribute__((always_inline)) { return value; });
  }
  if (k < depth) {  // the last vector overlaps the one before, so as not to read past the row
    const Mask<T> fresh = ~first_lanes<T>(k + kWidth - depth);
    add_terms(depth - kWidth,
              [&](Vec<T> value) __attribute__((always_inline)) { return keep(fresh, value); });
  }
  unroll<Rows>(ONNXRNN_EACH(r) { store_lane_sums<T>(c + r * c_row, sums[r]); });
}

template <class Element, class T = typename Element::Value>
void dot_elements(const DotProduct<T> product) {
  using Stored = typename Element::Stored;
  constexpr int kUnits = kDotUnits<T>;
  const auto* const weights = static_cast<const Stored*>(product.w.data);
  const EvenCut rows(product.rows, kDotRows);
  const int64_t groups = divide_up(product.units, kUnits);
  const int64_t step = product.last_first ? -kUnits : kUnits;
  int64_t unit = product.last_first ? (groups - 1) * kUnits : 0;

  for (int64_t left = groups; left > 0; --left, unit += step) {
    std::array<const Stored*, kUnits> w;
    // Spare units repeat the last one.
    unroll<kUnits>(
        ONNXRNN_EACH(u) { w[u] = weights + least(unit + u, product.units - 1) * product.w.row; });
    const Stored* const ahead = left > 1 ? w[0] + step * product.w.row : w[0];
    T* const c = product.c + unit / kLanes<T> * product.c_vector + unit % kLanes<T>;
    for (int64_t piece = 0; piece < rows.pieces; ++piece) {
      const int64_t row = rows.start(piece);
      unroll<kDotRows>(ONNXRNN_EACH(fewer) {
        if (rows.length(piece) != fewer + 1) return;
        dot_tile<Element, fewer + 1>(product.a + row * product.a_row, product.a_row, w, ahead,
                                     product.depth, c + row * product.c_row, product.c_row);
      });
    }
  }
}

template <class T>
void dot(const DotProduct<T>& product) {
  with_element<T>(product.w.type, [&]<class Element>(Element) { dot_elements<Element>(product); });
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
