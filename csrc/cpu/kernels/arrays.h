#pragma once

// The vectorised loops of step programs: copies, pointwise functions and reductions. Strides count
// elements.

#include <cstdint>
#include <span>

#include "cpu/kernels/windows.h"

namespace onnxrnn::cpu {

// A bit for each argument that is one number, which fills kRepeats vectors.
using Repeated = unsigned;
inline constexpr int kRepeats = 4;

template <class T>
struct Pointwise {
  const char* name;
  int arity;
  // The target overlaps no argument. Each array is at least a vector long, whatever `count` is.
  void (*apply)(T* target, const T* a, const T* b, const T* c, int64_t count, Repeated repeated);
};

template <class T>
struct Reduction {
  const char* name;
  // target[row] = scale * (the reduction of that row of `source`)
  void (*apply)(Matrix<const T> source, int64_t rows, int64_t columns, T scale, T* target);
};

template <class T>
struct ArrayKernelsOf {
  void (*copy)(const Matrix<const T>& source, const Matrix<T>& target, int64_t rows,
               int64_t columns);
  void (*repeat)(T value, T* target);  // fills kRepeats vectors
  // Saved programs hold places in these lists.
  std::span<const Pointwise<T>> functions;
  std::span<const Reduction<T>> reductions;
};

struct ArrayKernels {
  ArrayKernelsOf<float> single;
  ArrayKernelsOf<double> wide;
};

}  // namespace onnxrnn::cpu
