#pragma once

// A layer's weights and attributes as bytes that any instruction set can run from. Users save
// these: docs/reference/formats.md gives the format, and a change needs a new version.

#include <cstddef>
#include <span>

#include "cpu/engine.h"
#include "cpu/panels.h"
#include "cpu/stored_panel.h"

namespace onnxrnn::cpu {

// What follows the header, for one direction, with each part's offset in bytes.
struct PackedSections {
  static constexpr int kProducts = 1 + kMaxStages;  // with W, then each stage's

  int64_t constant_width = 0;  // the constants come first
  std::array<PanelLayout, kProducts> layouts;
  std::array<int64_t, kProducts> offsets{};
  int64_t bytes = 0;
};

// Bytes whose header and size have been checked.
struct PackedLayer {
  Layer layer;
  Sizes<int64_t> sizes{};  // without steps or a batch
  bool peepholes = false;
  PackedSections sections;
  const std::byte* body = nullptr;

  ElementType storage() const { return sections.layouts[0].type; }
  const std::byte* section(int direction, int64_t offset) const {
    return body + direction * sections.bytes + offset;
  }
};

inline bool is_quantised(const Problem& problem) {
  return problem.packed != nullptr && problem.packed->storage() == ElementType::Int8;
}

// The problem's weights are float32. These throw ArgumentError for what the format cannot hold.
int64_t packed_size(const Problem& problem, ElementType storage, const KernelSet& kernels);
// For int8, `grids` may have one for each row of W and of R, direction after direction.
void write_packed(const Problem& problem, ElementType storage, const KernelSet& kernels,
                  std::span<std::byte> target, std::array<const Grid*, 2> grids = {});

// Quick, and enough to keep every kernel inside the bytes. Throws ArgumentError.
PackedLayer read_packed(std::span<const std::byte> bytes, const KernelSet& kernels);

// What the feedforward layers share of the format: all but the header from its kind to its
// checksum.
inline constexpr int64_t kPackedKindOffset = 12;
inline constexpr int64_t kPackedHeaderBytes = 128;
// Of a header and whole words. Step programs share it too.
uint64_t checksum_of(std::span<const std::byte> bytes);
// Writes the name, the version and the checksum.
void seal_packed(std::span<std::byte> target);
// These throw ArgumentError.
void check_packed_version(std::span<const std::byte> bytes);
void check_packed_size(std::span<const std::byte> bytes, int64_t expected);
// Reads every byte, once the size has been checked.
void check_packed_sum(std::span<const std::byte> bytes);

}  // namespace onnxrnn::cpu
