#pragma once

// The vectorised steps before and after the product of a convolution or a linear layer. Strides
// count floats.

#include <cstdint>

namespace onnxrnn::cpu {

// Packed weights hold these numbers.
enum class OutputActivation : uint8_t {
  None,
  Clip,
  Leaky,
  Sigmoid,
  Tanh,
  HardSwish,
  Silu,
  Elu,
  Glu
};

// One axis of a plain convolution. Tap k of output t reads input start + t * step + k * dilation,
// or zero outside [0, size).
struct Phase {
  int64_t taps;
  int64_t first_tap;  // these two say which of the layer's taps they are
  int64_t tap_step;
  int64_t start;
  int64_t step;
  int64_t dilation;
  int64_t size;
  int64_t outputs;
  int64_t first_output;  // and these, which of its outputs
  int64_t output_step;
};

// Some windows that lie side by side in an image whose channels are contiguous.
struct Windows {
  const float* image;
  int64_t image_row;
  int64_t image_column;
  int64_t channels;
  const Phase& down;
  const Phase& across;
  int64_t row;
  int64_t first;
  int64_t count;
  float* target;  // for each window a row, with a vector to spare
  int64_t target_row;
};

// target = activation(sums + bias). For Glu, a panel of gates follows each panel of values.
struct Finish {
  OutputActivation activation;
  float low;  // also Elu's alpha
  float high;
  const float* bias;
  const float* slopes;
  const float* sums;
  int64_t sums_row;
  int64_t rows;
  int64_t columns;
  float* target;
  int64_t target_row;
};

template <class T>
struct Matrix {
  T* data;
  int64_t row;
  int64_t column;
};

struct WindowKernels {
  void (*gather)(const Windows&);  // as [taps down, taps across, channels]
  void (*depthwise)(const Windows&, const float* weights, int64_t panel);
  void (*finish)(const Finish&);
  void (*copy)(Matrix<const float> source, Matrix<float> target, int64_t rows, int64_t columns);
};

}  // namespace onnxrnn::cpu
