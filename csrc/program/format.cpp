// Reads and verifies a program's bytes.

#include <cstring>

#include "program/arithmetic.h"
#include "program/layers.h"
#include "program/map.h"
#include "program/moves.h"
#include "program/program.h"
#include "program/sums.h"

namespace onnxrnn::program {
namespace {

constexpr std::array<char, 8> kMagic{'O', 'N', 'N', 'X', 'R', 'N', 'N', 'S'};
constexpr int64_t kVersion = 1;
constexpr int64_t kMostArena = int64_t{1} << 36;

// The constants follow, then the code, and then notes that only Python reads.
struct Header {
  std::array<char, 8> magic;
  int64_t version;
  std::array<int64_t, 3> sizes;
  std::array<int64_t, 10> reserved;
  uint64_t checksum;
};
static_assert(sizeof(Header) == cpu::kPackedHeaderBytes);

struct Kind {
  const char* name;
  std::unique_ptr<Instruction> (*read)(Reader&);
};

template <class Class>
constexpr Kind kind() {
  return {Class::kName, [](Reader& read) -> std::unique_ptr<Instruction> {
            return std::make_unique<Class>(read);
          }};
}

// Its first field says whether it computes in float or in double.
template <template <class> class Class>
constexpr Kind typed_kind() {
  return {Class<float>::kName, [](Reader& read) {
            const bool is_wide = read.number(0, 1, "the type of the arithmetic") == 1;
            return (is_wide ? kind<Class<double>>() : kind<Class<float>>()).read(read);
          }};
}

// Saved programs hold places in this list, so add to its end.
constexpr std::array kKinds{kind<Copy>(),         kind<Shuffle>(),      typed_kind<Gather>(),
                            typed_kind<Map>(),    typed_kind<Reduce>(), typed_kind<Product>(),
                            typed_kind<Random>(), typed_kind<Check>(),  kind<Feedforward>(),
                            kind<Recurrent>(),    typed_kind<Add>(),    typed_kind<AddProduct>(),
                            typed_kind<Scatter>()};

Header checked_header(std::span<const std::byte> bytes) {
  Header header{};
  if (bytes.size() >= sizeof(header)) std::memcpy(&header, bytes.data(), sizeof(header));
  if (header.magic != kMagic) {
    reject("the program must come from onnxrnn.fuse, got ", bytes.size(),
           " bytes that are truncated, damaged or something else");
  }
  if (header.version > kVersion) {
    reject("the program has format version ", header.version, ", and this onnxrnn reads up to ",
           kVersion, ": upgrade it, or fuse the model again");
  }
  int64_t left = std::ssize(bytes) - int64_t{sizeof(header)};
  bool fits = header.version == kVersion;
  for (const int64_t size : header.sizes) {
    fits = fits && size >= 0 && size <= left && size % 8 == 0;
    if (fits) left -= size;
  }
  if (!fits || left != 0) {
    reject("the program is truncated or damaged: its header does not describe its ", bytes.size(),
           " bytes");
  }
  if (header.checksum != cpu::checksum_of(bytes)) {
    reject("the program is damaged: its checksum is wrong");
  }
  return header;
}

}  // namespace

std::vector<std::string> instruction_names() {
  std::vector<std::string> names;
  names.reserve(kKinds.size());
  for (const Kind& each : kKinds) names.emplace_back(each.name);
  return names;
}

Program::Program(std::span<const std::byte> bytes, const cpu::KernelSet& kernels) {
  const Header header = checked_header(bytes);
  constants_ = bytes.subspan(sizeof(header), header.sizes[0]);
  Reader read(bytes.subspan(sizeof(header) + header.sizes[0], header.sizes[1]), constants_,
              kernels);
  try {
    read_code(read);
  } catch (const ArgumentError& error) {
    reject("the program is damaged after ", instructions_.size(), " instructions: ", error.what());
  }
  work_ = read.work;
  temporaries_ = read.temporaries;
  // More rows share each reading of the weights, until their own values crowd the cache as much.
  constexpr int64_t kSmallCache = 128 << 10;
  block_rows_ =
      std::clamp<int64_t>(std::max(kSmallCache, std::ssize(constants_) / 2) / arena_row_, 1, 48);
}

void Program::read_code(Reader& read) {
  const int64_t arena = read.number(0, kMostArena, "the size of the arena");
  arena_row_ = cpu::stride_for<std::byte>(arena);
  read.regions.push_back({arena, true});
  for (const bool is_output : {false, true}) {
    inputs_ = ports_.size();
    for (int64_t left = read.count("the number of ports"); left > 0; --left) {
      ports_.push_back({read.text(), read.type(), read.shape(0, kMaxRank, 0)});
      read.regions.push_back({ports_.back().bytes(), is_output});
    }
  }
  is_random_ = read.number(0, inputs_ > 0 ? 1 : 0, "the number of seeds") == 1;
  Reader::require(
      !is_random_ || (inputs().back().type == Type::Int64 && inputs().back().shape.rank == 0),
      "a seed that is one int64");
  for (int64_t left = read.count("the number of instructions"); left > 0; --left) {
    const Kind& kind = kKinds[read.number(0, kKinds.size() - 1, "an instruction's number")];
    instructions_.push_back(kind.read(read));
  }
  Reader::require(read.is_done(), "no code after the last one");
}

}  // namespace onnxrnn::program
