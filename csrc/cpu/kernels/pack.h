#pragma once

// Rearranges a matrix of any strides and element type into panels.

#include <array>

#include "cpu/kernels/elements.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// Each round exchanges the off-diagonal blocks of Run by Run lanes.
template <int Run, class V, size_t Lanes>
ONNXRNN_INLINE void exchange_blocks(std::array<V, Lanes>& block) {
  if constexpr (Run < Lanes) {
    unroll<Lanes / 2>(ONNXRNN_EACH(pair) {
      constexpr int kUpper = pair / Run * 2 * Run + pair % Run;
      const V upper = block[kUpper];
      const V lower = block[kUpper + Run];
      block[kUpper] = interleave<2 * Run, Run, 0>(upper, lower);
      block[kUpper + Run] = interleave<2 * Run, Run, 1>(upper, lower);
    });
    exchange_blocks<2 * Run>(block);
  }
}

template <class V, size_t Lanes>
ONNXRNN_INLINE void transpose(std::array<V, Lanes>& block) {
  if constexpr (sizeof(Scalar<V>) == 8) {
    exchange_blocks<1>(block);
  } else {
    // Single lanes have no one-instruction exchange, but 4 by 4 blocks go in two interleavings.
    unroll<Lanes / 4>(ONNXRNN_EACH(quad) {
      V* const row = &block[4 * quad];
      const V low01 = interleave<4, 1, 0>(row[0], row[1]);
      const V high01 = interleave<4, 1, 1>(row[0], row[1]);
      const V low23 = interleave<4, 1, 0>(row[2], row[3]);
      const V high23 = interleave<4, 1, 1>(row[2], row[3]);
      row[0] = interleave<4, 2, 0>(low01, low23);
      row[1] = interleave<4, 2, 1>(low01, low23);
      row[2] = interleave<4, 2, 0>(high01, high23);
      row[3] = interleave<4, 2, 1>(high01, high23);
    });
    exchange_blocks<4>(block);
  }
}

// For a source that is contiguous in depth, and at least a vector deep.
template <class Element, class T = typename Element::Value>
void pack_transposing(const Packing<T> job) {
  constexpr int kWidth = kLanes<T>;
  const auto* const source = static_cast<const typename Element::Stored*>(job.source.data);
  const int64_t stride = job.source.column;
  for (int64_t column = 0; column < job.width; column += kWidth) {
    T* const panel = job.target + column / kWidth * job.target_panel;
    const int64_t count = job.width - column;
    const auto* const lines = source + column * stride;
    const auto* const ahead = count > kWidth ? lines + kWidth * stride : lines;
    for (int64_t next = 0; next < job.depth; next += kWidth) {
      const int64_t k = least(next, job.depth - kWidth);  // the last block overlaps
      prefetch<sizeof(*source) * kWidth * kWidth, kLevel1>(ahead + k * kWidth);
      std::array<Vec<T>, kWidth> block;
      unroll<kWidth>(ONNXRNN_EACH(j) {
        block[j] = j < count ? Element::read(lines + j * stride + k) : Vec<T>{};
      });
      transpose(block);
      unroll<kWidth>(ONNXRNN_EACH(j) { store(panel + (k + j) * job.target_depth, block[j]); });
    }
  }
}

template <class Element, class T = typename Element::Value>
void pack_copying(const Packing<T> job) {
  constexpr int kWidth = kLanes<T>;
  constexpr int64_t kBand = 16;  // source rows read side by side, so that whole lines are written
  const auto* const source = static_cast<const typename Element::Stored*>(job.source.data);
  for (int64_t band = 0; band < job.depth; band += kBand) {
    for (int64_t column = 0; column < job.width; column += kWidth) {
      T* const panel = job.target + column / kWidth * job.target_panel;
      for (int64_t k = band; k < least(band + kBand, job.depth); ++k) {
        store(panel + k * job.target_depth,
              read_some<Element>(source + k * job.source.row + column * job.source.column,
                                 job.source.column, job.width - column));
      }
    }
  }
}

template <class T>
void pack(const Packing<T>& job) {
  const bool transposing = job.source.row == 1 && job.source.column != 1 && job.depth >= kLanes<T>;
  with_element<T>(job.source.type, [&]<class Element>(Element) {
    transposing ? pack_transposing<Element>(job) : pack_copying<Element>(job);
  });
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
