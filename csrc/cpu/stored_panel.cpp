#include "cpu/stored_panel.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace onnxrnn::cpu {

bool is_storage(ElementType type) {
  return type == ElementType::Float32 || type == ElementType::Float16 ||
         type == ElementType::BFloat16 || type == ElementType::Int8;
}

int64_t most_depth(ElementType storage) {
  // 255 * 128 * 2^16 is just below 2^31. The other keeps any count of bytes from overflowing.
  return int64_t{1} << (storage == ElementType::Int8 ? 16 : 27);
}

int64_t panel_stride(int64_t depth, ElementType storage) {
  if (storage != ElementType::Int8) return (depth | 1) * kStoredWidth;
  constexpr int64_t kLine = 4 * int64_t{kStoredWidth};
  return ((kInt8PanelHead / kLine + (depth + 3) / 4) | 1) * kLine;
}

StoredPanel::StoredPanel(int64_t depth, ElementType storage)
    : depth_(depth), storage_(storage), weights_(panel_stride(depth, ElementType::Float32)) {}

void StoredPanel::write(const KernelSet& kernels, std::byte* target) {
  if (storage_ == ElementType::Int8) {
    for (int64_t lane = 0; lane < kStoredWidth; ++lane) write_bytes(lane, target);
  } else {
    write_floats(kernels, target);
  }
  std::ranges::fill(weights_, 0.0F);
  grids_ = {};
}

void StoredPanel::write_floats(const KernelSet& kernels, std::byte* target) {
  // A weight that is finite must stay so. These round to the half types' infinities.
  const float bound = storage_ == ElementType::Float16    ? 65520.0F
                      : storage_ == ElementType::BFloat16 ? 0x1.ffp127F
                                                          : INFINITY;
  for (const float weight : weights_) {
    if (std::abs(weight) >= bound && std::isfinite(weight)) {
      reject("each weight must fit the type in `weights`, got ", weight, "; use a wider one");
    }
  }
  kernels.single.store({View{target, storage_, 0, 0, 1}, &kOnlyRow, 1, 0, false,
                        std::ssize(weights_), weights_.data(), 0, kernels.single.lanes});
}

void StoredPanel::write_bytes(int64_t lane, std::byte* target) {
  float largest = 0;
  for (int64_t k = 0; k < depth_; ++k) {
    if (!std::isfinite(at(k, lane))) reject("int8 weights must be finite, got ", at(k, lane));
    largest = std::max(largest, std::abs(at(k, lane)));
  }
  const Grid grid = grids_[lane] != nullptr ? *grids_[lane] : Grid{largest / 127, 0};
  if (!std::isfinite(grid.scale) || !(std::abs(grid.zero) <= 128)) {
    reject("a scale must be finite and a zero point a byte, got ", grid.scale, " and ", grid.zero);
  }
  float total = 0;
  for (int64_t k = 0; k < depth_; ++k) {
    const float steps = grid.scale == 0 ? 0 : std::nearbyint(at(k, lane) / grid.scale);
    const float byte = std::clamp(steps + grid.zero, -128.0F, 127.0F);
    target[kInt8PanelHead + (k / 4 * kStoredWidth + lane) * 4 + k % 4] =
        static_cast<std::byte>(static_cast<int8_t>(byte));
    total += byte - grid.zero;
  }
  for (int64_t row = 0; const float value : {grid.scale, grid.zero, total}) {
    std::memcpy(target + (row++ * kStoredWidth + lane) * sizeof(float), &value, sizeof(value));
  }
}

}  // namespace onnxrnn::cpu
