#pragma once

// A convolution or linear layer on packed weights, with its bias and the activation that follows.
// Users save the bytes: docs/reference/formats.md has the format, and a change needs a new version.

#include <cstddef>
#include <span>

#include "cpu/machine.h"
#include "cpu/stored_panel.h"
#include "feedforward/form.h"

namespace onnxrnn::feedforward {

using Activation = cpu::OutputActivation;

struct Description {
  uint8_t kind = kKind;
  cpu::ElementType storage;
  Activation activation;
  uint8_t reserved = 0;
  Form form;
  float low;
  float high;

  static constexpr uint8_t kKind = 128;  // where a recurrent layer has its cell
};

// Each group has a product of its own; a depthwise layer is laid out as one, of a single channel.
struct Layout {
  explicit Layout(const Description& description);

  int64_t products;
  int64_t channels;  // that a tap reads
  int64_t outputs;
  int64_t columns;    // in whole panels
  int64_t panel;      // from one to the next, in elements
  int64_t constants;  // floats: the biases, then any slopes
  int64_t bytes;
};

// Bytes whose header and size have been checked.
struct Layer : Description {
  Layout layout;
  const float* constants;
  const std::byte* panels;
};

struct Weights {
  const float*
      weight;  // [outputs, inputs / groups, height, width]; a Glu's gates follow its values
  const float* bias;
  const float* slopes;               // one for each output, for Leaky
  const cpu::Grid* grids = nullptr;  // one for each output, if int8 weights have their own
};

// These throw ArgumentError.
int64_t packed_size(const Description& description);
void write_packed(const Description& description, const Weights& weights,
                  const cpu::KernelSet& kernels, std::span<std::byte> target);
bool is_feedforward(std::span<const std::byte> bytes);
Layer read_packed(std::span<const std::byte> bytes);

template <class T>
struct Images {
  T* data;
  std::array<int64_t, 3> sizes;  // batch, height, width
  std::array<int64_t, 3> strides;
  int64_t channel;
};

// `x` has any strides, and `y` is dense. `last_first` is as in cpu::Product.
void run(const Layer& layer, Images<const float> x, const Images<float>& y,
         const cpu::Machine& machine, bool last_first);

}  // namespace onnxrnn::feedforward
