#pragma once

// The product with packed weights. Each element of C is summed in the same order by every tile, so
// the result does not depend on how rows and columns are shared out.

#include <array>

#include "cpu/kernels/elements.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

inline constexpr int kTileRows = kLanes<float> == 16 ? 8 : 6;
inline constexpr int kMaxTileVectors = 8;
inline constexpr int kUnroll = 4;
// How many vectors wide a tile of 1 to 8 rows is.
inline constexpr auto kTileVectors =
    kRegisters == 32 ? std::array{8, 8, 8, 6, 4, 4, 3, 3} : std::array{8, 4, 4, 3, 2, 2, 1, 1};
inline constexpr int kFullTileVectors = kTileVectors[kTileRows - 1];
// Deeper products go in passes, so that a tile's panels stay in L1 and A in L2.
inline constexpr int64_t kMaxTileDepth = 320;
inline constexpr int64_t kResidentBytes = 300 << 10;

template <class Element>
concept HasOwnProduct = requires { &Element::add_product; };

template <class Element, class V>
ONNXRNN_INLINE void add_product(V& sum, V a, V b) {
  if constexpr (HasOwnProduct<Element>) {
    Element::add_product(sum, a, b);
  } else {
    accumulate(sum, a, b);
  }
}

// The product's `rows` and `last_first` play no part here. A panel of Width columns is read in
// parts where vectors are narrower, from `first_part` on. It prefetches from `ahead` on.
template <class Element, int Width, int Rows, int Vectors, class T = typename Element::Value>
void multiply_tile(const Product<T>& tile, size_t first_part, const typename Element::Stored* ahead,
                   int64_t ahead_step) {
  using Stored = typename Element::Stored;
  constexpr int kWidth = kLanes<T>;
  constexpr size_t kParts = Width / kWidth;
  std::array<std::array<Vec<T>, Vectors>, Rows> sums{};
  std::array<const T*, Rows> a;
  std::array<const Stored*, Vectors> b;
  ONNXRNN_FOR (r, Rows) {
    a[r] = tile.a + r * tile.a_row;
  }
  ONNXRNN_FOR (v, Vectors) {
    const size_t part = first_part % kParts + v;
    b[v] =
        static_cast<const Stored*>(tile.b) + part / kParts * tile.b_panel + part % kParts * kWidth;
  }
  if constexpr (Rows > 1) {
    ONNXRNN_FOR (r, Rows) {
      __builtin_prefetch(tile.c + r * tile.c_row, 1);
      __builtin_prefetch(tile.c + r * tile.c_row + Vectors * kWidth - 1, 1);
    }
  }

  const auto add_term = [&](int k) __attribute__((always_inline)) {
    // Hold the shorter side in registers and stream the other past it.
    if constexpr (Vectors <= Rows) {
      std::array<Vec<T>, Vectors> weights;
      ONNXRNN_FOR (v, Vectors) {
        weights[v] = Element::read(b[v] + k * Width);
      }
      ONNXRNN_FOR (r, Rows) {
        const Vec<T> value = splat(a[r][k]);
        ONNXRNN_FOR (v, Vectors) {
          add_product<Element>(sums[r][v], value, weights[v]);
        }
      }
    } else {
      std::array<Vec<T>, Rows> values;
      ONNXRNN_FOR (r, Rows) {
        values[r] = splat(a[r][k]);
      }
      ONNXRNN_FOR (v, Vectors) {
        const Vec<T> weight = Element::read(b[v] + k * Width);
        ONNXRNN_FOR (r, Rows) {
          add_product<Element>(sums[r][v], values[r], weight);
        }
      }
    }
  };
  const auto move_on = [&](int terms) __attribute__((always_inline)) {
    ONNXRNN_FOR (r, Rows) {
      advance(a[r], terms);
    }
    ONNXRNN_FOR (v, Vectors) {
      advance(b[v], terms * Width);
    }
  };

  for (int64_t left = tile.depth / kUnroll; left > 0; --left) {
    if constexpr (Rows > 1) {
      prefetch<sizeof(Stored) * kUnroll * Width, kLevel2>(ahead);
      advance(ahead, ahead_step);
    }
    ONNXRNN_FOR (k, kUnroll) {
      add_term(k);
    }
    move_on(kUnroll);
  }
  for (int64_t left = tile.depth % kUnroll; left > 0; --left) {
    add_term(0);
    move_on(1);
  }

  T* const c = tile.c;
  const int64_t c_row = tile.c_row;
  const bool adding = tile.accumulate;
  const int64_t last = tile.columns - (Vectors - 1) * kWidth;
  ONNXRNN_FOR (r, Rows) {
    ONNXRNN_FOR (v, Vectors) {
      T* const target = c + r * c_row + v * kWidth;
      const int64_t count = v == Vectors - 1 ? last : kWidth;
      if (adding) sums[r][v] += read_some<Native<T>>(target, 1, count);
      write_some<Native<T>>(target, sums[r][v], count);
    }
  }
}

template <class Element, int Width>
inline constexpr auto kTiles = [] {
  using Tile = decltype(&multiply_tile<Element, Width, 1, 1>);
  std::array<std::array<Tile, kMaxTileVectors>, kTileRows> tiles{};
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    const auto fill = [&]<int Rows, int Vectors>() {
      if constexpr (Vectors <= kTileVectors[Rows - 1]) {
        tiles[Rows - 1][Vectors - 1] = multiply_tile<Element, Width, Rows, Vectors>;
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

// The order in which a product takes its groups of panels and its passes over the depth.
struct Walk {
  int64_t turns;
  int64_t passes;
  bool passes_first;
  int64_t turn = 0;
  int64_t pass = 0;

  // It ends one turn past the last, in the first pass: where the caller will most likely go on.
  ONNXRNN_INLINE void next() {
    const bool last_pass = pass + 1 == passes;
    if (passes_first) {
      turn += last_pass ? 1 : 0;
      pass = last_pass ? 0 : pass + 1;
    } else if (++turn == turns) {
      turn = last_pass ? turns : 0;
      pass = last_pass ? 0 : pass + 1;
    }
  }
};

template <class Element, int Width, class T = typename Element::Value>
void multiply(const Product<T>& product) {
  using Stored = typename Element::Stored;
  constexpr int kWidth = kLanes<T>;
  constexpr int kParts = Width / kWidth;
  constexpr const auto& kOwnTiles = kTiles<Element, Width>;
  const auto* const b = static_cast<const Stored*>(product.b);
  if (product.rows == 0 || product.columns == 0) return;
  const int64_t all_vectors = divide_up(product.columns, kWidth);
  if (product.rows <= kTileRows && all_vectors <= kTileVectors[product.rows - 1] &&
      product.depth <= kMaxTileDepth) {
    return kOwnTiles[product.rows - 1][all_vectors - 1](product, 0, b, 0);
  }
  // A last group of one vector would be a thin tile. With fewer rows, one tile has all the columns.
  constexpr int kFewerRows = kTileRows - 2;
  const EvenCut rows(product.rows, all_vectors == kFullTileVectors + 1 ? kFewerRows : kTileRows);
  // Tiles take whole panels if they can, so that no cache line is fetched twice.
  const int most_vectors = kTileVectors[rows.length(0) - 1];
  const int grain = most_vectors % kParts == 0 ? kParts : 1;
  const EvenCut vectors(divide_up(all_vectors, grain), most_vectors / grain);
  const EvenCut passes(product.depth, kMaxTileDepth);
  // When A fits in L2 whole, each group of panels is read from end to end. Otherwise a pass takes
  // a slice of A through all the groups.
  Walk walk{vectors.pieces, passes.pieces,
            product.rows * product.depth * int64_t{sizeof(T)} <= kResidentBytes};
  const auto group = [&] { return product.last_first ? walk.turns - 1 - walk.turn : walk.turn; };
  const auto panels = [&] {
    return b + vectors.start(group()) * grain / kParts * product.b_panel +
           passes.start(walk.pass) * Width;
  };

  // The first tiles fetch the next group's panels. Deep weights may come from main memory, too
  // slowly for that, so there the tiles share each panel in segments.
  constexpr int64_t kStep = int64_t{kUnroll} * Width;
  constexpr int kPanels = (kFullTileVectors + kParts - 1) / kParts;
  const int64_t segments = passes.pieces > 1 && rows.pieces > kPanels ? rows.pieces / kPanels : 1;
  const int64_t ahead_step = segments == 1 ? kStep : divide_up(kStep, segments);

  // The other tiles fetch what the caller needs next, at an even pace.
  const int64_t first_spare = segments * kPanels;
  std::array<Upcoming, 2> upcoming{};
  int64_t upcoming_step = 0;
  if (product.upcoming != nullptr && rows.pieces > first_spare && product.depth >= kUnroll) {
    upcoming = *product.upcoming;
    const int64_t fetches = (rows.pieces - first_spare) * walk.turns * (product.depth / kUnroll);
    const int64_t items = (upcoming[0].bytes + upcoming[1].bytes) / int64_t{sizeof(Stored)};
    upcoming_step = least(divide_up(items, fetches), kStep);
  }

  Product<T> tile = product;
  for (const Stored* next = panels(); walk.turn < walk.turns;) {
    const int64_t first_vector = vectors.start(group()) * grain;
    const int64_t first_column = first_vector * kWidth;
    const int64_t first_term = passes.start(walk.pass);
    const int64_t width = least(vectors.length(group()) * grain, all_vectors - first_vector);
    const Stored* const own = next;
    tile.b = own;
    tile.columns = product.columns - first_column;
    tile.depth = passes.length(walk.pass);
    tile.accumulate = product.accumulate || walk.pass > 0;
    walk.next();
    next = panels();
    for (int64_t piece = 0; piece < rows.pieces; ++piece) {
      tile.a = product.a + rows.start(piece) * product.a_row + first_term;
      tile.c = product.c + rows.start(piece) * product.c_row + first_column;
      const Stored* ahead = own;
      int64_t step = ahead_step;
      if (piece < first_spare) {
        ahead = next + piece % kPanels * product.b_panel +
                piece / kPanels * (tile.depth / kUnroll) * ahead_step;
      } else if (Upcoming& left = upcoming[upcoming[0].bytes > 0 ? 0 : 1]; left.bytes > 0) {
        step = upcoming_step;
        ahead = static_cast<const Stored*>(left.data);
        left.data = ahead + step * (tile.depth / kUnroll);
        left.bytes -= step * (tile.depth / kUnroll) * int64_t{sizeof(Stored)};
      }
      kOwnTiles[rows.length(piece) - 1][width - 1](tile, first_vector, ahead, step);
    }
  }
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
