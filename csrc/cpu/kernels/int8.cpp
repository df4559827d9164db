// The product with int8 weights, compiled once for each instruction set that has its own way. Its
// sums are exact and its rows have scales of their own, so no row's bits depend on the tiles.

#include <limits>

#include "cpu/kernels/byte_products.h"
#include "cpu/kernels/elements.h"
#include "cpu/kernels/maths.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {
namespace {

using Floats = Vec<float>;
constexpr int kWidth = kLanes<float>;
constexpr int kParts = kStoredWidth / kWidth;
constexpr int kQuadBytes = 4 * kStoredWidth;
// VNNI, whose terms have an offset, needs no registers for partial results.
constexpr int kMostRows = kRegisters == 32 || Terms::kOffset != 0 ? 6 : 4;
constexpr int kVectors = kRegisters == 32 ? 4 : 2;  // twice as many for one row

// It begins a quantised row, whose terms stand for scale * (term - zero).
struct RowHeader {
  float scale;
  float zero;
  float sum;  // of the terms
  uint32_t start;
};

// The terms follow the header's cache line, and there is room for as many bytes again.
ONNXRNN_INLINE int64_t spare_offset(int64_t depth) {
  return divide_up(depth, kCacheLine) * kCacheLine;
}

template <int Half>
constexpr int swapped(int lane) {
  return lane ^ Half;
}

template <int Half = kWidth / 2, class V, class Combine>
ONNXRNN_INLINE auto reduce(V values, const Combine& combine) {
  values = combine(values, shuffle<swapped<Half>>(values, values));
  if constexpr (Half > 1) {
    return reduce<Half / 2>(values, combine);
  } else {
    return values[0];
  }
}

// 256 even steps, one of which is 0, cover the row. NaN or an infinity makes the scale NaN.
void quantise_row(const float* row, int64_t depth, std::byte* target) {
  const auto add = [](auto a, auto b) __attribute__((always_inline)) { return a + b; };
  const auto lower = [](Floats a, Floats b)
                         __attribute__((always_inline)) { return a < b ? a : b; };
  const auto higher = [](Floats a, Floats b)
                          __attribute__((always_inline)) { return a > b ? a : b; };
  Floats lowest{};
  Floats highest{};
  Words poison{};
  for (int64_t k = 0; k < depth; k += kWidth) {
    const Floats x = read_some<Native<float>>(row + k, 1, depth - k);
    lowest = lower(x, lowest);
    highest = higher(x, highest);
    poison |= bits_as<Words>(x * 0.0F) << 1;
  }
  const bool is_finite = reduce(poison, [](Words a, Words b) { return a | b; }) == 0;
  const float low = reduce(lowest, lower);
  const float scale = reduce(highest, higher) / 255 - low / 255;  // their difference may overflow
  const bool has_steps = is_finite && scale >= std::numeric_limits<float>::min();
  const float inverse = has_steps ? 1 / scale : 0;
  // A sum with this has no fraction, and holds the integer in its low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float zero = has_steps ? (kRounder - low * inverse) - kRounder : 0;

  Ints sum{};
  Ints start{};
  for (int64_t k = 0; k < depth; k += kWidth) {
    const Floats x = read_some<Native<float>>(row + k, 1, depth - k);
    const Floats step = at_most((x * inverse + kRounder) + zero, kRounder + 255);
    const Ints terms =
        keep(first_lanes<float>(depth - k), (bits_as<Ints>(step) & 0xff) + (Terms::kOffset - 128));
    sum += terms;
    start += Terms::store(target + kCacheLine + k, spare_offset(depth), terms);
  }
  const RowHeader header{
      is_finite ? (has_steps ? scale : 0) : std::numeric_limits<float>::quiet_NaN(),
      zero + (Terms::kOffset - 128), static_cast<float>(reduce(sum, add)),
      static_cast<uint32_t>(reduce(start, add))};
  std::memcpy(target, &header, sizeof(header));
}

void quantise(const float* a, int64_t a_row, int64_t rows, int64_t depth, float* target) {
  for (int64_t row = 0; row < rows; ++row) {
    quantise_row(a + row * a_row, depth,
                 reinterpret_cast<std::byte*>(target + row * quantised_row(depth)));
  }
}

// `vector` counts from the product's first column. It prefetches a panel from `ahead` on.
template <int Rows, int Vectors>
void multiply_tile(const Product<float>& product, int64_t row, int64_t vector,
                   const std::byte* ahead) {
  std::array<const std::byte*, Rows> a;
  std::array<const float*, Vectors> b;
  std::array<RowHeader, Rows> headers;
  std::array<std::array<Words, Vectors>, Rows> sums;
  ONNXRNN_FOR (r, Rows) {
    a[r] = reinterpret_cast<const std::byte*>(product.a + (row + r) * product.a_row);
    std::memcpy(&headers[r], a[r], sizeof(RowHeader));
    ONNXRNN_FOR (v, Vectors) {
      sums[r][v] = splat(headers[r].start);
    }
  }
  ONNXRNN_FOR (v, Vectors) {
    const size_t part = vector + v;
    b[v] = static_cast<const float*>(product.b) + part / kParts * (product.b_panel / 4) +
           part % kParts * kWidth;
  }

  const int64_t spare = spare_offset(product.depth);
  const int64_t depth = product.depth;
  for (int64_t k = 0; k < depth; k += 4) {
    if constexpr (Rows > 1) prefetch<kQuadBytes, kLevel2>(ahead + k * kStoredWidth);
    std::array<Words, Vectors> weights;
    ONNXRNN_FOR (v, Vectors) {
      weights[v] = bits_as<Words>(load(b[v] + kInt8PanelHead / 4 + k * (kStoredWidth / 4)));
      if constexpr (Rows > 1) hold_in_register(weights[v]);
    }
    ONNXRNN_FOR (r, Rows) {
      const Terms terms(a[r] + kCacheLine + k, spare);
      ONNXRNN_FOR (v, Vectors) {
        terms.add_to(sums[r][v], weights[v]);
      }
    }
  }

  float* const c = product.c + row * product.c_row + vector * kWidth;
  const int64_t c_row = product.c_row;
  ONNXRNN_FOR (v, Vectors) {
    const Floats scales = load(b[v]);
    const Floats zeros = load(b[v] + kStoredWidth);
    const Floats totals = load(b[v] + 2 * int64_t{kStoredWidth});
    ONNXRNN_FOR (r, Rows) {
      Floats sum = __builtin_convertvector(bits_as<Ints>(sums[r][v]), Floats);
      sum = fma(splat(-headers[r].sum), zeros, fma(splat(-headers[r].zero), totals, sum));
      store(c + r * c_row + v * int64_t{kWidth}, sum * scales * headers[r].scale);
    }
  }
}

using Tile = decltype(&multiply_tile<1, 1>);

template <int Vectors>
Tile tile_of(int64_t rows) {
  return [&]<int... Row>(std::integer_sequence<int, Row...>) {
    // NOLINTNEXTLINE(*-c-arrays): reading one needs no call
    static constexpr Tile kTiles[]{multiply_tile<Row + 1, Vectors>...};
    return kTiles[rows - 1];
  }(std::make_integer_sequence<int, kMostRows>{});
}

void multiply(const Product<float>& product) {
  const int64_t vectors = product.columns / kWidth;
  const int64_t most = product.rows == 1 ? 2 * kVectors : kVectors;
  const int64_t groups = divide_up(vectors, most);
  const int64_t pieces = divide_up(product.rows, kMostRows);
  for (int64_t turn = 0; turn < groups; ++turn) {
    const int64_t first = (product.last_first ? groups - 1 - turn : turn) * most;
    const int64_t end = least(first + most, vectors);
    const int64_t next = turn + 1 == groups ? first : first + (product.last_first ? -most : most);
    for (int64_t piece = 0, row = 0; piece < pieces; ++piece) {
      const int64_t rows = product.rows - row > 2 * int64_t{kMostRows}
                               ? kMostRows
                               : divide_up(product.rows - row, pieces - piece);
      // The first tiles each fetch a panel of the next group.
      const std::byte* const ahead =
          static_cast<const std::byte*>(product.b) +
          least(next + least(piece * kParts, most - 1), vectors - 1) / kParts * product.b_panel;
      for (int64_t vector = first; vector < end;) {
        const int64_t left = end - vector;
        const int width = left >= 2 * int64_t{kVectors} ? 2 * kVectors
                          : left >= kVectors            ? kVectors
                          : left >= 2                   ? 2
                                                        : 1;
        const Tile tile = width > kVectors    ? multiply_tile<1, 2 * kVectors>
                          : width == kVectors ? tile_of<kVectors>(rows)
                          : width == 2        ? tile_of<2>(rows)
                                              : tile_of<1>(rows);
        tile(product, row, vector, ahead);
        vector += width;
      }
      row += rows;
    }
  }
}

}  // namespace

extern constinit const Int8Kernels kInt8{ONNXRNN_ISA_NAME, quantise, multiply};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
