#pragma once

// Arithmetic on sizes, ranges and views.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels/kernels.h"

namespace onnxrnn::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t size() const { return end - begin; }
};

inline int64_t round_up(int64_t size, int64_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// A stride for rows of `size`: an odd number of cache lines, so that they use all the L1's sets.
template <class T>
int64_t stride_for(int64_t size) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  return round_up(size, kLine) | kLine;
}

// One of `parts` nearly equal pieces of [0, size), cut at multiples of `grain`.
inline Range piece_of(int64_t size, int part, int parts, int64_t grain = 1) {
  if (parts == 1) return {0, size};
  const int64_t grains = (size + grain - 1) / grain;
  return {std::min(size, grains * part / parts * grain),
          std::min(size, grains * (part + 1) / parts * grain)};
}

// `view` from a row and a column onward.
inline View advanced(View view, int64_t rows, int64_t columns) {
  if (view.data == nullptr) return view;
  view.data = static_cast<std::byte*>(view.data) +
              (rows * view.row + columns * view.column) * size_of(view.type);
  return view;
}

inline View transposed(View view) {
  std::swap(view.row, view.column);
  return view;
}

}  // namespace onnxrnn::cpu
