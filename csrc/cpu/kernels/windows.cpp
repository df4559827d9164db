// Compiled once for each instruction set.

#include "cpu/kernels/windows.h"

#include "cpu/kernels/maths.h"
#include "cpu/kernels/pack.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {
namespace {

using Floats = Vec<float>;
using Plain = Native<float>;
constexpr int kWidth = kLanes<float>;

ONNXRNN_INLINE bool is_inside(int64_t index, const Phase& phase) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(phase.size);
}

// Whether the windows that start at `start` and `windows` - 1 steps on meet no padding.
ONNXRNN_INLINE bool are_inside(int64_t start, int64_t windows, const Phase& phase) {
  return start >= 0 &&
         start + (windows - 1) * phase.step + (phase.taps - 1) * phase.dilation < phase.size;
}

// These write whole vectors, so later terms must come later.
ONNXRNN_INLINE void copy_terms(Matrix<const float> source, Matrix<float> target, int64_t rows,
                               int64_t count) {
  const int64_t whole = count / kWidth * kWidth;
  for (int64_t row = 0; whole > 0 && row < rows; ++row) {
    for (int64_t i = 0; i < whole; i += kWidth) {
      Floats terms = load(source.data + row * source.row + i);
      hold_in_register(terms);  // or the loop becomes a call
      store(target.data + row * target.row + i, terms);
    }
  }
  for (int64_t row = 0; whole < count && row < rows; ++row) {
    store(target.data + row * target.row + whole,
          read_some<Plain>(source.data + row * source.row + whole, 1, count % kWidth));
  }
}

ONNXRNN_INLINE void clear_terms(float* target, int64_t count) {
  Floats zero{};
  hold_in_register(zero);
  for (int64_t i = 0; i < count; i += kWidth) store(target + i, zero);
}

// One row of taps. `source` is null in the padding.
void gather_taps(const Windows& job, const float* source, float* target) {
  int64_t begin = 0;
  int64_t end = job.count;
  const Phase across = job.across;  // the stores cannot alias copies
  const int64_t channels = job.channels;
  const int64_t next = across.step * job.image_column;
  const auto start_of = [&](int64_t window) {
    return across.start + (job.first + window) * across.step;
  };
  const auto tap_by_tap = [&](int64_t window, int64_t windows, int64_t taps, int64_t terms) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t column = start_of(window) + tap * across.dilation;
      float* const own = target + window * job.target_row + tap * terms;
      if (source == nullptr || !is_inside(column, across)) {
        clear_terms(own, terms);
      } else {
        copy_terms({source + column * job.image_column, next, 1}, {own, job.target_row, 1}, windows,
                   terms);
      }
    }
  };
  const auto meets_padding = [&](int64_t window) {
    return source == nullptr || !are_inside(start_of(window), 1, across);
  };
  while (begin < end && meets_padding(begin)) tap_by_tap(begin++, 1, across.taps, channels);
  while (begin < end && meets_padding(end - 1)) tap_by_tap(--end, 1, across.taps, channels);
  if (begin == end || across.taps == 0) return;
  const int64_t adjoining = across.dilation * job.image_column == channels ? across.taps : 1;
  tap_by_tap(begin, end - begin, adjoining > 1 ? 1 : across.taps, adjoining * channels);
}

void gather(const Windows& job) {
  for (int64_t tap = 0; tap < job.down.taps; ++tap) {
    const int64_t row = job.down.start + job.row * job.down.step + tap * job.down.dilation;
    gather_taps(job, is_inside(row, job.down) ? job.image + row * job.image_row : nullptr,
                job.target + tap * job.across.taps * job.channels);
  }
}

// Some vectors of channels of Count windows. Only a single window may meet the padding at a side.
template <int Count, int Vectors, bool Whole>
ONNXRNN_INLINE void depthwise_tile(const Windows& job, const float* all_weights, int64_t panel,
                                   int64_t window, int64_t channel) {
  const Phase& down = job.down;
  const Phase& across = job.across;
  const int64_t lanes = Whole ? kWidth : job.channels - channel;
  const int64_t start = across.start + (job.first + window) * across.step;
  const int64_t next = across.step * job.image_column;
  const float* weights = all_weights + channel / kStoredWidth * panel + channel % kStoredWidth;
  std::array<std::array<Floats, Vectors>, Count> sums{};
  for (int64_t i = 0; i < down.taps; ++i, weights += across.taps * kStoredWidth) {
    const int64_t row = down.start + job.row * down.step + i * down.dilation;
    if (!is_inside(row, down)) continue;
    const float* const line = job.image + row * job.image_row + channel;
    for (int64_t j = 0, column = start; j < across.taps; ++j, column += across.dilation) {
      if (Count == 1 && !is_inside(column, across)) continue;
      const float* source = line + column * job.image_column;
      ONNXRNN_FOR (v, Vectors) {
        const int64_t own = int64_t{v} * kWidth;
        const Floats weight =
            load(weights + own / kStoredWidth * panel + own % kStoredWidth + j * kStoredWidth);
        ONNXRNN_FOR (k, Count) {
          sums[k][v] = fma(read_some<Plain>(source + k * next + own, 1, lanes), weight, sums[k][v]);
        }
      }
    }
  }
  ONNXRNN_FOR (k, Count) {
    ONNXRNN_FOR (v, Vectors) {
      store(job.target + (window + k) * job.target_row + channel + int64_t{v} * kWidth, sums[k][v]);
    }
  }
}

// A tile takes several vectors, to use whole cache lines, and so that its sums need not wait.
template <int Count, int Vectors>
void depthwise_windows(const Windows& job, const float* weights, int64_t panel, int64_t window) {
  constexpr int64_t kChannels = int64_t{Vectors} * kWidth;
  int64_t channel = 0;
  for (; channel + kChannels <= job.channels; channel += kChannels) {
    depthwise_tile<Count, Vectors, true>(job, weights, panel, window, channel);
  }
  for (; Vectors > 1 && channel + kWidth <= job.channels; channel += kWidth) {
    depthwise_tile<Count, 1, true>(job, weights, panel, window, channel);
  }
  if (channel < job.channels) depthwise_tile<Count, 1, false>(job, weights, panel, window, channel);
}

void depthwise(const Windows& job, const float* weights, int64_t panel) {
  for (int64_t window = 0; window < job.count;) {
    const auto takes = [&]<int Count, int Vectors>() __attribute__((always_inline)) {
      const int64_t start = job.across.start + (job.first + window) * job.across.step;
      if (Count > 1 && (window + Count > job.count || !are_inside(start, Count, job.across))) {
        return false;
      }
      depthwise_windows<Count, Vectors>(job, weights, panel, window);
      window += Count;
      return true;
    };
    if (!takes.operator()<6, 2>() && !takes.operator()<3, 2>()) takes.operator()<1, 4>();
  }
}

// `activate` gets the column, and a function that gives a column's sums with their bias.
template <class Activate>
void finish_with(const Finish job, const Activate activate) {
  const auto activated = [&](int64_t row, int64_t column) __attribute__((always_inline)) {
    const auto biased = [&](int64_t own) __attribute__((always_inline)) {
      return load(job.sums + row * job.sums_row + own) + load(job.bias + own);
    };
    return activate(biased, column);
  };
  const int64_t whole = job.columns / kWidth * kWidth;
  for (int64_t row = 0; whole > 0 && row < job.rows; ++row) {
    for (int64_t column = 0; column < whole; column += kWidth) {
      store(job.target + row * job.target_row + column, activated(row, column));
    }
  }
  for (int64_t row = 0; whole < job.columns && row < job.rows; ++row) {
    write_some<Plain>(job.target + row * job.target_row + whole, activated(row, whole),
                      job.columns % kWidth);
  }
}

void finish(const Finish& job) {
  using enum OutputActivation;
  const auto each = [&](auto function) {
    finish_with(job, [=](const auto& biased, int64_t column)
                         __attribute__((always_inline)) { return function(biased(column)); });
  };
  const float low = job.low;
  const float high = job.high;
  switch (job.activation) {
    case None:
      return each([](Floats x) { return x; });
    case Clip:
      return each([=](Floats x) { return clamp(x, low, high); });
    case Sigmoid:
      return each([](Floats x) { return sigmoid(x); });
    case Tanh:
      return each([](Floats x) { return tanh(x); });
    case HardSwish:
      return each([](Floats x) { return x * (clamp(x + 3, 0, 6) * (1.0F / 6)); });
    case Silu:
      return each([](Floats x) { return x * sigmoid(x); });
    case Elu:
      return each([=](Floats x) { return x < 0 ? low * exponential(x).minus_one() : x; });
    case Leaky:
      return finish_with(job, [slopes = job.slopes](const auto& biased, int64_t column) {
        const Floats x = biased(column);
        return x > 0 ? x : x * load(slopes + column);
      });
    case Glu:
      return finish_with(job, [](const auto& biased, int64_t column) {
        const int64_t value = column + column / kStoredWidth * kStoredWidth;
        return biased(value) * sigmoid(biased(value + kStoredWidth));
      });
  }
}

ONNXRNN_INLINE void transpose_block(Matrix<const float> source, Matrix<float> target, int64_t rows,
                                    int64_t columns) {
  std::array<Floats, kWidth> block;
  ONNXRNN_FOR (j, kWidth) {
    block[j] = read_some<Plain>(source.data, 1, rows);
    advance(source.data, j + 1 < columns ? source.column : 0);
  }
  transpose(block);
  ONNXRNN_FOR (i, kWidth) {
    if (i >= rows) break;
    write_some<Plain>(target.data + i * target.row, block[i], columns);
  }
}

void copy(Matrix<const float> source, Matrix<float> target, int64_t rows, int64_t columns) {
  constexpr int64_t kLeastToTranspose = kWidth / 4;
  if (source.row != 1 || target.column != 1 || least(rows, columns) < kLeastToTranspose) {
    for (int64_t first = 0; first < columns; first += kStoredWidth) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = first; column < least(columns, first + kStoredWidth); ++column) {
          target.data[row * target.row + column * target.column] =
              source.data[row * source.row + column * source.column];
        }
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kWidth) {
    for (int64_t row = 0; row < rows; row += kWidth) {
      const Matrix<const float> from{source.data + column * source.column + row, 1, source.column};
      const Matrix<float> to{target.data + row * target.row + column, target.row, 1};
      if (least(rows - row, columns - column) >= kWidth) {
        transpose_block(from, to, kWidth, kWidth);
      } else {
        transpose_block(from, to, rows - row, columns - column);
      }
    }
  }
}

}  // namespace

extern constinit const WindowKernels kWindows{gather, depthwise, finish, copy};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
