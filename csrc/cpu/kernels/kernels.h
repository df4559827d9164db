#pragma once

// What the drivers see of the vectorised code: plain structs and a table of functions for each
// instruction set. T is the type of the arithmetic, float or double. Strides count elements.

#include <array>
#include <cstdint>

#include "core/layer.h"
#include "cpu/kernels/arrays.h"
#include "cpu/kernels/cell_spec.h"
#include "cpu/kernels/windows.h"

namespace onnxrnn::cpu {

// Packed weights hold these numbers.
enum class ElementType : uint8_t { Float32, Float64, Float16, BFloat16, Int8 };
inline constexpr int kFloatTypes = 4;

constexpr int64_t size_of(ElementType type) {
  switch (type) {
    case ElementType::Float32:
      return 4;
    case ElementType::Float64:
      return 8;
    case ElementType::Float16:
    case ElementType::BFloat16:
      return 2;
    case ElementType::Int8:
      return 1;
  }
  __builtin_unreachable();
}

inline constexpr int kCacheLine = 64;

// How many columns a panel of stored weights has, on every instruction set.
inline constexpr int kStoredWidth = 16;
// Bytes before an int8 panel's weights: its columns' scales, zero points, and sums less those.
inline constexpr int64_t kInt8PanelHead = int64_t{3} * kStoredWidth * sizeof(float);

template <class T>
inline constexpr ElementType kElementTypeOf =
    sizeof(T) == 4 ? ElementType::Float32 : ElementType::Float64;

// One direction of an operand, in the caller's memory. An absent or empty one has no data.
struct View {
  void* data = nullptr;
  ElementType type = ElementType::Float32;
  int64_t time = 0;
  int64_t row = 0;
  int64_t column = 0;
};

// Memory that the caller will need next.
struct Upcoming {
  const void* data = nullptr;
  int64_t bytes = 0;
};

// C (+)= A B, with B packed into panels that are one vector wide, or kStoredWidth if it is stored.
template <class T>
struct Product {
  const T* a;  // [rows, depth]
  int64_t a_row;
  const void* b;  // [panels, depth, width]
  int64_t b_panel;
  T* c;  // [rows, columns]
  int64_t c_row;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool accumulate = false;
  bool last_first = false;  // start at the end of B, which the previous call left in cache
  const std::array<Upcoming, 2>* upcoming = nullptr;  // to prefetch while it multiplies
};

// C = A W', on weights as the caller keeps them. W's rows are contiguous and at least a vector
// long.
template <class T>
struct DotProduct {
  const T* a;  // [rows, depth]
  int64_t a_row;
  View w;  // [units, depth]
  T* c;    // [rows, vectors, lanes]
  int64_t c_row;
  int64_t c_vector;
  int64_t rows;
  int64_t units;
  int64_t depth;
  bool last_first = false;
};

// Copies source[k, j] to target[j / lanes, k, j % lanes], and zeroes the last vector's spare lanes.
template <class T>
struct Packing {
  View source;  // [depth, width]
  int64_t depth;
  int64_t width;
  T* target;
  int64_t target_panel;
  int64_t target_depth;
};

// One sequence of the batch.
struct Row {
  int64_t index;
  int64_t length;
};
inline constexpr Row kOnlyRow{0, 1};

// Moves one step of some sequences between the caller's memory and a buffer of whole vectors.
template <class T>
struct Transfer {
  View view;  // [time, row, column]
  const Row* rows;
  int64_t count;
  int64_t step;
  bool reverse;  // count steps from each sequence's end
  int64_t columns;
  T* buffer;  // [count, vectors, lanes]
  int64_t buffer_row;
  int64_t buffer_vector;
};

template <class T>
struct Function {
  ActivationKind kind;
  T alpha;
  T beta;
};

// The attributes of one direction.
template <class T>
struct CellOptions {
  std::array<Function<T>, 3> functions;
  T clip;
  T cell_clip;
  T projection_clip;
  T forget_bias;
  bool clipped;
  bool cell_clipped;
  bool input_forget;
  bool peepholes;
  bool masked;
  bool gates_traced;  // every step's gates are an output
  bool plain;         // default activations and none of the above
  bool cells_traced;
};

// The pointwise part of one stage, over some rows and a range of hidden units.
template <class T>
struct Step {
  const CellOptions<T>* options;
  int64_t rows;
  int64_t first_unit;  // a multiple of the lanes
  int64_t end_unit;
  int64_t width;                      // of one constant, saved value or gradient slot
  const T* constants;                 // [constants, width]
  std::array<T*, kMaxPlanes> planes;  // each [rows, units]
  int64_t plane_row;
  T* records;  // [rows, saved, width]; null in inference
  int64_t record_row;

  // Forward only.
  int64_t group;    // how many units lie side by side in a product's result: a power of two
  const T* inputs;  // [rows, groups, gates, group]
  int64_t input_row;
  const T* products;  // [rows, groups from first_unit, stage's gates, group]
  int64_t product_row;
  // How far apart the gates are in a last group of units that is not full.
  int64_t last_input_gate;
  int64_t last_product_gate;

  // Backward only.
  T* slots;  // [rows, slots, width]
  int64_t slot_row;
};

// Some steps of one or two sequences through a tiny layer. Fields are as in Step, and a state is
// [sequences, whole vectors of units].
struct TinyRun {
  int64_t steps;
  int64_t units;
  // For each term, up to a multiple of kTinyDepthGrain: each gate's whole vectors, then the gates'
  // half vectors, then one to spare.
  std::array<const float*, kMaxStages> weights;
  const float* constants;
  int64_t width;
  const float* inputs;  // [steps, sequences, input_row]
  int64_t input_row;
  int64_t group;
  int64_t last_input_gate;
  float* hidden;  // the state before the first step, and room for the one after each
  float* cell;
  float* spare;
  float* records;
  int64_t record_row;
  int64_t record_step;
};

inline constexpr int kTinyDepthGrain = 4;
constexpr int tiny_columns(int gates, int halves) {
  return (gates * halves + 1) / 2;
}

struct TinyKernel {
  int halves;  // how many half vectors the units fill
  void (*single)(const TinyRun&);
  void (*pair)(const TinyRun&);  // null where two sequences gain nothing
};
using TinyKernels = std::array<TinyKernel, 5>;  // the smallest first

template <class T>
struct CellKernels {
  CellSpec spec;
  std::array<void (*)(const Step<T>&), kMaxStages> forward;
  std::array<void (*)(const Step<T>&), kMaxStages> backward;
};

template <class T>
struct Kernels {
  int64_t lanes;
  int64_t tile_vectors;  // how wide the tile for many rows is
  void (*multiply)(const Product<T>&);
  std::array<void (*)(const Product<T>&), kFloatTypes> multiply_stored;  // by B's type
  void (*dot)(const DotProduct<T>&);
  void (*pack)(const Packing<T>&);
  void (*load)(const Transfer<T>&);
  void (*store)(const Transfer<T>&);
  void (*add)(const Transfer<T>&);  // view += buffer; the view holds contiguous T
  void (*add_column_sums)(const T* source, int64_t stride, int64_t rows, int64_t columns, T* sums);
  std::array<CellKernels<T>, kCellKinds> cells;
};

// How many floats' room a quantised row takes, in any instruction set's form.
[[gnu::always_inline]] constexpr int64_t quantised_row(int64_t depth) {
  return 16 + (depth + 63) / 64 * 32;
}

struct Int8Kernels {
  const char* name;
  void (*quantise)(const float* a, int64_t a_row, int64_t rows, int64_t depth, float* target);
  // Its A is quantised. It takes whole panels and the whole depth, and does not accumulate.
  void (*multiply)(const Product<float>&);
};

// The product on operands that are rounded to bfloat16, two to a float's room. Its panels are one
// vector wide.
struct PairKernels {
  // Each writes whole vectors, and the target may be the source.
  void (*round_rows)(const Matrix<const float>& a, const Matrix<float>& target, int64_t rows,
                     int64_t depth);
  void (*round_panels)(float* panels, int64_t stride, int64_t count, int64_t depth);
  void (*multiply)(const Product<float>&);
  // W is in bfloat16, and its rows fill at least a vector.
  void (*dot)(const DotProduct<float>&);
};

struct KernelSet {
  const char* name;
  Kernels<float> single;
  Kernels<double> wide;
  std::array<TinyKernels, 4> tiny;  // for the first four of CellKind
  const WindowKernels* windows;
  const Int8Kernels* int8;
  const ArrayKernels* arrays;
  const PairKernels* pairs = nullptr;

  auto stored_product(ElementType type) const {
    return type == ElementType::Int8 ? int8->multiply
                                     : single.multiply_stored[static_cast<int>(type)];
  }
};

}  // namespace onnxrnn::cpu
