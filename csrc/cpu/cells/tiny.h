#pragma once

// The whole time loop of a tiny layer, with its sums and states in registers. A step is then little
// more than its chain of dependent instructions. The cells run as they are, on a site that spans
// all the units of one or two sequences.

#include <algorithm>
#include <array>

#include "cpu/cells/site.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// Several vectors as one value. Each operation is issued for all of them, so their latencies
// overlap.
template <int Count>
struct Many {
  std::array<Vec<float>, Count> parts;

  template <class Part>
  ONNXRNN_INLINE static Many of(const Part& part) {
    Many result;
    unroll<Count>(ONNXRNN_EACH(i) { result.parts[i] = part(i); });
    return result;
  }
  ONNXRNN_INLINE Many operator+(const Many& other) const {
    return of(ONNXRNN_EACH(i) { return parts[i] + other.parts[i]; });
  }
  ONNXRNN_INLINE Many operator*(const Many& other) const {
    return of(ONNXRNN_EACH(i) { return parts[i] * other.parts[i]; });
  }
  ONNXRNN_INLINE void operator+=(float term) {
    ONNXRNN_FOR (i, Count) {
      parts[i] += term;
    }
  }
};

template <int Count>
ONNXRNN_INLINE Many<Count> operator-(float whole, const Many<Count>& x) {
  return Many<Count>::of(ONNXRNN_EACH(i) { return whole - x.parts[i]; });
}

template <int Count>
ONNXRNN_INLINE Many<Count> fma(Many<Count> a, Many<Count> b, Many<Count> c) {
  return Many<Count>::of(ONNXRNN_EACH(i) { return fma(a.parts[i], b.parts[i], c.parts[i]); });
}

template <int Count>
ONNXRNN_INLINE Many<Count> clamp(Many<Count> x, float low, float high) {
  return Many<Count>::of(ONNXRNN_EACH(i) { return clamp(x.parts[i], low, high); });
}

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): of constants below 1,000

// The layer has at most Halves half vectors of units, and the default attributes.
template <class Cell, int Halves, int Rows>
class TinySite {
  static constexpr int kWidth = kLanes<float>;
  static constexpr int kVectors = (Halves + 1) / 2;
  static_assert(std::ranges::all_of(Cell::kSpec.states,
                                    [](const State& state) { return state.plane < kOwnPlanes; }),
                "a TinyRun has room for no states but h and c");

 public:
  using V = Many<Rows * kVectors>;
  static constexpr struct {
    float forget_bias = -0.0F;  // which the compiler need not add
    float cell_clip = 0;
    bool cells_traced = false;
  } options{};

  ONNXRNN_INLINE explicit TinySite(const TinyRun& run) : run_(run) {
    ONNXRNN_FOR (v, kVectors) {
      const int64_t first = v * kWidth & -run.group;
      input_offsets_[v] = first * Cell::kSpec.input.gates.count + v * kWidth - first;
      input_gates_[v] = first + run.group > run.units ? run.last_input_gate : run.group;
    }
  }

  ONNXRNN_INLINE void run_steps() {
    const Mask<float> last_units = first_lanes<float>(run_.units - (kVectors - 1) * kWidth);
    // Every unit's value is broadcast from memory, so the lanes past the last must hold zeros.
    const auto publish = [&](float* target, V value) __attribute__((always_inline)) {
      ONNXRNN_FOR (r, Rows) {
        Vec<float>& last = value.parts[(r + 1) * kVectors - 1];
        last = keep(last_units, last);
      }
      store_all(target, value);
    };
    planes_[kHidden] = load_all(run_.hidden);
    planes_[kCell] = load_all(run_.cell);
    publish(run_.hidden, planes_[kHidden]);
    for (int64_t left = run_.steps; left > 0; --left) {
      multiply<0>(run_.hidden);
      Cell::template forward<0>(*this);
      if constexpr (Cell::kSpec.stages.count == 2) {
        publish(run_.spare, planes_[Cell::kSpec.stages[1].plane]);
        multiply<1>(run_.spare);
        Cell::template forward<1>(*this);
      }
      planes_[kHidden] = planes_[kNextHidden];
      run_.hidden += Rows * kVectors * kWidth;
      publish(run_.hidden, planes_[kHidden]);
      run_.inputs += Rows * run_.input_row;
      if (run_.records != nullptr) run_.records += run_.record_step;
    }
    store_all(run_.cell, planes_[kCell]);
  }

  static constexpr bool has_peepholes() { return false; }
  static constexpr bool has_input_forget() { return false; }
  static constexpr bool has_cell_clip() { return false; }
  static constexpr bool has_gates_traced() { return false; }

  ONNXRNN_INLINE V input(int gate) const {
    return V::of(ONNXRNN_EACH(i) {
      return load(run_.inputs + i / kVectors * run_.input_row + input_offsets_[i % kVectors] +
                  gate * input_gates_[i % kVectors]);
    });
  }
  ONNXRNN_INLINE V constant(int index) const {
    return V::of(ONNXRNN_EACH(i) {
      return load(run_.constants + index * run_.width + i % kVectors * kWidth);
    });
  }
  ONNXRNN_INLINE V product(int gate) const { return products_[gate]; }
  ONNXRNN_INLINE V plane(int index) const { return planes_[index]; }
  ONNXRNN_INLINE void set_plane(int index, V value) const { planes_[index] = value; }
  ONNXRNN_INLINE void save(int index, V value) const {
    if (run_.records == nullptr) [[likely]] {
      return;
    }
    ONNXRNN_FOR (i, Rows * kVectors) {
      store(run_.records + i / kVectors * run_.record_row + index * run_.width +
                i % kVectors * kWidth,
            value.parts[i]);
    }
  }
  template <Role As>
  ONNXRNN_INLINE V apply(V x) const {
    return V::of(ONNXRNN_EACH(i) { return activate_usual<As.usual>(x.parts[i]); });
  }

 private:
  ONNXRNN_INLINE static V load_all(const float* source) {
    return V::of(ONNXRNN_EACH(i) { return load(source + i * kWidth); });
  }
  ONNXRNN_INLINE static void store_all(float* target, V value) {
    ONNXRNN_FOR (i, Rows * kVectors) {
      store(target + i * kWidth, value.parts[i]);
    }
  }

  template <int Stage>
  ONNXRNN_INLINE void multiply(const float* operand) {
    constexpr int kGates = Cell::kSpec.stages[Stage].gates.count;
    constexpr int kWhole = Halves / 2;
    constexpr int kColumns = tiny_columns(kGates, Halves);
    // Few columns are summed in several chains. Their number must not depend on Rows.
    constexpr int kChains = kColumns <= 3 ? 4 : (kColumns <= 6 ? 2 : 1);
    constexpr int kMost = (kRegisters - 4) / (Rows * kChains);
    constexpr int kPasses = (kColumns + kMost - 1) / kMost;
    std::array<std::array<Vec<float>, kColumns>, Rows> totals;
    unroll<kPasses>(ONNXRNN_EACH(pass) {
      constexpr int kFirst = kColumns * pass / kPasses;
      constexpr int kCount = kColumns * (pass + 1) / kPasses - kFirst;
      std::array<std::array<std::array<Vec<float>, kChains>, kCount>, Rows> sums{};
      const float* weights = run_.weights[Stage] + kFirst * kWidth;
      for (int64_t k = 0; k < run_.units; k += kTinyDepthGrain) {
        ONNXRNN_FOR (term, kTinyDepthGrain) {
          std::array<Vec<float>, Rows> values;
          ONNXRNN_FOR (r, Rows) {
            values[r] = splat(operand[r * kVectors * kWidth + k + term]);
          }
          ONNXRNN_FOR (c, kCount) {
            const Vec<float> weight = load(weights + (term * (kColumns + 1) + c) * kWidth);
            ONNXRNN_FOR (r, Rows) {
              if constexpr (Rows == 1) {  // which leaves the load to the same instruction
                sums[r][c][term % kChains] = fma(values[r], weight, sums[r][c][term % kChains]);
              } else {
                accumulate(sums[r][c][term % kChains], values[r], weight);
              }
            }
          }
        }
        advance(weights, kTinyDepthGrain * (kColumns + 1) * kWidth);
      }
      ONNXRNN_FOR (i, Rows * kCount) {
        auto& chains = sums[i / kCount][i % kCount];
        if constexpr (kChains == 4) chains = {chains[0] + chains[2], chains[1] + chains[3]};
        if constexpr (kChains > 1) chains[0] += chains[1];
        totals[i / kCount][kFirst + i % kCount] = chains[0];
      }
    });
    unroll<kGates>(ONNXRNN_EACH(gate) {
      products_[gate] = V::of(ONNXRNN_EACH(i) {
        const auto& own = totals[i / kVectors];
        if constexpr (i % kVectors < kWhole) {
          return own[gate * kWhole + i % kVectors];
        } else {
          const Vec<float> pair = own[kGates * kWhole + gate / 2];
          return gate % 2 == 0 ? pair : interleave<kWidth, kWidth / 2, 1>(pair, pair);
        }
      });
    });
  }

  TinyRun run_;
  std::array<int64_t, kVectors> input_offsets_;
  std::array<int64_t, kVectors> input_gates_;
  std::array<V, 4> products_;
  mutable std::array<V, Cell::kSpec.planes> planes_;
};

// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)

template <class Cell, int Halves, int Rows>
void run_tiny(const TinyRun& run) {
  TinySite<Cell, Halves, Rows>(run).run_steps();
}

// Only the widest vectors gain from a half one. Two sequences go together where registers allow.
template <class Cell>
constexpr TinyKernels tiny_kernels() noexcept {
  constexpr int kStep = kLanes<float> == 16 ? 1 : 2;
  TinyKernels kernels{};
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    ((kernels[Index] = {(Index + 1) * kStep, run_tiny<Cell, (Index + 1) * kStep, 1>, nullptr}),
     ...);
  }(std::make_integer_sequence<int, std::tuple_size_v<TinyKernels>>{});
  [&]<int... Index>(std::integer_sequence<int, Index...>) {
    ((kernels[Index].pair = run_tiny<Cell, (Index + 1) * kStep, 2>), ...);
  }(std::make_integer_sequence<int, kStep == 1 ? 5 : 2>{});
  return kernels;
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
