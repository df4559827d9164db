// A block of windows at a time is gathered into rows, multiplied on the recurrent layers' tiles,
// and finished while its sums are in cache.

#include <utility>

#include "cpu/float_mode.h"
#include "cpu/range.h"
#include "cpu/scratch.h"
#include "feedforward/layer.h"

namespace onnxrnn::feedforward {
namespace {

using cpu::kStoredWidth;
using cpu::Range;
using cpu::Windows;

constexpr int64_t kBlockFloats = 6144;  // of rows and sums, for any L1
constexpr int64_t kRowGrain = 24;       // every instruction set's tiles divide it
constexpr int64_t kRowsToHideStreaming = 96;
constexpr int64_t kLargeWeights = 1 << 16;
constexpr int64_t kMostColumns = 768;
// In multiply-adds, as in cpu/plan.cpp.
constexpr double kWorkOfThread = 1'000'000;
constexpr double kPointwiseWork = 24;

// Calls body(image, row, first column, count, windows before) for each line that `windows` meets.
template <class Body>
void for_each_line(Range windows, int64_t height, int64_t width, const Body& body) {
  int64_t image = 0;
  int64_t row = 0;
  int64_t column = windows.begin;
  if (column >= width) {
    image = column / width / height;
    row = column / width % height;
    column %= width;
  }
  for (int64_t done = 0; done < windows.size(); column = 0) {
    const int64_t count = std::min(width - column, windows.size() - done);
    body(image, row, column, count, done);
    done += count;
    if (++row == height) row = 0, ++image;
  }
}

// Makes lines as long as the strides allow.
template <class T>
Images<T> joined(Images<T> images) {
  auto& [data, sizes, strides, channel] = images;
  for (const int axis : {1, 0}) {
    if (sizes[2] == 1) strides[2] = strides[axis];
    if (sizes[axis] != 1 && strides[axis] != sizes[2] * strides[2]) break;
    sizes[2] *= std::exchange(sizes[axis], 1);
  }
  return images;
}

template <class T>
T* at(const Images<T>& images, int64_t image, int64_t row, int64_t column) {
  return images.data + image * images.strides[0] + row * images.strides[1] +
         column * images.strides[2];
}

int64_t positions_of(const std::array<int64_t, 3>& sizes) {
  return sizes[0] * sizes[1] * sizes[2];
}

int parts_for(double work, const cpu::Machine& machine) {
  return static_cast<int>(std::clamp(work / kWorkOfThread, 1.0, 1.0 * machine.threads));
}

template <class Work>
void share(int parts, const cpu::Machine& machine, const Work& work) {
  const auto own = [&](int part) {
    const cpu::KernelFloatMode mode;
    work(part);
  };
  parts == 1 ? own(0) : machine.run(parts, own);
}

Images<const float> with_channels_last(const Images<const float>& x, int64_t channels,
                                       const cpu::Machine& machine, cpu::Scratch& scratch) {
  const Images<const float> lines = joined(x);
  const int64_t positions = positions_of(x.sizes);
  auto* const copy = scratch.take<float>({positions, channels});
  const int parts = parts_for(kPointwiseWork * static_cast<double>(positions * channels), machine);
  share(parts, machine, [&](int part) {
    const Range own = cpu::piece_of(positions, part, parts, kStoredWidth);
    for_each_line(own, lines.sizes[1], lines.sizes[2],
                  [&](int64_t image, int64_t row, int64_t column, int64_t count, int64_t done) {
                    machine.kernels->windows->copy(
                        {at(lines, image, row, column), lines.strides[2], x.channel},
                        {copy + (own.begin + done) * channels, channels, 1}, count, channels);
                  });
  });
  const int64_t line = x.sizes[2] * channels;
  return {copy, x.sizes, {x.sizes[1] * line, line, channels}, 1};
}

bool stays_inside(const Phase& phase) {
  const int64_t last = (phase.outputs - 1) * phase.step + (phase.taps - 1) * phase.dilation;
  return phase.taps > 0 && phase.start >= 0 && phase.start + last < phase.size;
}

bool is_pointwise(const Phase& phase) {
  return phase.taps == 1 && phase.start == 0 && phase.step == 1 && phase.outputs == phase.size;
}

// Drops the first and last taps if every window has them in the padding, as on a frame's few
// positions. Returns how many it has dropped from the start.
int64_t drop_padded_taps(Phase& phase) {
  int64_t dropped = 0;
  for (; phase.taps > 1 && phase.start + (phase.outputs - 1) * phase.step < 0; ++dropped) {
    phase.start += phase.dilation;
    --phase.taps;
  }
  while (phase.taps > 1 && phase.start + (phase.taps - 1) * phase.dilation >= phase.size) {
    --phase.taps;
  }
  return dropped;
}

// How many of `count` columns from `first` on a product must compute. A last panel may be mostly
// padding, which narrow vectors can skip.
int64_t columns_in_use(const Layer& layer, int64_t first, int64_t count, int64_t lanes) {
  if (layer.activation == Activation::Glu || layer.storage == cpu::ElementType::Int8) return count;
  return std::min(count, (layer.layout.outputs - first + lanes - 1) & -lanes);
}

// A small product with no windows takes less time than planning it would. Returns whether it ran.
bool run_directly(const Layer& layer, const Images<const float>& x, const Images<float>& y,
                  const cpu::KernelSet& kernels, cpu::Scratch& scratch, bool last_first) {
  constexpr Form::Axis kPoint{1, 1, 1, 0, 0};
  const Form& form = layer.form;
  const Layout& layout = layer.layout;
  const int64_t rows = positions_of(y.sizes);
  if (form.axes[0] != kPoint || form.axes[1] != kPoint || form.groups != 1 || y.channel != 1 ||
      layer.storage == cpu::ElementType::Int8 || rows * layout.columns > kBlockFloats ||
      static_cast<double>(std::max<int64_t>(rows, 3) * layout.columns * layout.channels) >
          kWorkOfThread) {
    return false;
  }
  const Images<const float> from = joined(x);
  const Images<float> to = joined(y);
  if (from.sizes[2] != rows || to.sizes[2] != rows) return false;
  auto* const sums = scratch.take<float>({rows * layout.columns});
  const cpu::KernelFloatMode mode;
  kernels.stored_product(layer.storage)(
      {from.data, from.strides[2], layer.panels, layout.panel, sums, layout.columns, rows,
       columns_in_use(layer, 0, layout.columns, kernels.single.lanes), layout.channels, false,
       last_first});
  kernels.windows->finish({layer.activation, layer.low, layer.high, layer.constants,
                           layer.constants + layout.columns, sums, layout.columns, rows,
                           layout.outputs, to.data, to.strides[2]});
  return true;
}

// One phase of a layer.
class Convolution {
 public:
  Convolution(const Layer& layer, const Images<const float>& x, const Images<float>& y,
              const Phase& down, const Phase& across, int64_t first_term,
              const cpu::KernelSet& kernels)
      : layer_(layer),
        layout_(layer.layout),
        x_(x),
        down_(down),
        across_(across),
        kernels_(kernels),
        first_term_(first_term),
        depth_(down.taps * across.taps * layout_.channels),
        y_(joined<float>(
            {at(y, 0, down.first_output, across.first_output),
             {y.sizes[0], down.outputs, across.outputs},
             {y.strides[0], y.strides[1] * down.output_step, y.strides[2] * across.output_step},
             y.channel})),
        windows_(positions_of(y_.sizes)),
        is_depthwise_(layer.form.is_depthwise()) {
    if (is_pointwise(down) && is_pointwise(across)) {
      x_ = joined(x);
      down_.size = down_.outputs = x_.sizes[1];
      across_.size = across_.outputs = x_.sizes[2];
    }
    const bool adjoin = across.taps == 1 || across.dilation * x_.strides[2] == layout_.channels;
    const bool has_long_lines = across_.outputs >= std::min(windows_, kRowsToHideStreaming);
    gathers_ = !is_depthwise_ && !(down.taps == 1 && adjoin && has_long_lines &&
                                   stays_inside(down_) && stays_inside(across_));
    rows_stride_ = gathers_ ? cpu::stride_for<float>(depth_ + kStoredWidth) : 0;
    sums_stride_ = is_depthwise_ ? layout_.columns : std::min(layout_.columns, kMostColumns);
    const int64_t row_floats = (is_depthwise_ ? 0 : depth_) + sums_stride_;
    // A result that is transposed on its way out should fill whole cache lines.
    const int64_t grain = y.channel == 1 ? kRowGrain : 2 * kRowGrain;
    block_ = windows_ * row_floats <= kBlockFloats ? windows_
             : depth_ * layout_.columns >= kLargeWeights
                 ? kRowsToHideStreaming
                 : std::max<int64_t>(kBlockFloats / row_floats / grain, 1) * grain;
  }

  void run(const cpu::Machine& machine, cpu::Scratch& scratch, bool last_first) const {
    const double work = static_cast<double>(std::max<int64_t>(windows_, 3) * layout_.products) *
                        static_cast<double>(layout_.columns) *
                        (static_cast<double>(depth_) + kPointwiseWork);
    const int parts = parts_for(work, machine);
    auto* const rows = scratch.take<float>({parts, block_, rows_stride_});
    const int64_t quantised_size = is_quantised() ? block_ * cpu::quantised_row(depth_) : 0;
    auto* const quantised = scratch.take<float>({parts, quantised_size});
    auto* const sums = scratch.take<float>({parts, block_, sums_stride_});
    // With few windows the weights are the larger side, so each thread takes some of those.
    const bool by_columns = windows_ < layout_.columns && !is_depthwise_;
    share(parts, machine, [&](int part) {
      const Range windows = by_columns ? Range{0, windows_} : cpu::piece_of(windows_, part, parts);
      const Range columns =
          by_columns ? cpu::piece_of(layout_.columns, part, parts, 2 * int64_t{kStoredWidth})
                     : Range{0, layout_.columns};
      for (int64_t first = windows.begin; first < windows.end; first += block_) {
        for (int64_t group = 0; group < layout_.products; ++group) {
          run_block({first, std::min(first + block_, windows.end)}, group, columns,
                    {rows + part * block_ * rows_stride_, quantised + part * quantised_size,
                     sums + part * block_ * sums_stride_},
                    last_first);
        }
      }
    });
  }

 private:
  struct Buffers {
    float* rows;
    float* quantised;
    float* sums;
  };

  bool is_quantised() const { return layer_.storage == cpu::ElementType::Int8; }

  void run_block(Range windows, int64_t group, Range columns, Buffers buffers,
                 bool last_first) const {
    float* const rows = buffers.rows;
    float* const sums = buffers.sums;
    const auto each_line = [&](int64_t channels, float* target, int64_t stride, const auto& body) {
      const float* const x = x_.data + group * channels * x_.channel;
      for_each_line(
          windows, down_.outputs, across_.outputs,
          [&](int64_t image, int64_t row, int64_t first, int64_t count, int64_t done) {
            body(Windows{x + image * x_.strides[0], x_.strides[1], x_.strides[2], channels, down_,
                         across_, row, first, count, target + done * stride, stride});
          });
    };
    if (is_depthwise_) {
      each_line(layout_.outputs, sums, sums_stride_, [&](const Windows& line) {
        kernels_.windows->depthwise(line, reinterpret_cast<const float*>(weights(0, 0)),
                                    layout_.panel);
      });
      return finish(windows, group, columns, sums);
    }
    if (gathers_) each_line(layout_.channels, rows, rows_stride_, kernels_.windows->gather);
    // Whether the block's rows are read and written whole, by this thread alone.
    const bool is_streamed = block_ < windows_ && layout_.products == 1 &&
                             columns.size() == layout_.columns && sums_stride_ == layout_.columns;
    for (int64_t first = columns.begin; first < columns.end; first += sums_stride_) {
      const int64_t count = std::min(sums_stride_, columns.end - first);
      const int64_t in_use = columns_in_use(layer_, first, count, kernels_.single.lanes);
      const auto multiply = [&](const float* a, int64_t a_row, int64_t height, float* target) {
        const auto upcoming = upcoming_after(windows, a, a_row);
        if (is_quantised()) {
          kernels_.int8->quantise(a, a_row, height, depth_, buffers.quantised);
          a = buffers.quantised;
          a_row = cpu::quantised_row(depth_);
        }
        kernels_.stored_product(layer_.storage)(
            {a, a_row, weights(group, first), layout_.panel, target, sums_stride_, height, in_use,
             depth_, false, last_first, is_streamed ? &upcoming : nullptr});
      };
      if (gathers_) {
        multiply(rows, rows_stride_, windows.size(), sums);
      } else {
        each_line(layout_.channels, sums, sums_stride_, [&](const Windows& line) {
          multiply(line.image + (down_.start + line.row * down_.step) * line.image_row +
                       (across_.start + line.first * across_.step) * line.image_column,
                   across_.step * line.image_column, line.count, line.target);
        });
      }
      finish(windows, group, {first, first + count}, sums);
    }
  }

  // A large image is in no near cache. So a block's product fetches the place of its results, and
  // the next block's input, where each is one stretch of memory.
  std::array<cpu::Upcoming, 2> upcoming_after(Range windows, const float* a, int64_t a_row) const {
    const int64_t bytes_of_column = windows.size() * int64_t{sizeof(float)};
    std::array<cpu::Upcoming, 2> upcoming{};
    if (y_.channel == 1 && y_.sizes[2] == windows_) {
      upcoming[0] = {at(y_, 0, 0, windows.begin), y_.strides[2] * bytes_of_column};
    }
    if (!gathers_ && across_.outputs == windows_ && windows.end < windows_) {
      upcoming[1] = {a + windows.size() * a_row, a_row * bytes_of_column};
    }
    return upcoming;
  }

  const std::byte* weights(int64_t group, int64_t column) const {
    const int64_t panel = (group * layout_.columns + column) / kStoredWidth;
    return layer_.panels +
           (panel * layout_.panel + first_term_ * kStoredWidth) * size_of(layer_.storage);
  }

  void finish(Range windows, int64_t group, Range columns, float* sums) const {
    const int halving = layer_.activation == Activation::Glu ? 1 : 0;
    const int64_t first = columns.begin >> halving;
    const int64_t outputs = std::min(columns.end >> halving, layout_.outputs) - first;
    const float* const bias = layer_.constants + group * layout_.columns + columns.begin;
    const bool in_place = y_.channel != 1;
    for_each_line(windows, y_.sizes[1], y_.sizes[2],
                  [&](int64_t image, int64_t row, int64_t column, int64_t count, int64_t done) {
                    float* const own = sums + done * sums_stride_;
                    float* const y =
                        at(y_, image, row, column) + (group * layout_.outputs + first) * y_.channel;
                    kernels_.windows->finish({layer_.activation, layer_.low, layer_.high, bias,
                                              bias + layout_.products * layout_.columns, own,
                                              sums_stride_, count, outputs, in_place ? own : y,
                                              in_place ? sums_stride_ : y_.strides[2]});
                    if (!in_place) return;
                    kernels_.windows->copy({own, 1, sums_stride_}, {y, y_.channel, y_.strides[2]},
                                           outputs, count);
                  });
  }

  const Layer& layer_;
  const Layout& layout_;
  Images<const float> x_;
  Phase down_;
  Phase across_;
  const cpu::KernelSet& kernels_;
  int64_t first_term_;
  int64_t depth_;
  Images<float> y_;
  int64_t windows_;
  bool is_depthwise_;
  bool gathers_;  // or the product reads the input where it is
  int64_t rows_stride_;
  int64_t sums_stride_;
  int64_t block_;
};

}  // namespace

void run(const Layer& layer, Images<const float> x, const Images<float>& y,
         const cpu::Machine& machine, bool last_first) {
  if (positions_of(y.sizes) == 0) return;
  const Form& form = layer.form;
  cpu::Scratch scratch(machine.workspace);
  if (x.channel != 1 && (layer.layout.channels > 1 || form.is_depthwise())) {
    x = with_channels_last(x, form.inputs, machine, scratch);
  }
  if (run_directly(layer, x, y, *machine.kernels, scratch, last_first)) return;
  int64_t first_term = 0;
  for (int64_t i = 0; i < form.phases(0); ++i) {
    const Phase down = form.phase(0, i, x.sizes[1]);
    for (int64_t j = 0; j < form.phases(1); ++j) {
      Phase across = form.phase(1, j, x.sizes[2]);
      const int64_t terms = down.taps * across.taps * layer.layout.channels;
      if (down.outputs > 0 && across.outputs > 0) {
        const int64_t dropped = down.taps == 1 ? drop_padded_taps(across) : 0;
        Convolution(layer, x, y, down, across, first_term + dropped * layer.layout.channels,
                    *machine.kernels)
            .run(machine, scratch, last_first);
      }
      first_term += terms;
    }
  }
}

}  // namespace onnxrnn::feedforward
