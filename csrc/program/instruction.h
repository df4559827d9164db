#pragma once

// What an instruction is made from, and what it runs on.
//
// An instruction is a class whose constructor reads its fields from a Reader. The reader hands out
// only views that lie inside their regions, so a program that has been read cannot stray.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "cpu/float_mode.h"
#include "cpu/machine.h"
#include "cpu/range.h"

namespace onnxrnn::program {

// Saved programs and onnxrnn.h hold these numbers. Arithmetic is in the first two.
enum class Type : uint8_t { Float32, Float64, Bool, UInt8, Int8, Int16, Int32, Int64 };
inline constexpr std::array<const char*, 8> kTypeNames{"float32", "float64", "bool",  "uint8",
                                                       "int8",    "int16",   "int32", "int64"};

constexpr int64_t size_of(Type type) {
  return std::array{4, 8, 1, 1, 1, 2, 4, 8}[static_cast<int>(type)];
}

inline constexpr int kMaxRank = 8;
using Extents = std::array<int64_t, kMaxRank>;

struct Shape {
  int rank = 0;
  Extents sizes{};

  int64_t elements() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= sizes[axis];
    return product;
  }
  int64_t from_end(int axis) const { return sizes[rank - axis]; }
};

// The memory that views lie in. The ports follow: first the inputs, then the outputs.
enum RegionNumber : uint8_t { kConstants, kArena, kFirstPort };

struct Region {
  std::byte* data;
  int64_t row;  // bytes from one row's copy to the next; 0 where all rows share one
};

struct View {
  int64_t region = 0;
  Type type = Type::Float32;
  int64_t offset = 0;  // in elements, as the strides are
  Extents strides{};
};

// One run of the instructions, on some rows.
struct Frame {
  const Region* regions;
  int64_t rows;
  const cpu::Machine& machine;
  std::byte* temporaries;       // for the instruction that is running
  double work_of_thread;        // the least that repays one, in multiply-adds
  bool is_trial = false;        // which must take as much memory as any data could
  const char* fault = nullptr;  // what was wrong with the data. The run goes on, in bounds.

  void fail(const char* message) {
    if (fault == nullptr) fault = message;  // any later one may only follow from it
  }
  int parts_for(double work) const {
    if (machine.threads == 1) return 1;
    return static_cast<int>(std::clamp<double>(work / work_of_thread, 1, machine.threads));
  }
  // Calls body(part) for each part, on the threads.
  template <class Body>
  void in_parts(int parts, const Body& body) const {
    if (parts == 1) return body(0);
    machine.run(parts, [&](int part) {
      const cpu::KernelFloatMode mode;
      body(part);
    });
  }
  template <class T>
  T* at(const View& view, int64_t row = 0) const {
    const Region& region = regions[view.region];
    return reinterpret_cast<T*>(region.data + row * region.row) + view.offset;
  }
  template <class T>
  int64_t row_stride(const View& view) const {
    return regions[view.region].row / int64_t{sizeof(T)};
  }
};

class Instruction {
 public:
  Instruction() = default;
  Instruction(const Instruction&) = delete;
  Instruction& operator=(const Instruction&) = delete;
  virtual ~Instruction() = default;

  virtual void run(Frame& frame) const = 0;
};

// Reads a program's code. Every method throws ArgumentError.
class Reader {
 public:
  struct Bounds {
    int64_t bytes;
    bool is_writable;
  };

  Reader(std::span<const std::byte> code, std::span<const std::byte> constants,
         const cpu::KernelSet& kernels);

  int64_t number(int64_t low, int64_t high, const char* what);
  // Of items that each take a word or more.
  int64_t count(const char* what) { return number(0, std::ssize(code_) / 8, what); }
  double real();
  std::string text();
  Type type() { return static_cast<Type>(number(0, kTypeNames.size() - 1, "a type")); }
  Shape shape(int least_rank, int most_rank, int64_t least_size = 1);
  View source(const Shape& shape, bool may_go_back = false);
  View target(const Shape& shape);
  // Some of the constants, from the start of a cache line.
  std::span<const std::byte> bytes();

  static void require(bool holds, const char* what) {
    if (!holds) reject("it must have ", what);
  }
  bool is_done() const { return code_.empty(); }

  const cpu::KernelSet& kernels;
  std::vector<Bounds> regions;
  double work = 0;          // of a row, in multiply-adds
  int64_t temporaries = 0;  // bytes

 private:
  int64_t word();

  std::span<const std::byte> code_;
  std::span<const std::byte> constants_;
};

// Calls body(index) for each index of the first `rank` axes.
template <class Body>
void for_each_index(const Shape& shape, int rank, const Body& body) {
  Extents index{};
  for (int axis = 0; axis >= 0;) {
    body(index);
    for (axis = rank - 1; axis >= 0 && ++index[axis] == shape.sizes[axis]; --axis) index[axis] = 0;
  }
}

inline int64_t offset_of(const View& view, const Extents& index, int rank) {
  int64_t offset = 0;
  for (int axis = 0; axis < rank; ++axis) offset += index[axis] * view.strides[axis];
  return offset;
}

template <class T>
inline constexpr Type kTypeOf = sizeof(T) == 4 ? Type::Float32 : Type::Float64;

template <class T>
const cpu::ArrayKernelsOf<T>& arrays_of(const cpu::KernelSet& kernels) {
  if constexpr (sizeof(T) == 4) {
    return kernels.arrays->single;
  } else {
    return kernels.arrays->wide;
  }
}

template <class T>
const cpu::Kernels<T>& products_of(const cpu::KernelSet& kernels) {
  if constexpr (sizeof(T) == 4) {
    return kernels.single;
  } else {
    return kernels.wide;
  }
}

// Roughly what an element of a copy or a pointwise function costs, in multiply-adds.
inline constexpr double kWorkOfElement = 6;

}  // namespace onnxrnn::program
