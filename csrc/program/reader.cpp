#include <bit>
#include <cstring>

#include "cpu/range.h"
#include "program/instruction.h"

namespace onnxrnn::program {
namespace {

// Of a shape, so that no product of a size and a stride overflows.
constexpr int64_t kMostElements = (int64_t{1} << 31) - 1;

}  // namespace

Reader::Reader(std::span<const std::byte> code, std::span<const std::byte> constants,
               const cpu::KernelSet& kernels)
    : kernels(kernels),
      regions{{std::ssize(constants), false}},
      code_(code),
      constants_(constants) {}

int64_t Reader::word() {
  int64_t value = 0;
  if (code_.size() < sizeof(value)) reject("its code ends early");
  std::memcpy(&value, code_.data(), sizeof(value));
  code_ = code_.subspan(sizeof(value));
  return value;
}

int64_t Reader::number(int64_t low, int64_t high, const char* what) {
  const int64_t value = word();
  if (value < low || value > high) reject(what, " must be in [", low, ", ", high, "], got ", value);
  return value;
}

double Reader::real() {
  return std::bit_cast<double>(word());
}

std::string Reader::text() {
  const int64_t size = number(0, std::ssize(code_) - 8, "the length of a text");
  std::string result(reinterpret_cast<const char*>(code_.data()), size);
  code_ = code_.subspan(cpu::round_up(size, 8));
  return result;
}

Shape Reader::shape(int least_rank, int most_rank, int64_t least_size) {
  Shape shape{.rank = static_cast<int>(number(least_rank, most_rank, "a rank"))};
  int64_t room = kMostElements;
  for (int axis = 0; axis < shape.rank; ++axis) {
    shape.sizes[axis] = number(least_size, room, "a size");
    room /= std::max<int64_t>(shape.sizes[axis], 1);
  }
  return shape;
}

View Reader::source(const Shape& shape, bool may_go_back) {
  View view{.region = number(0, std::ssize(regions) - 1, "a region"), .type = type()};
  const int64_t last = regions[view.region].bytes / size_of(view.type) - 1;
  view.offset = number(0, last, "an offset");
  int64_t lowest = view.offset;
  int64_t highest = view.offset;
  for (int axis = 0; axis < shape.rank; ++axis) {
    view.strides[axis] = number(may_go_back ? -kMostElements : 0, kMostElements, "a stride");
    (view.strides[axis] < 0 ? lowest : highest) += view.strides[axis] * (shape.sizes[axis] - 1);
    require(lowest >= 0 && highest <= last, "views that lie inside their regions");
  }
  return view;
}

View Reader::target(const Shape& shape) {
  const View view = source(shape);
  require(regions[view.region].is_writable, "targets in the arena or the outputs");
  return view;
}

std::span<const std::byte> Reader::bytes() {
  const int64_t offset = number(0, std::ssize(constants_), "the place of a constant");
  require(offset % cpu::kCacheLine == 0, "packed constants on cache lines");
  return constants_.subspan(offset, number(0, std::ssize(constants_) - offset, "its size"));
}

}  // namespace onnxrnn::program
