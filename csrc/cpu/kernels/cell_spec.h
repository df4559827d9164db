#pragma once

// How a cell describes itself to the drivers.
//
// A step is one or two stages. A stage multiplies a plane by some gates of a matrix, then runs the
// cell's pointwise arithmetic on the result. A cell keeps its values in four kinds of place:
//   planes     one row for each sequence: states, and what passes between stages and ports;
//              in the backward pass, their gradients
//   constants  one value for each unit: biases and peepholes
//   saved      what the forward pass records of each step for the backward pass
//   slots      gradients of the products' results, and each step's share of the constants'

#include <array>
#include <initializer_list>

#include "core/layer.h"

namespace onnxrnn::cpu {

inline constexpr int kMaxStages = 2;
inline constexpr int kMaxPlanes = 10;

// The planes that the drivers know. A cell numbers its own from kOwnPlanes.
enum Plane : uint8_t { kHidden, kNextHidden, kCell, kOwnPlanes };

// A constexpr list of at most Capacity items.
template <class Item, int Capacity>
struct List {
  std::array<Item, Capacity> items{};
  int count = 0;

  constexpr List() = default;
  constexpr List(std::initializer_list<Item> list) {
    for (const Item& item : list) add(item);
  }
  constexpr void add(const Item& item) { items[count++] = item; }
  constexpr const Item& operator[](int index) const { return items[index]; }
  constexpr const Item* begin() const { return items.data(); }
  constexpr const Item* end() const { return items.data() + count; }
};

struct ProductSpec {
  Operand matrix = kNoOperand;
  List<int, 4> gates{};  // in the order in which the cell reads the results
  int first_slot = 0;    // the gates' gradients fill consecutive slots
  int plane = kHidden;   // a stage's left operand
  int saved = 0;         // and where the cell records it
};

// One gate of a bias or of the peepholes. Terms with the same constant are summed.
struct Term {
  Operand operand;
  int gate;
  int constant;
  int slot;
};

// A plane that is filled from an input before a stage, or copied to an output after it.
struct Port {
  Operand operand;
  int plane;
  int stage = 0;
  int block = 0;  // which H columns of the operand
};

// A plane whose values one step hands to the next. The drivers load it, store it, zero it at a
// reset, and keep it through a step that the mask skips.
struct State {
  Operand initial;
  Operand final;
  int plane;
  int stage;  // that writes it

  // Products still read h while its successor is written. Any other state is updated in place.
  constexpr int next_plane() const { return plane == kHidden ? int{kNextHidden} : plane; }
};

// Every cell lists h, even one that never reads it: a skipped step repeats the last output.
constexpr State hidden_state(int stage = 0) {
  return {kInitialH, kFinalH, kHidden, stage};
}
inline constexpr State kCellState{kInitialC, kFinalC, kCell, 0};

struct CellSpec {
  ProductSpec input;
  List<ProductSpec, kMaxStages> stages;
  List<State, 2> states;
  List<Term, 11> terms;
  List<Port, 7> ports;
  int planes;
  int constants;
  int saved;
  int slots;

  // For gates whose two biases add up in the constant, and share the slot, of the gate's number.
  constexpr void add_biases(int gates) {
    for (int gate = 0; gate < gates; ++gate) {
      terms.add({kInputBias, gate, gate, gate});
      terms.add({kRecurrentBias, gate, gate, gate});
    }
  }
};

}  // namespace onnxrnn::cpu
