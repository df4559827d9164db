#pragma once

// A chain of pointwise functions. It takes a tile of the last two axes at a time through the whole
// chain. The functions see contiguous arrays: any other operand is first copied into one.

#include <algorithm>

#include "cpu/scratch.h"
#include "program/instruction.h"

namespace onnxrnn::program {

inline constexpr int kMostMapInputs = 32;
inline constexpr int kMostMapSteps = 64;

template <class T>
class Map : public Instruction {
 public:
  static constexpr const char* kName = "map";

  explicit Map(Reader& read)
      : arrays_(arrays_of<T>(read.kernels)),
        lanes_(read.kernels.single.lanes * int64_t{sizeof(float)} / int64_t{sizeof(T)}),
        shape_(read.shape(2, kMaxRank)),
        outer_(shape_.rank - 2),
        target_(read.target(shape_)),
        inputs_(read.number(1, kMostMapInputs, "the number of inputs")),
        rows_are_lines_(outer_ == 0 && shape_.sizes[0] == 1) {
    for (View& input : inputs_) input = read.source(shape_);
    const auto is_own = [](const View& view) { return view.type == kTypeOf<T>; };
    Reader::require(is_own(target_) && std::ranges::all_of(inputs_, is_own),
                    "operands of one type");
    read_steps(read);

    const int64_t columns = shape_.from_end(1);
    const int64_t pieces = (columns + kTile - 1) / kTile;
    tile_columns_ = pieces == 1 ? columns : cpu::round_up((columns + pieces - 1) / pieces, kLine);
    tile_lines_ = columns >= kLongLine ? 1 : kTile / columns;
    if (!rows_are_lines_) tile_lines_ = std::min(tile_lines_, shape_.from_end(2));
    slot_ = cpu::stride_for<T>(std::max(tile_lines_ * tile_columns_, cpu::kRepeats * kLine));
    const int64_t slots = std::ssize(inputs_) + place_results();
    temporaries_ = slots * slot_;
    work_ = kWorkOfElement * static_cast<double>(shape_.elements() * std::ssize(steps_));
    read.temporaries = std::max(read.temporaries, temporaries_ * int64_t{sizeof(T)});
    read.work += work_;
  }

  void run(Frame& frame) const override {
    const int parts = frame.parts_for(work_ * static_cast<double>(frame.rows));
    if (parts == 1) {
      T* const slots = reinterpret_cast<T*>(frame.temporaries);
      if (rows_are_lines_ && frame.rows == 1 && tile_columns_ == shape_.sizes[1]) {
        static constexpr Extents kOrigin{};  // the usual case in a step of one sequence
        return run_tile(frame, {0, kOrigin, 0, 0, 1, tile_columns_}, slots);
      }
      return each_tile(frame, [&](const Tile& tile) { run_tile(frame, tile, slots); });
    }
    cpu::Scratch scratch(frame.machine.workspace);
    T* const slots = scratch.take<T>({parts, temporaries_});
    frame.in_parts(parts, [&](int part) {
      const cpu::Range own = cpu::piece_of(shape_.elements() * frame.rows, part, parts);
      int64_t passed = 0;
      each_tile(frame, [&](const Tile& tile) {
        if (passed >= own.begin && passed < own.end)
          run_tile(frame, tile, slots + part * temporaries_);
        passed += tile.lines * tile.columns;
      });
    });
  }

 private:
  static constexpr int64_t kLine = cpu::kCacheLine / sizeof(T);
  static constexpr int64_t kTile = 40 * kLine;     // a few of them fit any L1
  static constexpr int64_t kLongLine = 8 * kLine;  // which is not worth copying beside others

  // Values are numbered: first the inputs, then each step's result.
  struct Step {
    decltype(cpu::Pointwise<T>::apply) apply;
    std::array<int, 3> arguments;
    int64_t slot;
  };

  struct Tile {
    int64_t row;
    const Extents& index;
    int64_t line;
    int64_t column;
    int64_t lines;
    int64_t columns;
  };

  template <class Body>
  void each_tile(const Frame& frame, const Body& body) const {
    const int64_t lines = rows_are_lines_ ? frame.rows : shape_.from_end(2);
    const int64_t columns = shape_.from_end(1);
    for (int64_t row = 0; row < (rows_are_lines_ ? 1 : frame.rows); ++row) {
      for_each_index(shape_, outer_, [&](const Extents& index) {
        for (int64_t line = 0; line < lines; line += tile_lines_) {
          for (int64_t column = 0; column < columns; column += tile_columns_) {
            body(Tile{row, index, line, column, std::min(tile_lines_, lines - line),
                      std::min(tile_columns_, columns - column)});
          }
        }
      });
    }
  }

  void read_steps(Reader& read) {
    steps_.resize(read.number(1, kMostMapSteps, "the number of steps"));
    for (int64_t known = std::ssize(inputs_); Step& step : steps_) {
      const cpu::Pointwise<T>& function =
          arrays_.functions[read.number(0, std::ssize(arrays_.functions) - 1, "a function")];
      step.apply = function.apply;
      for (int i = 0; i < 3; ++i) {
        step.arguments[i] = i < function.arity
                                ? static_cast<int>(read.number(0, known - 1, "an argument"))
                                : step.arguments[0];
      }
      ++known;
    }
  }

  // Gives each result a slot whose last value has been read. Returns how many slots that takes.
  int64_t place_results() {
    std::vector<int64_t> last_reader(inputs_.size() + steps_.size());
    for (int64_t i = 0; i < std::ssize(steps_); ++i) {
      for (const int argument : steps_[i].arguments) last_reader[argument] = i;
    }
    std::vector<int64_t> busy_until;
    for (int64_t i = 0; i < std::ssize(steps_); ++i) {
      auto slot = std::ranges::find_if(busy_until, [&](int64_t until) { return until < i; });
      if (slot == busy_until.end()) slot = busy_until.insert(slot, 0);
      *slot = last_reader[inputs_.size() + i];
      steps_[i].slot = std::ssize(inputs_) + (slot - busy_until.begin());
    }
    return std::ssize(busy_until);
  }

  cpu::Matrix<T> part_of(const View& view, const Frame& frame, const Tile& tile) const {
    const int64_t line = rows_are_lines_ ? frame.row_stride<T>(view) : view.strides[outer_];
    const int64_t column = view.strides[outer_ + 1];
    return {frame.at<T>(view, tile.row) + offset_of(view, tile.index, outer_) + tile.line * line +
                tile.column * column,
            line, column};
  }

  void run_tile(const Frame& frame, const Tile& tile, T* slots) const {
    const int64_t count = tile.lines * tile.columns;
    const auto is_contiguous = [&](const cpu::Matrix<T>& part) {
      return count >= lanes_ && (part.column == 1 || tile.columns == 1) &&
             (part.row == tile.columns || tile.lines == 1);
    };
    std::array<const T*, kMostMapInputs + kMostMapSteps> values;
    std::array<uint8_t, kMostMapInputs + kMostMapSteps> is_repeated;
    int64_t known = 0;
    for (const View& input : inputs_) {
      const cpu::Matrix<T> part = part_of(input, frame, tile);
      T* const slot = slots + known * slot_;
      values[known] = slot;
      is_repeated[known] =
          (part.column == 0 || tile.columns == 1) && (part.row == 0 || tile.lines == 1);
      if (is_repeated[known]) {
        arrays_.repeat(*part.data, slot);
      } else if (is_contiguous(part)) {
        values[known] = part.data;
      } else {
        arrays_.copy({part.data, part.row, part.column}, {slot, tile.columns, 1}, tile.lines,
                     tile.columns);
      }
      ++known;
    }
    const cpu::Matrix<T> target = part_of(target_, frame, tile);
    const bool writes_in_place = is_contiguous(target);
    T* result = nullptr;
    for (const Step& step : steps_) {
      const auto [a, b, c] = step.arguments;
      result = writes_in_place && &step == &steps_.back() ? target.data : slots + step.slot * slot_;
      step.apply(result, values[a], values[b], values[c], count,
                 is_repeated[a] | is_repeated[b] << 1 | is_repeated[c] << 2);
      values[known] = result;
      is_repeated[known++] = 0;
    }
    if (!writes_in_place) arrays_.copy({result, tile.columns, 1}, target, tile.lines, tile.columns);
  }

  const cpu::ArrayKernelsOf<T>& arrays_;
  int64_t lanes_;
  Shape shape_;
  int outer_;  // how many axes come before a tile's
  View target_;
  std::vector<View> inputs_;
  bool rows_are_lines_;
  std::vector<Step> steps_;
  int64_t tile_lines_;
  int64_t tile_columns_;
  int64_t slot_;  // elements from one to the next
  int64_t temporaries_;
  double work_;
};

}  // namespace onnxrnn::program
