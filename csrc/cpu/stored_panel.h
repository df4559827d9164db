#pragma once

// Writes kStoredWidth columns of weights in one of the storage types.

#include <array>
#include <cstddef>
#include <vector>

#include "cpu/kernels/kernels.h"

namespace onnxrnn::cpu {

// The values that a row of int8 weights can take: scale * (byte - zero).
struct Grid {
  float scale;
  float zero;
};

bool is_storage(ElementType type);
// The most terms that a sum may have.
int64_t most_depth(ElementType storage);
// From panel to panel, in elements: an odd number of lines, which spreads them over the cache's
// sets.
int64_t panel_stride(int64_t depth, ElementType storage);

class StoredPanel {
 public:
  StoredPanel(int64_t depth, ElementType storage);

  float& at(int64_t term, int64_t lane) { return weights_[term * kStoredWidth + lane]; }
  // For a column that was quantised before. Any other gets the finest grid around 0 that holds it.
  void set_grid(int64_t lane, const Grid& grid) { grids_[lane] = &grid; }
  // Then all its weights are zeros again. Throws ArgumentError.
  void write(const KernelSet& kernels, std::byte* target);

 private:
  void write_floats(const KernelSet& kernels, std::byte* target);
  void write_bytes(int64_t lane, std::byte* target);

  int64_t depth_;
  ElementType storage_;
  std::vector<float> weights_;
  std::array<const Grid*, kStoredWidth> grids_{};
};

}  // namespace onnxrnn::cpu
