#include "cpu/packed.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace onnxrnn::cpu {
namespace {

constexpr std::array<char, 8> kMagic{'O', 'N', 'N', 'X', 'R', 'N', 'N', 'P'};
constexpr uint32_t kVersion = 1;
enum Flag : uint8_t { kInputForget = 1, kHasPeepholes = 2 };

struct Header {
  struct Function {
    uint32_t kind;
    float alpha;
    float beta;
  };

  std::array<char, 8> magic;
  uint32_t version;
  uint8_t cell;
  uint8_t storage;
  uint8_t direction;
  uint8_t flags;
  int64_t input;
  int64_t hidden;
  int64_t output;
  float clip;
  std::array<std::array<Function, 3>, 2> activations;
  uint32_t reserved;
  uint64_t checksum;
};
static_assert(sizeof(Header) == kPackedHeaderBytes && offsetof(Header, cell) == kPackedKindOffset &&
              std::endian::native == std::endian::little);

const CellSpec& spec_of(CellKind cell, const KernelSet& kernels) {
  return kernels.single.cells[static_cast<int>(cell)].spec;
}

const ProductSpec& product_of(const CellSpec& spec, int index) {
  return index == 0 ? spec.input : spec.stages[index - 1];
}

PackedSections sections_of(const CellSpec& spec, const Sizes<int64_t>& sizes, ElementType storage) {
  PackedSections sections;
  sections.constant_width = round_up(sizes.hidden, kStoredWidth);
  sections.bytes = spec.constants * sections.constant_width * int64_t{sizeof(float)};
  for (int index = 0; index <= spec.stages.count; ++index) {
    const int64_t units = index == spec.stages.count ? sizes.output : sizes.hidden;
    const int64_t depth = std::array{sizes.input, sizes.output, sizes.hidden}[index];
    sections.layouts[index] = {product_of(spec, index).gates.count, units,  depth, kStoredWidth,
                               panel_stride(depth, storage),        storage};
    sections.offsets[index] = sections.bytes;
    sections.bytes += round_up(sections.layouts[index].bytes_for(units), kCacheLine);
  }
  return sections;
}

Header header_of(std::span<const std::byte> bytes) {
  Header header{};
  if (bytes.size() >= sizeof(header)) std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.magic != kMagic) {
    reject("packed must come from onnxrnn.prepack or onnxrnn.freeze, got ", bytes.size(),
           " bytes that are truncated, damaged or something else");
  }
  if (header.version > kVersion) {
    reject("packed has format version ", header.version, ", and this onnxrnn reads up to ",
           kVersion, ": upgrade it, or pack the weights again");
  }
  return header;
}

bool is_valid(const Header& header) {
  const auto is_function = [](const Header::Function& function) {
    return function.kind <= static_cast<uint32_t>(ActivationKind::Softplus);
  };
  const auto cell = static_cast<CellKind>(header.cell);
  const auto storage = static_cast<ElementType>(header.storage);
  return header.version == kVersion && cell <= CellKind::ProjectedLstm && is_storage(storage) &&
         static_cast<Direction>(header.direction) <= Direction::Bidirectional &&
         header.flags <= (is_lstm(cell) ? kInputForget | kHasPeepholes : 0) &&
         std::min({header.input, header.hidden, header.output}) >= 0 &&
         std::max({header.input, header.hidden, header.output}) <= most_depth(storage) &&
         (header.output == header.hidden || cell == CellKind::ProjectedLstm) && header.clip >= 0 &&
         std::ranges::all_of(header.activations[0], is_function) &&
         std::ranges::all_of(header.activations[1], is_function) && header.reserved == 0;
}

Header header_for(const Problem& problem, ElementType storage) {
  const Layer& layer = problem.layer;
  const bool peepholes = problem.views[0][kPeepholes].data != nullptr;
  Header header{kMagic,
                kVersion,
                static_cast<uint8_t>(layer.cell),
                static_cast<uint8_t>(storage),
                static_cast<uint8_t>(layer.direction),
                static_cast<uint8_t>((layer.input_forget ? kInputForget : 0) |
                                     (peepholes ? kHasPeepholes : 0)),
                problem.sizes.input,
                problem.sizes.hidden,
                problem.sizes.output,
                static_cast<float>(layer.clip),
                {},
                0,
                0};
  for (int direction = 0; direction < 2; ++direction) {
    for (int i = 0; i < 3; ++i) {
      const auto [kind, alpha, beta] = layer.activations[direction][i];
      header.activations[direction][i] = {static_cast<uint32_t>(kind), static_cast<float>(alpha),
                                          static_cast<float>(beta)};
    }
  }
  if (!is_valid(header)) {
    reject("the input and hidden sizes must be at most ", most_depth(storage),
           " with these weights, got ", header.input, " and ", header.hidden);
  }
  return header;
}

float element_of(const View& view, int64_t row, int64_t column) {
  return static_cast<const float*>(view.data)[row * view.row + column * view.column];
}

void write_constants(const Problem& problem, int direction, const CellSpec& spec, int64_t width,
                     float* target) {
  for (const Term& term : spec.terms) {
    const View& source = problem.views[direction][term.operand];
    const int64_t first = problem.layer.block_of(term.operand, term.gate) * problem.sizes.hidden;
    for (int64_t unit = 0; source.data != nullptr && unit < problem.sizes.hidden; ++unit) {
      target[term.constant * width + unit] += element_of(source, 0, first + unit);
    }
  }
}

void write_panels(const Problem& problem, int direction, const ProductSpec& product,
                  const PanelLayout& layout, const Grid* grids, const KernelSet& kernels,
                  std::byte* target) {
  const View& source = problem.views[direction][product.matrix];
  const int64_t hidden = problem.sizes.hidden;
  StoredPanel panel(layout.depth, layout.type);
  for (int64_t first = 0; first < layout.units; first += layout.width) {
    const int64_t count = std::min(layout.width, layout.units - first);
    for (int64_t column = 0; column < layout.gates * count; ++column) {
      const int block =
          problem.layer.block_of(product.matrix, product.gates[static_cast<int>(column / count)]);
      const int64_t row = block * hidden + first + column % count;
      const int64_t lane = column % layout.width;
      for (int64_t k = 0; k < layout.depth; ++k) panel.at(k, lane) = element_of(source, row, k);
      if (grids != nullptr)
        panel.set_grid(lane, grids[direction * hidden * problem.layer.gates() + row]);
      if (lane + 1 == layout.width || column + 1 == layout.gates * count) {
        panel.write(kernels, target);
        target += layout.stride * size_of(layout.type);
      }
    }
  }
}

}  // namespace

int64_t packed_size(const Problem& problem, ElementType storage, const KernelSet& kernels) {
  const Header header = header_for(problem, storage);  // which checks the sizes
  const CellSpec& spec = spec_of(problem.layer.cell, kernels);
  return int64_t{sizeof(header)} +
         problem.layer.directions() * sections_of(spec, problem.sizes, storage).bytes;
}

void write_packed(const Problem& problem, ElementType storage, const KernelSet& kernels,
                  std::span<std::byte> target, std::array<const Grid*, 2> grids) {
  const Header header = header_for(problem, storage);
  const CellSpec& spec = spec_of(problem.layer.cell, kernels);
  const PackedSections sections = sections_of(spec, problem.sizes, storage);
  std::ranges::fill(target, std::byte{0});
  for (int direction = 0; direction < problem.layer.directions(); ++direction) {
    std::byte* const own = target.data() + sizeof(header) + direction * sections.bytes;
    write_constants(problem, direction, spec, sections.constant_width,
                    reinterpret_cast<float*>(own));
    for (int index = 0; index <= spec.stages.count; ++index) {
      const ProductSpec& product = product_of(spec, index);
      write_panels(problem, direction, product, sections.layouts[index],
                   product.matrix == kProjection ? nullptr : grids[product.matrix == kR ? 1 : 0],
                   kernels, own + sections.offsets[index]);
    }
  }
  std::memcpy(target.data(), &header, sizeof(header));
  seal_packed(target);
}

PackedLayer read_packed(std::span<const std::byte> bytes, const KernelSet& kernels) {
  const Header header = header_of(bytes);
  if (!is_valid(header)) reject("packed is damaged: its header describes no layer");
  PackedLayer packed;
  Layer& layer = packed.layer;
  layer.cell = static_cast<CellKind>(header.cell);
  layer.direction = static_cast<Direction>(header.direction);
  layer.clip = header.clip;
  layer.input_forget = (header.flags & kInputForget) != 0;
  for (int direction = 0; direction < 2; ++direction) {
    for (int i = 0; i < 3; ++i) {
      const auto [kind, alpha, beta] = header.activations[direction][i];
      layer.activations[direction][i] = {static_cast<ActivationKind>(kind), alpha, beta};
    }
  }
  packed.sizes = {0, 0, header.input, header.hidden, header.output};
  packed.peepholes = (header.flags & kHasPeepholes) != 0;
  packed.sections = sections_of(spec_of(layer.cell, kernels), packed.sizes,
                                static_cast<ElementType>(header.storage));
  packed.body = bytes.data() + sizeof(header);
  check_packed_size(bytes, kPackedHeaderBytes + layer.directions() * packed.sections.bytes);
  return packed;
}

// Fletcher's sums over 32-bit words, which leave room for carries. The header's own is left out.
uint64_t checksum_of(std::span<const std::byte> bytes) {
  uint64_t sum = 0;
  uint64_t sum_of_sums = 0;
  for (const auto part : {bytes.first(offsetof(Header, checksum)), bytes.subspan(sizeof(Header))}) {
    for (size_t offset = 0; offset < part.size(); offset += sizeof(uint32_t)) {
      uint32_t word = 0;
      std::memcpy(&word, &part[offset], sizeof(word));
      sum += word;
      sum_of_sums += sum;
    }
  }
  return sum ^ std::rotl(sum_of_sums, 32);
}

void seal_packed(std::span<std::byte> target) {
  std::memcpy(target.data(), kMagic.data(), sizeof(kMagic));
  std::memcpy(&target[offsetof(Header, version)], &kVersion, sizeof(kVersion));
  const uint64_t checksum = checksum_of(target);
  std::memcpy(&target[offsetof(Header, checksum)], &checksum, sizeof(checksum));
}

void check_packed_version(std::span<const std::byte> bytes) {
  header_of(bytes);
}

void check_packed_size(std::span<const std::byte> bytes, int64_t expected) {
  if (std::ssize(bytes) != expected) {
    reject("packed is truncated or damaged: its header calls for ", expected, " bytes, got ",
           bytes.size());
  }
}

void check_packed_sum(std::span<const std::byte> bytes) {
  if (header_of(bytes).checksum != checksum_of(bytes)) {
    reject("packed is damaged: its checksum is wrong. Pack the weights again.");
  }
}

}  // namespace onnxrnn::cpu
