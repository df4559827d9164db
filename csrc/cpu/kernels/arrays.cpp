// Compiled once for each instruction set.

#include "cpu/kernels/arrays.h"

#include "cpu/kernels/elementary.h"
#include "cpu/kernels/pack.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {
namespace {

// Calls body(first) for pieces that cover `count`, which is at least Width. The last may overlap.
template <int Width, class Body>
ONNXRNN_INLINE void in_pieces_of(int64_t count, const Body& body) {
  for (int64_t first = 0; first < count - Width; first += Width) body(first);
  body(count - Width);
}

// Of two vectors that share an element, so that the second ends on the last one that is wanted.
template <int Width>
constexpr int even_lane(int lane) {
  return 2 * lane + (2 * lane < Width ? 0 : 1);
}

// The source's columns are Step apart: 0, 1 or 2.
template <int Width, int Step, class T>
void copy_lines(Matrix<const T> source, Matrix<T> target, int64_t rows, int64_t columns) {
  using Piece = typename VectorOf<T, Width>::Type;
  for (; rows > 0; --rows, source.data += source.row, target.data += target.row) {
    const Piece same = *source.data - Piece{};
    in_pieces_of<Width>(columns, [&](int64_t first) __attribute__((always_inline)) {
      Piece piece = Step == 0 ? same : load<T, Width>(source.data + Step * first);
      if constexpr (Step == 2) {
        piece = shuffle<even_lane<Width>>(piece, load(source.data + 2 * first + Width - 1));
      }
      hold_in_register(piece);  // or the loop becomes a call
      store(target.data + first, piece);
    });
  }
}

template <class T>
void copy_transposing(Matrix<const T> source, Matrix<T> target, int64_t rows, int64_t columns) {
  constexpr int kWidth = kLanes<T>;
  for (int64_t next = 0; next < rows; next += kWidth) {
    const int64_t row = rows < kWidth ? 0 : least(next, rows - kWidth);
    for (int64_t further = 0; further < columns; further += kWidth) {
      const int64_t column = columns < kWidth ? 0 : least(further, columns - kWidth);
      std::array<Vec<T>, kWidth> block;
      const T* line = source.data + column * source.column + row;
      ONNXRNN_FOR (j, kWidth) {
        block[j] = read_some<Native<T>>(line, 1, rows);
        advance(line, j + 1 < columns ? source.column : 0);
      }
      transpose(block);
      T* own = target.data + row * target.row + column;
      ONNXRNN_FOR (i, kWidth) {
        if (i >= rows) break;
        write_some<Native<T>>(own, block[i], columns);
        advance(own, target.row);
      }
    }
  }
}

template <class T>
void copy_matrix(const Matrix<const T>& from, const Matrix<T>& to, int64_t rows, int64_t columns) {
  constexpr int kWidth = kLanes<T>;
  constexpr int kNarrow = 16 / sizeof(T);
  Matrix<const T> source = from;
  Matrix<T> target = to;
  const auto swap_axes = [&]() __attribute__((always_inline)) {
    source = {source.data, source.column, source.row};
    target = {target.data, target.column, target.row};
    columns = std::exchange(rows, columns);
  };
  if (target.column != 1 && target.row == 1) swap_axes();
  if (target.column == 1 && columns >= kNarrow) {
    const bool is_wide = columns >= kWidth;
    if (source.column == 1) {
      return (is_wide ? copy_lines<kWidth, 1, T> : copy_lines<kNarrow, 1, T>)(source, target, rows,
                                                                              columns);
    }
    if (source.column == 0) {
      return (is_wide ? copy_lines<kWidth, 0, T> : copy_lines<kNarrow, 0, T>)(source, target, rows,
                                                                              columns);
    }
    if (source.column == 2 && is_wide) {
      return copy_lines<kWidth, 2>(source, target, rows, columns);
    }
    if (source.row == 1 && rows >= kNarrow) return copy_transposing(source, target, rows, columns);
  }
  if (columns < 8 && rows > columns) swap_axes();
  for (; rows > 0; --rows, source.data += source.row, target.data += target.row) {
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < columns; ++i) {
      target.data[i * target.column] = source.data[i * source.column];
    }
  }
}

template <class T>
void repeat(T value, T* target) {
  ONNXRNN_FOR (i, kRepeats) {
    store(target + i * kLanes<T>, splat(value));
  }
}

// A function of an instruction or two takes several vectors at a time, or its loop costs more.
enum Cost : uint8_t { kDear, kCheap };

template <class T, class Function, int Arity, Cost Price>
void apply(T* target, const T* a, const T* b, const T* c, int64_t count, Repeated repeated) {
  constexpr int64_t kWidth = kLanes<T>;
  const std::array<const T*, 3> arguments{a, b, c};
  [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    const std::array<int64_t, Arity> moving{int64_t{repeated >> Index & 1} - 1 ...};
    const auto step = [&](int64_t first, int64_t more) __attribute__((always_inline)) {
      store(target + first + more,
            Function{}(load(arguments[Index] + (first & moving[Index]) + more)...));
    };
    int64_t next = 0;
    for (; Price == kCheap && next + kRepeats * kWidth <= count; next += kRepeats * kWidth) {
      ONNXRNN_FOR (i, kRepeats) {
        step(next, i * kWidth);
      }
    }
    const int64_t last = count < kWidth ? 0 : count - kWidth;
    for (; next < count; next += kWidth) step(least(next, last), 0);
  }(std::make_integer_sequence<int, Arity>{});
}

template <class T, Cost Price = kDear, class Function>
constexpr Pointwise<T> pointwise(const char* name, Function /*function*/) {
  using V = Vec<T>;
  constexpr int kArity = std::is_invocable_v<Function, V>      ? 1
                         : std::is_invocable_v<Function, V, V> ? 2
                                                               : 3;
  return {name, kArity, apply < T, Function, kArity, kIsWide<V> ? kDear : Price > };
}

template <class T>
ONNXRNN_INLINE Vec<T> as_number(Mask<T> truth) {
  return keep(truth, splat(T{1}));
}

// Saved programs hold places in this list, so add to its end. Truth is 1, and falsehood 0.
template <class T, class V = Vec<T>>
constexpr auto functions() {
  return std::array{
      pointwise<T, kCheap>("add", [](V a, V b) { return a + b; }),
      pointwise<T, kCheap>("sub", [](V a, V b) { return a - b; }),
      pointwise<T, kCheap>("mul", [](V a, V b) { return a * b; }),
      pointwise<T>("div", [](V a, V b) { return a / b; }),
      pointwise<T, kCheap>("fma", [](V a, V b, V c) { return fma(a, b, c); }),
      pointwise<T, kCheap>("minimum", [](V a, V b) { return smaller(a, b); }),
      pointwise<T, kCheap>("maximum", [](V a, V b) { return larger(a, b); }),
      pointwise<T, kCheap>("eq", [](V a, V b) { return as_number<T>(a == b); }),
      pointwise<T, kCheap>("ne", [](V a, V b) { return as_number<T>(a != b); }),
      pointwise<T, kCheap>("lt", [](V a, V b) { return as_number<T>(a < b); }),
      pointwise<T, kCheap>("le", [](V a, V b) { return as_number<T>(a <= b); }),
      pointwise<T, kCheap>("where", [](V a, V b, V c) { return a != 0 ? b : c; }),
      pointwise<T, kCheap>("copysign", [](V a, V b) { return with_sign(a, b); }),
      pointwise<T>("floor", [](V a) { return round_down(a); }),
      pointwise<T>("round", [](V a) { return nearest(a); }),
      pointwise<T>("sqrt", [](V a) { return square_root(a); }),
      pointwise<T>("exp", [](V a) { return exp(a); }),
      pointwise<T>("expm1", [](V a) { return exp_minus_one(a); }),
      pointwise<T>("log", [](V a) { return log(a); }),
      pointwise<T>("log1p", [](V a) { return log_of_one_plus(a); }),
      pointwise<T>("pow", [](V a, V b) { return power(a, b); }),
      pointwise<T>("sigmoid", [](V a) { return sigmoid(a); }),
      pointwise<T>("tanh", [](V a) { return tanh(a); }),
      pointwise<T>("softplus", [](V a) { return softplus(a); }),
      pointwise<T>("sin", [](V a) { return sine<0>(a); }),
      pointwise<T>("cos", [](V a) { return sine<1>(a); }),
      pointwise<T>("atan2", [](V a, V b) { return angle(a, b); }),
      pointwise<T>("erf", [](V a) { return error_function(a); }),
      pointwise<T>("fmod",
                   [](V a, V b) {
                     return by_lane([](double x, double y) { return __builtin_fmod(x, y); }, a, b);
                   }),
      pointwise<T, kCheap>("sigmoid_backward", [](V a, V b) { return a * (1 - b) * b; }),
      pointwise<T, kCheap>("tanh_backward", [](V a, V b) { return a * (1 - b * b); }),
  };
}

// A reduction starts from kStart, takes in each element with `take`, and joins its parts.
struct Sum {
  static constexpr float kStart = 0;
  ONNXRNN_INLINE static auto join(auto a, auto b) { return a + b; }
  ONNXRNN_INLINE static auto take(auto total, auto x) { return total + x; }
};
struct SumOfSquares : Sum {
  ONNXRNN_INLINE static auto take(auto total, auto x) { return fma(x, x, total); }
};
struct ProductOfAll {
  static constexpr float kStart = 1;
  ONNXRNN_INLINE static auto join(auto a, auto b) { return a * b; }
  ONNXRNN_INLINE static auto take(auto total, auto x) { return total * x; }
};
struct Largest {
  static constexpr float kStart = -kInfinity;
  ONNXRNN_INLINE static auto join(auto a, auto b) { return larger(a, b); }
  ONNXRNN_INLINE static auto take(auto total, auto x) { return larger(x, total); }
};
struct Smallest {
  static constexpr float kStart = kInfinity;
  ONNXRNN_INLINE static auto join(auto a, auto b) { return smaller(a, b); }
  ONNXRNN_INLINE static auto take(auto total, auto x) { return smaller(x, total); }
};

// Reduces read(0) to read(count - 1) in four chains, and in blocks, which keeps long sums accurate.
template <class Kind, class T, class Read>
ONNXRNN_INLINE Vec<T> reduce_vectors(int64_t count, const Read& read) {
  constexpr int64_t kBlock = 256;
  const Vec<T> start = splat(T{Kind::kStart});
  Vec<T> total = start;
  int64_t next = 0;
  while (next + 4 <= count) {
    std::array<Vec<T>, 4> chains{start, start, start, start};
    for (const int64_t end = least(next + kBlock, count); next + 4 <= end; next += 4) {
      ONNXRNN_FOR (i, 4) {
        chains[i] = Kind::take(chains[i], read(next + i));
      }
    }
    total = Kind::join(
        total, Kind::join(Kind::join(chains[0], chains[1]), Kind::join(chains[2], chains[3])));
  }
  for (; next < count; ++next) total = Kind::take(total, read(next));
  return total;
}

template <int Distance>
constexpr int partner_of(int lane) {
  return lane ^ Distance;
}

template <class Kind, int Distance, class V>
ONNXRNN_INLINE V join_lanes(V x) {
  if constexpr (Distance == 0) {
    return x;
  } else {
    return join_lanes<Kind, Distance / 2>(Kind::join(x, shuffle<partner_of<Distance>>(x, x)));
  }
}

template <class Kind, class T>
void reduce(Matrix<const T> source, int64_t rows, int64_t columns, T scale, T* target) {
  constexpr int kWidth = kLanes<T>;
  if (source.column != 1) {
    for (int64_t row = 0; row < rows; row += kWidth) {
      const T* const first = source.data + row * source.row;
      const Vec<T> total = reduce_vectors<Kind, T>(
          columns, ONNXRNN_EACH(i) {
            return read_some<Native<T>>(first + i * source.column, source.row, rows - row);
          });
      write_some<Native<T>>(target + row, total * scale, rows - row);
    }
    return;
  }
  const int64_t few = columns % kWidth;
  for (int64_t row = 0; row < rows; ++row) {
    const T* const line = source.data + row * source.row;
    Vec<T> total = reduce_vectors<Kind, T>(
        columns / kWidth, ONNXRNN_EACH(i) { return load(line + i * kWidth); });
    if (few > 0) {
      const Vec<T> last = read_some<Native<T>>(line + columns - few, 1, few);
      total = first_lanes<T>(few) ? Kind::take(total, last) : total;
    }
    target[row] = join_lanes<Kind, kWidth / 2>(total)[0] * scale;
  }
}

template <class T>
constexpr auto kFunctions = functions<T>();

// Saved programs hold places in this list too.
template <class T>
constexpr std::array<Reduction<T>, 5> kReductions{{{"sum", reduce<Sum, T>},
                                                   {"squares", reduce<SumOfSquares, T>},
                                                   {"prod", reduce<ProductOfAll, T>},
                                                   {"amax", reduce<Largest, T>},
                                                   {"amin", reduce<Smallest, T>}}};

}  // namespace

extern constinit const ArrayKernels kArrays{
    {copy_matrix<float>, repeat<float>, kFunctions<float>, kReductions<float>},
    {copy_matrix<double>, repeat<double>, kFunctions<double>, kReductions<double>}};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
