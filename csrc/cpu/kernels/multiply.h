#pragma once

// The product with packed weights. Each element of C is summed in the same order by every tile, so
// the result does not depend on how rows and columns are shared out.

#include <array>

#include "cpu/kernels/elements.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

inline constexpr int kTileRows = 6;
inline constexpr int kMaxTileVectors = 8;
// How many vectors wide a tile of 1 to 6 rows is.
inline constexpr std::array<int, kTileRows> kTileVectors =
    kRegisters == 32 ? std::array{8, 8, 8, 6, 4, 4} : std::array{8, 4, 4, 3, 2, 2};
// Deeper products go in passes, so that a tile's panels stay in L1 and A in L2.
inline constexpr int64_t kMaxTileDepth = 320;

// The product's `rows` and `last_first` play no part here. `ahead` is a panel to prefetch.
template <class T, int Rows, int Vectors>
void multiply_tile(const Product<T>& tile, const T* ahead) {
  constexpr int kWidth = kLanes<T>;
  std::array<std::array<Vec<T>, Vectors>, Rows> sums{};
  const T* a = tile.a;
  const T* b = tile.b;
  const int64_t a_row = tile.a_row;
  const int64_t b_panel = tile.b_panel;

  const auto add_term = [&](int k) __attribute__((always_inline)) {
    // Hold the shorter side in registers and stream the other past it.
    if constexpr (Vectors <= Rows) {
      std::array<Vec<T>, Vectors> weights;
      unroll<Vectors>(ONNXRNN_EACH(v) { weights[v] = load(b + v * b_panel + k * kWidth); });
      unroll<Rows>(ONNXRNN_EACH(r) {
        const Vec<T> value = splat(a[r * a_row + k]);
        unroll<Vectors>(ONNXRNN_EACH(v) { sums[r][v] = fma(value, weights[v], sums[r][v]); });
      });
    } else {
      std::array<Vec<T>, Rows> values;
      unroll<Rows>(ONNXRNN_EACH(r) { values[r] = splat(a[r * a_row + k]); });
      unroll<Vectors>(ONNXRNN_EACH(v) {
        Vec<T> weight = load(b + v * b_panel + k * kWidth);
        if constexpr (Rows > 1) hold_in_register(weight);
        unroll<Rows>(ONNXRNN_EACH(r) { sums[r][v] = fma(values[r], weight, sums[r][v]); });
      });
    }
  };

  constexpr int kUnroll = kVectorBytes == 16 ? 4 : 2;
  for (int64_t left = tile.depth / kUnroll; left > 0; --left) {
    if constexpr (Rows > 1) {
      unroll<kUnroll * kVectorBytes / kCacheLine>(
          ONNXRNN_EACH(line) { __builtin_prefetch(ahead + line * kCacheLine / sizeof(T), 0, 2); });
      ahead += kUnroll * kWidth;
    }
    unroll<kUnroll>(add_term);
    a += kUnroll;
    b += kUnroll * kWidth;
  }
  for (int64_t left = tile.depth % kUnroll; left > 0; --left, ++a, b += kWidth) add_term(0);

  T* const c = tile.c;
  const int64_t c_row = tile.c_row;
  const bool accumulate = tile.accumulate;
  const int64_t last = tile.columns - (Vectors - 1) * kWidth;
  unroll<Rows>(ONNXRNN_EACH(r) {
    unroll<Vectors>(ONNXRNN_EACH(v) {
      T* const target = c + r * c_row + v * kWidth;
      const int64_t count = v == Vectors - 1 ? last : kWidth;
      if (accumulate) sums[r][v] += read_some<Native<T>>(target, 1, count);
      write_some<Native<T>>(target, sums[r][v], count);
    });
  });
}

template <class T>
inline constexpr auto kTiles = [] {
  std::array<std::array<void (*)(const Product<T>&, const T*), kMaxTileVectors>, kTileRows> tiles{};
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    const auto fill = [&]<int Rows, int Vectors>() {
      if constexpr (Vectors <= kTileVectors[Rows - 1]) {
        tiles[Rows - 1][Vectors - 1] = multiply_tile<T, Rows, Vectors>;
      }
    };
    (fill.template operator()<Index / kMaxTileVectors + 1, Index % kMaxTileVectors + 1>(), ...);
  }(std::make_integer_sequence<int, kTileRows * kMaxTileVectors>{});
  return tiles;
}();

// Cuts `total` into the fewest pieces of at most `most`, as even as can be: thin tiles are slow.
struct EvenCut {
  int64_t pieces = 1;
  int64_t size;
  int64_t larger = 0;  // how many pieces have one more

  ONNXRNN_INLINE EvenCut(int64_t total, int64_t most) : size(total) {
    if (total <= most) return;
    pieces = divide_up(total, most);
    size = total / pieces;
    larger = total % pieces;
  }
  ONNXRNN_INLINE int64_t start(int64_t piece) const { return piece * size + least(piece, larger); }
  ONNXRNN_INLINE int64_t length(int64_t piece) const { return size + (piece < larger ? 1 : 0); }
};

template <class T>
void multiply(const Product<T>& product) {
  constexpr int kWidth = kLanes<T>;
  if (product.rows == 0 || product.columns == 0) return;
  const EvenCut rows(product.rows, kTileRows);
  const EvenCut vectors(divide_up(product.columns, kWidth), kTileVectors[rows.length(0) - 1]);
  const EvenCut passes(product.depth, kMaxTileDepth);

  Product<T> tile = product;
  const auto run_group = [&](int64_t pass, int64_t order) __attribute__((always_inline)) {
    const int64_t step = product.last_first ? -1 : 1;
    const int64_t group = product.last_first ? vectors.pieces - 1 - order : order;
    const int64_t next = order + 1 < vectors.pieces ? group + step : group;
    const int64_t first_column = vectors.start(group) * kWidth;
    const T* const panels = product.b + passes.start(pass) * kWidth;
    tile.b = panels + vectors.start(group) * product.b_panel;
    tile.columns = product.columns - first_column;
    tile.depth = passes.length(pass);
    tile.accumulate = product.accumulate || pass > 0;
    for (int64_t piece = 0; piece < rows.pieces; ++piece) {
      tile.a = product.a + rows.start(piece) * product.a_row + passes.start(pass);
      tile.c = product.c + rows.start(piece) * product.c_row + first_column;
      // The first tiles each fetch one of the next group's panels.
      const T* const ahead = piece < vectors.length(next)
                                 ? panels + (vectors.start(next) + piece) * product.b_panel
                                 : tile.b;
      kTiles<T>[rows.length(piece) - 1][vectors.length(group) - 1](tile, ahead);
    }
  };

  if (rows.pieces == 1) {  // nothing is reused, so read each panel from end to end
    for (int64_t order = 0; order < vectors.pieces; ++order) {
      for (int64_t pass = 0; pass < passes.pieces; ++pass) run_group(pass, order);
    }
    return;
  }
  for (int64_t pass = 0; pass < passes.pieces; ++pass) {
    for (int64_t order = 0; order < vectors.pieces; ++order) run_group(pass, order);
  }
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
