// Packed weights: their results on every instruction set, and their reader on damaged bytes.

#include "core/error.h"
#include "scalar_model.h"

namespace onnxrnn::cpu {
namespace {

constexpr std::array kStorages{ElementType::Float32, ElementType::Float16, ElementType::BFloat16,
                               ElementType::Int8};

// Multiples of 1/256 below 1 are exact in every float type.
template <class T>
Sample<T> sample_of(const Shape& shape) {
  Sample<T> sample(shape);
  sample.for_each_operand([&](int d, Operand operand) {
    if (operand != kW && operand != kR && operand != kProjection) return;
    for (T& weight : sample.values[d][operand]) weight = std::trunc(weight * 256) / 256;
  });
  return sample;
}

class Packed : public EachInstructionSet {};

// One frame in blocks; a sweep; many rows; tiny layers; passes over the depth; no input.
TEST_P(Packed, MatchesTheEquationsWhicheverInstructionSetPackedIt) {
  const KernelSet& packer = *kernels_under_test().back();
  for (const Shape& shape : shapes_of({{1, 1, 5, 150},
                                       {1, 7, 37, 44},
                                       {5, 1, 3, 205},
                                       {14, 30, 9, 70},
                                       {12, 3, 1, 27},
                                       {2, 13, 341, 5},
                                       {3, 2, 0, 4}})) {
    if (shape.cell == CellKind::Sru) continue;
    SCOPED_TRACE(shape);
    Sample<double> expected = sample_of<double>(shape);
    run_scalar_model(expected);
    const Sample<float> inputs = sample_of<float>(shape);
    for (const ElementType storage : kStorages) {
      Sample<float> alone = inputs;
      Sample<float> shared = inputs;
      const auto bytes = alone.pack(packer, storage);
      ASSERT_EQ(bytes, alone.pack(*GetParam(), storage));
      check_packed_sum(bytes);
      alone.run_packed({GetParam(), 1, run_in_turn}, bytes, false);
      shared.run_packed({GetParam(), 3, run_on_new_threads}, bytes, true);
      EXPECT_TRUE(shared.values == alone.values);
      expected.for_each_operand([&](int d, Operand operand) {
        expect_close(alone.values[d][operand], expected.values[d][operand],
                     storage == ElementType::Int8 ? 5e-2 : 3e-6, operand);
      });
    }
  }
}

// Whatever the quick check lets through is run, so that a sanitizer sees any read out of bounds.
TEST_P(Packed, RefusesOrSafelyRunsAnyDamage) {
  std::mt19937 random(3);
  int runs = 0;
  for (const Shape& shape : shapes_of({{3, 2, 5, 19}})) {
    if (shape.cell == CellKind::Sru) continue;
    const auto whole =
        Sample<float>(shape).pack(*GetParam(), kStorages[random() % kStorages.size()]);
    for (int trial = 0; trial < 400; ++trial) {
      const size_t size = trial % 8 == 0 ? random() % (whole.size() + 200) : whole.size();
      std::vector<std::byte> bytes(size);
      std::copy_n(whole.begin(), std::min(size, whole.size()), bytes.begin());
      for (int changes = trial % 8 == 0 ? 0 : 1 + trial % 3; changes > 0; --changes) {
        const size_t reach = std::array<size_t, 3>{44, 128, size}[random() % 3];
        bytes[random() % reach] ^= std::byte(random() % 2 == 0 ? 1U << random() % 8 : random());
      }
      if (bytes == whole) continue;
      PackedLayer packed;
      try {
        packed = read_packed(bytes, *GetParam());
      } catch (const ArgumentError&) {
        continue;
      }
      EXPECT_THROW(check_packed_sum(bytes), ArgumentError);
      const Sizes<int64_t> sizes{3, 2, packed.sizes.input, packed.sizes.hidden,
                                 packed.sizes.output};
      Sample<float>({packed.layer.cell, sizes, packed.layer.directions() == 2})
          .run_packed({GetParam(), 1, run_in_turn}, bytes, false);
      ++runs;
    }
  }
  EXPECT_GT(runs, 100);
}

ON_EACH_INSTRUCTION_SET(Packed);

}  // namespace
}  // namespace onnxrnn::cpu
