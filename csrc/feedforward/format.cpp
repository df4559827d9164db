#include <algorithm>
#include <cstring>
#include <vector>

#include "core/error.h"
#include "cpu/packed.h"
#include "feedforward/layer.h"

namespace onnxrnn::feedforward {
namespace {

using cpu::kStoredWidth;

bool is_valid(const Description& description) {
  const Form& form = description.form;
  return description.kind == Description::kKind && description.reserved == 0 && form.is_valid() &&
         cpu::is_storage(description.storage) && description.activation <= Activation::Glu &&
         (description.activation != Activation::Glu || form.groups == 1) &&
         (description.storage == cpu::ElementType::Float32 || form.rank == 0) &&
         form.inputs <= cpu::most_depth(description.storage);
}

// The layer's taps, phase after phase.
std::vector<int64_t> tap_order(const Form& form) {
  const auto phases_with_taps = [&](int axis) {
    std::vector<Phase> phases;
    for (int64_t index = 0; index < form.phases(axis); ++index) {
      const Phase phase = form.phase(axis, index, 1);
      if (phase.taps > 0) phases.push_back(phase);
    }
    return phases;
  };
  std::vector<int64_t> taps;
  const std::vector<Phase> sideways = phases_with_taps(1);
  for (const Phase& down : phases_with_taps(0)) {
    for (const Phase& across : sideways) {
      for (int64_t i = 0; i < down.taps * across.taps; ++i) {
        taps.push_back((down.first_tap + i / across.taps * down.tap_step) * form.axes[1].kernel +
                       across.first_tap + i % across.taps * across.tap_step);
      }
    }
  }
  return taps;
}

// The row of the weights that a column of all the products holds, or -1 for padding.
int64_t row_in(const Description& description, const Layout& layout, int64_t column) {
  const int64_t panels = description.activation == Activation::Glu ? 2 : 1;
  const int64_t panel = column % layout.columns / kStoredWidth;
  const int64_t output = panel / panels * kStoredWidth + column % kStoredWidth;
  if (output >= layout.outputs) return -1;
  return (column / layout.columns + panel % panels) * layout.outputs + output;
}

}  // namespace

Layout::Layout(const Description& description)
    : products(description.form.is_depthwise() ? 1 : description.form.groups),
      channels(description.form.inputs / description.form.groups),
      outputs(description.form.outputs / products),
      columns(cpu::round_up(outputs, kStoredWidth) *
              (description.activation == Activation::Glu ? 2 : 1)),
      panel(cpu::panel_stride(description.form.taps() * channels, description.storage)),
      constants(products * columns * (description.activation == Activation::Leaky ? 2 : 1)),
      bytes(cpu::kPackedHeaderBytes + constants * int64_t{sizeof(float)} +
            products * columns / kStoredWidth * panel * size_of(description.storage)) {}

int64_t packed_size(const Description& description) {
  if (!is_valid(description)) reject("the activation and the storage must suit the form");
  return Layout(description).bytes;
}

void write_packed(const Description& description, const Weights& weights,
                  const cpu::KernelSet& kernels, std::span<std::byte> target) {
  const Layout layout(description);
  const std::vector<int64_t> taps = tap_order(description.form);
  const int64_t columns = layout.products * layout.columns;
  std::ranges::fill(target, std::byte{0});
  auto* const constants = reinterpret_cast<float*>(&target[cpu::kPackedHeaderBytes]);
  auto* const panels = reinterpret_cast<std::byte*>(constants + layout.constants);
  cpu::StoredPanel panel(std::ssize(taps) * layout.channels, description.storage);
  for (int64_t first = 0; first < columns; first += kStoredWidth) {
    for (int64_t lane = 0; lane < kStoredWidth; ++lane) {
      const int64_t row = row_in(description, layout, first + lane);
      if (row < 0) break;
      constants[first + lane] = weights.bias[row];
      if (layout.constants > columns) constants[columns + first + lane] = weights.slopes[row];
      if (weights.grids != nullptr) panel.set_grid(lane, weights.grids[row]);
      int64_t term = 0;
      for (const int64_t tap : taps) {
        for (int64_t channel = 0; channel < layout.channels; ++channel) {
          panel.at(term++, lane) =
              weights.weight[(row * layout.channels + channel) * std::ssize(taps) + tap];
        }
      }
    }
    panel.write(kernels,
                panels + first / kStoredWidth * layout.panel * size_of(description.storage));
  }
  std::memcpy(&target[cpu::kPackedKindOffset], &description, sizeof(description));
  cpu::seal_packed(target);
}

bool is_feedforward(std::span<const std::byte> bytes) {
  cpu::check_packed_version(bytes);
  return bytes[cpu::kPackedKindOffset] == std::byte{Description::kKind};
}

Layer read_packed(std::span<const std::byte> bytes) {
  if (!is_feedforward(bytes)) reject("packed must be of a convolution or a linear layer");
  Description description{};
  std::memcpy(&description, &bytes[cpu::kPackedKindOffset], sizeof(description));
  if (!is_valid(description)) reject("packed is damaged: its header describes no layer");
  const Layout layout(description);
  cpu::check_packed_size(bytes, layout.bytes);
  const auto* const constants = reinterpret_cast<const float*>(&bytes[cpu::kPackedHeaderBytes]);
  return {description, layout, constants,
          reinterpret_cast<const std::byte*>(constants + layout.constants)};
}

}  // namespace onnxrnn::feedforward
