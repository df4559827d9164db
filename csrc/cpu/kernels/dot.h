#pragma once

// The product with unpacked weights, for calls too short to repay packing: dot products along the
// weights' rows, four rows at a time.

#include <array>

#include "cpu/kernels/multiply.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

inline constexpr int kDotRows = kRegisters == 32 ? 6 : 3;
template <class T>
inline constexpr int kDotUnits = kLanes<T> < 4 ? kLanes<T> : 4;

// A vector read from here, n short of the middle, masks out its first n bytes.
inline constexpr auto kLastBytes = [] {
  std::array<int8_t, size_t{2} * kVectorBytes> bytes{};
  for (int byte = kVectorBytes; byte < 2 * kVectorBytes; ++byte) bytes[byte] = -1;
  return bytes;
}();

// A holds the arithmetic type, unless W's elements have a product of their own. Then it holds
// those.
template <class Element>
using LeftOf = std::conditional_t<HasOwnProduct<Element>, Element, Native<typename Element::Value>>;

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

// Runs Rows rows of the product, from `row` on, against Groups groups of W's rows, from `unit` on.
template <class Element, int Rows, int Groups, class T = typename Element::Value>
ONNXRNN_INLINE void dot_tile(const DotProduct<T>& product, int64_t row, int64_t unit,
                             int64_t ahead_by) {
  using Stored = typename Element::Stored;
  using Left = LeftOf<Element>;
  using Term = typename Left::Stored;
  constexpr int kWidth = kLanes<Term>;
  constexpr int kGroup = kDotUnits<T>;
  constexpr int kUnits = Groups * kGroup;
  std::array<const Term*, Rows> a;
  std::array<const Stored*, kUnits> w;
  unroll<Rows>(ONNXRNN_EACH(r) {
    a[r] = reinterpret_cast<const Term*>(product.a + (row + r) * product.a_row);
  });
  w[0] = static_cast<const Stored*>(product.w.data) + unit * product.w.row;
  unroll<kUnits - 1>(ONNXRNN_EACH(u) {  // spare units repeat the last one
    w[u + 1] = w[u] + (Groups > 1 || unit + u + 1 < product.units ? product.w.row : 0);
  });
  const Stored* ahead = w[0] + ahead_by * product.w.row;
  const auto move_on = [&](int64_t count) __attribute__((always_inline)) {
    unroll<Rows>(ONNXRNN_EACH(r) { advance(a[r], count); });
    unroll<kUnits>(ONNXRNN_EACH(u) { advance(w[u], count); });
  };

  std::array<std::array<std::array<Vec<T>, kGroup>, Groups>, Rows> sums{};
  const auto add_terms = [&](int vector, const auto& filter) __attribute__((always_inline)) {
    std::array<Vec<T>, Rows> values;
    unroll<Rows>(ONNXRNN_EACH(r) { values[r] = filter(Left::read(a[r] + vector * kWidth)); });
    unroll<kUnits>(ONNXRNN_EACH(u) {
      const Vec<T> weight = filter(Element::read(w[u] + vector * kWidth));
      unroll<Rows>(ONNXRNN_EACH(r) {
        add_product<Element>(sums[r][u / kGroup][u % kGroup], values[r], weight);
      });
    });
  };
  const auto whole = [](Vec<T> value) __attribute__((always_inline)) { return value; };

  for (int64_t left = product.depth / (2 * kWidth); left > 0; --left) {
    prefetch<sizeof(Stored) * 2 * kUnits * kWidth, kLevel1>(ahead);
    advance(ahead, 2 * kUnits * kWidth);
    add_terms(0, whole);
    add_terms(1, whole);
    move_on(2 * kWidth);
  }
  if ((product.depth & kWidth) != 0) {
    add_terms(0, whole);
    move_on(kWidth);
  }
  if (const int64_t seen = -product.depth & (kWidth - 1); seen != 0) {
    // The last vector overlaps the one before, so as not to read past the row.
    move_on(-seen);
    const auto unseen = bits_as<Mask<T>>(load(kLastBytes.data() + (kWidth - seen) * sizeof(Term)));
    add_terms(0, [&](Vec<T> value) __attribute__((always_inline)) { return keep(unseen, value); });
  }

  unroll<Groups>(ONNXRNN_EACH(group) {
    const uint64_t first = unit + group * kGroup;
    T* const c = product.c + first / kLanes<T> * product.c_vector + first % kLanes<T>;
    unroll<Rows>(
        ONNXRNN_EACH(r) { store_lane_sums<T>(c + (row + r) * product.c_row, sums[r][group]); });
  });
}

// Runs Rows rows against W's rows [begin, end).
template <class Element, int Rows, class T = typename Element::Value>
[[gnu::noinline]] void dot_strip(const DotProduct<T>& shared, int64_t row, int64_t begin,
                                 int64_t end, int64_t ahead_by) {
  const DotProduct<T> product = shared;
  // One row needs two groups to have enough sums in flight.
  constexpr int kGroups = Rows == 1 ? 2 : 1;
  constexpr int kUnits = kGroups * kDotUnits<T>;
  const int64_t tiles = kGroups == 1 ? divide_up(end - begin, kUnits) : (end - begin) / kUnits;
  const int64_t step = product.last_first ? -kUnits : kUnits;
  int64_t unit = product.last_first ? begin + (tiles - 1) * kUnits : begin;
  for (int64_t left = tiles; left > 0; --left, unit += step) {
    dot_tile<Element, Rows, kGroups>(product, row, unit, ahead_by * step / kDotUnits<T>);
  }
  if constexpr (kGroups > 1) {
    for (unit = begin + tiles * kUnits; unit < end; unit += kDotUnits<T>) {
      dot_tile<Element, Rows, 1>(product, row, unit, 0);
    }
  }
}

template <class Element, class T = typename Element::Value>
void dot_elements(const DotProduct<T>& product) {
  constexpr int64_t kStripBytes = 6144;  // of W, kept in L1 for all the rows
  constexpr int kGrain = 2 * kDotUnits<T>;
  const EvenCut rows(product.rows, kDotRows);
  const int64_t grain_bytes = kGrain * product.depth * sizeof(typename Element::Stored);
  const int64_t units =
      rows.pieces == 1 ? product.units : divide_up(kStripBytes, grain_bytes) * kGrain;
  const int64_t strips = rows.pieces == 1 ? 1 : divide_up(product.units, units);
  for (int64_t turn = 0; turn < strips; ++turn) {
    const int64_t begin = (product.last_first ? strips - 1 - turn : turn) * units;
    for (int64_t piece = 0; piece < rows.pieces; ++piece) {
      unroll<kDotRows>(ONNXRNN_EACH(fewer) {
        if (rows.length(piece) != fewer + 1) return;
        dot_strip<Element, fewer + 1>(product, rows.start(piece), begin,
                                      least(begin + units, product.units),
                                      rows.pieces == 1 ? kDotUnits<T> : units);
      });
    }
  }
}

template <class T>
void dot(const DotProduct<T>& product) {
  with_element<T>(product.w.type, [&]<class Element>(Element) { dot_elements<Element>(product); });
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
