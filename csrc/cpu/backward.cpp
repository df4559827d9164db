// The backward time loop, for every cell. It takes the steps a chunk at a time, last first: the
// recurrence fills the chunk's gradient slots, and then the gradients of X and of the weights are
// large products over the whole chunk.

#include "cpu/job.h"
#include "cpu/panels.h"

namespace onnxrnn::cpu {
namespace {

// The weights' gradients are read and written once for each chunk, so chunks are long.
constexpr int64_t kBackwardChunkRows = 320;
static_assert(kBackwardChunkRows >= kMaxRows);
constexpr int64_t kStripUnits = 96;  // of a weight gradient, in one product

// One of the cell's products, in reverse.
template <class T>
struct Reversed {
  const ProductSpec* spec = nullptr;  // null when the stage has no product
  int64_t units = 0;                  // of one gate of the result
  int64_t columns = 0;                // of the left operand
  int64_t depth = 0;                  // how many slot elements the result's gradient spans
  T* weights = nullptr;               // packed; null when the operand needs no gradient
  int64_t weight_panel = 0;
  T* operand = nullptr;  // the chunk's, packed; null when the weights need no gradient
};

template <class T>
class BackwardJob : public Job<T> {
  using Base = Job<T>;
  using Base::batch_rows_, Base::breaks_, Base::cell_, Base::crew_, Base::has_long_steps_,
      Base::interruption_, Base::kernels_, Base::lanes_, Base::plane_row_, Base::sizes_,
      Base::spec_, Base::views_, Base::width_;

 public:
  BackwardJob(const Problem& problem, const Views& gradients, const Machine& machine,
              const Schedule& schedule, int direction, int parts, Scratch& scratch,
              Interruption& interruption)
      : Base(problem, machine, direction, schedule.rows, parts, scratch, interruption),
        gradients_(gradients[direction]),
        chunk_rows_(std::min(kBackwardChunkRows, schedule.real_steps)),
        slot_row_(stride_for<T>(spec_.slots * width_)),
        operand_panel_(stride_for<T>(chunk_rows_ * lanes_)),
        strip_row_(stride_for<T>(chunk_rows_)),
        x_row_(stride_for<T>(sizes_.input)),
        slots_(scratch.take<T>({chunk_rows_, slot_row_})),
        strips_(scratch.take<T>({parts, kStripUnits, strip_row_})),
        x_(wanted(kX) ? scratch.take<T>({chunk_rows_, x_row_}) : nullptr),
        held_(Base::take_held_states(scratch)),
        pairs_(pair_kernels(problem, machine)),
        rounded_row_(stride_for<T>(spec_.slots * width_ / 2)),
        rounded_(pairs_ != nullptr ? scratch.take<T>({parts, kMaxRows, rounded_row_}) : nullptr),
        input_(prepare(spec_.input, sizes_.hidden, sizes_.input, wanted(kX), scratch)) {
    for (int stage = 0; stage < spec_.stages.count; ++stage) {
      if (spec_.stages[stage].matrix == kNoOperand) continue;
      stages_[stage] =
          prepare(spec_.stages[stage], Base::units_of(stage), Base::depth_of(stage), true, scratch);
    }
    // Products run over whole slots, of which the gates fill only the first H.
    if (width_ > Base::whole_vectors(sizes_.hidden)) {
      std::fill_n(slots_, chunk_rows_ * slot_row_, T{0});
    }
    Base::options_.cells_traced = wanted(kCells);
    Base::options_.gates_traced = wanted(kGates);
    Base::options_.plain = Base::options_.plain && !wanted(kGates);
  }

  void run(Crew::Member member) const {
    for (int64_t index = 0; index < Base::batches(); ++index) {
      Batch batch = Base::batch_at(index);
      if (batch.steps() == 0) break;
      batch.count = batch.running_at(0);  // an empty sequence's outputs are constant
      member.phase([&](int part) { start(batch, part, index == 0); });
      for (int64_t end = batch.steps(); end > 0;) {
        const Chunk chunk = chunk_at(batch, end, /*onward=*/false, chunk_rows_);
        run_chunk(batch, chunk, member);
        if (interruption_.requested()) return;
        end = chunk.steps.begin;
      }
      member.phase([&](int part) { finish(batch, part); });
    }
  }

 private:
  // A part's share of some rows and units: units where there are enough, as they own the weights.
  struct Share {
    Range rows;
    Range units;
    int part;
  };

  // The step that a stage ran in, and where its slots are.
  struct Moment {
    int64_t time = 0;
    int64_t rows = 0;
    T* slots = nullptr;
  };

  bool wanted(Operand operand) const { return gradients_[operand].data != nullptr; }

  Share share(int64_t rows, int64_t units, int part) const {
    const int parts = crew_.parts();
    const int64_t tiles = Base::whole_vectors(units) / (kernels_.tile_vectors * lanes_);
    if (tiles / 4 >= parts || rows / 3 < parts)
      return {{0, rows}, Base::share_of(units, part), part};
    return {piece_of(rows, part, parts), {0, units}, part};
  }

  // With bfloat16 products, these round an operand, and that multiplies.
  void round_panels(T* panels, int64_t stride, Range columns, int64_t depth) const {
    if constexpr (std::is_same_v<T, float>) {
      if (pairs_ == nullptr) return;
      pairs_->round_panels(panels + columns.begin / lanes_ * stride, stride,
                           Base::whole_vectors(columns.size()) / lanes_, depth);
    }
  }
  Rows<const T> rounded(Rows<const T> a, Rows<T> target, int64_t rows, int64_t depth) const {
    if constexpr (std::is_same_v<T, float>) {
      if (pairs_ == nullptr) return a;
      pairs_->round_rows({a.data, a.stride, 1}, {target.data, target.stride, 1}, rows, depth);
      return {target.data, target.stride};
    }
    return a;
  }
  void multiply(const Product<T>& product) const {
    if constexpr (std::is_same_v<T, float>) {
      if (pairs_ != nullptr) return pairs_->multiply(product);
    }
    kernels_.multiply(product);
  }

  Reversed<T> prepare(const ProductSpec& spec, int64_t units, int64_t columns, bool to_operand,
                      Scratch& scratch) const {
    Reversed<T> product{&spec, units, columns, (spec.gates.count - 1) * width_ + units};
    const int64_t vectors = Base::whole_vectors(columns) / lanes_;
    product.weight_panel = stride_for<T>(product.depth * lanes_);
    if (to_operand) product.weights = scratch.take<T>({vectors, product.weight_panel});
    if (wanted(spec.matrix)) product.operand = scratch.take<T>({vectors, operand_panel_});
    return product;
  }

  void pack_weights(const Reversed<T>& product, int part) const {
    const Range columns = Base::share_of(product.columns, part);
    if (product.weights == nullptr || columns.size() == 0) return;
    for (int i = 0; i < product.spec->gates.count && !interruption_.requested(); ++i) {
      const View gate = Base::gate_of(views_, product.spec->matrix, product.spec->gates[i]);
      T* const target =
          product.weights + columns.begin / lanes_ * product.weight_panel + i * width_ * lanes_;
      kernels_.pack({advanced(gate, 0, columns.begin), product.units, columns.size(), target,
                     product.weight_panel, lanes_});
      const int64_t gap = std::min(width_, product.depth - i * width_) - product.units;
      for (int64_t v = 0; gap > 0 && v * lanes_ < columns.size(); ++v) {
        std::fill_n(target + v * product.weight_panel + product.units * lanes_, gap * lanes_, T{0});
      }
    }
    round_panels(product.weights, product.weight_panel, columns, product.depth);
  }

  // From the slots to the gradient of the product's left operand.
  void multiply_back(const Reversed<T>& product, const T* slots, Share own, T* target,
                     int64_t target_row, bool accumulate, bool last_first) const {
    if (product.weights == nullptr || own.units.size() == 0) return;
    for (int64_t row = own.rows.begin; row < own.rows.end; row += kMaxRows) {
      const int64_t rows = std::min(kMaxRows, own.rows.end - row);
      T* const room = pairs_ != nullptr ? rounded_ + own.part * kMaxRows * rounded_row_ : nullptr;
      const Rows<const T> a =
          rounded({slots + row * slot_row_ + product.spec->first_slot * width_, slot_row_},
                  {room, rounded_row_}, rows, product.depth);
      Base::in_pieces(own.units, [&](Range units) {
        multiply({.a = a.data,
                  .a_row = a.stride,
                  .b = product.weights + units.begin / lanes_ * product.weight_panel,
                  .b_panel = product.weight_panel,
                  .c = target + row * target_row + units.begin,
                  .c_row = target_row,
                  .rows = rows,
                  .columns = Base::whole_vectors(units.size()),
                  .depth = product.depth,
                  .accumulate = accumulate,
                  .last_first = last_first});
      });
    }
  }

  void start(const Batch& batch, int part, bool first_batch) const {
    if (first_batch) {
      Base::fill_constants(part);
      pack_weights(input_, part);
      for (const Reversed<T>& product : stages_) pack_weights(product, part);
    }
    const Range rows = piece_of(batch.count, part, crew_.parts());
    for (int index = 0; index < spec_.planes; ++index) {
      const State* const state = std::ranges::find(spec_.states, index, &State::plane);
      if (state == spec_.states.end()) {
        Base::load_state(View{}, batch, rows, 0, Base::plane(index));
      } else {
        Base::load_state(gradients_[state->final], batch, rows, Base::units_of(state->stage),
                         Base::plane(index));
      }
    }
  }

  void finish(const Batch& batch, int part) const {
    const Range rows = piece_of(batch.count, part, crew_.parts());
    for (const State& state : spec_.states) {
      if (!wanted(state.initial)) continue;
      const Range units{0, Base::units_of(state.stage)};
      Base::reset(Base::plane(state.plane), batch, rows, 0, units);
      kernels_.add(Base::transfer(gradients_[state.initial], batch, rows, 0, units,
                                  Base::plane(state.plane), plane_row_));
    }
  }

  void run_chunk(const Batch& batch, const Chunk& chunk, Crew::Member& member) const {
    // A stage's product needs every part's slots, so it opens the next phase.
    Moment now{.slots = slots_ + chunk.rows * slot_row_};
    Moment pending = now;
    for (now.time = chunk.steps.end - 1; now.time >= chunk.steps.begin; --now.time) {
      if (has_long_steps_ && interruption_.requested()) return;
      now.rows = batch.running_at(now.time);
      now.slots -= now.rows * slot_row_;
      for (int stage = spec_.stages.count - 1; stage >= 0; --stage) {
        member.phase([&](int part) {
          const Share own = share(now.rows, Base::units_of(stage), part);
          propagate((stage + 1) % spec_.stages.count, pending, own);
          run_stage(batch, now, stage, own);
        });
        pending = now;
      }
    }
    member.phase([&](int part) {
      if (chunk.steps.begin > 0 || wanted(kInitialH)) {
        propagate(0, pending, share(pending.rows, sizes_.output, part));
      }
      pack_operands(batch, chunk, part);
      multiply_back(input_, slots_, share(chunk.rows, sizes_.input, part), x_, x_row_, false,
                    false);
    });
    member.phase([&](int part) {
      scatter_input_gradient(batch, chunk, part);
      add_weight_gradient(input_, chunk.rows, part);
      for (const Reversed<T>& product : stages_) add_weight_gradient(product, chunk.rows, part);
      add_constant_gradients(chunk.rows, part);
    });
  }

  void propagate(int stage, const Moment& from, Share own) const {
    own.rows.end = std::min(own.rows.end, from.rows);
    multiply_back(stages_[stage], from.slots, own, Base::plane(spec_.stages[stage].plane),
                  plane_row_, true, from.time % 2 == 1);
  }

  void run_stage(const Batch& batch, const Moment& now, int stage, Share own) const {
    if (own.rows.size() == 0 || own.units.size() == 0) return;
    const auto move_ports = [&](bool outputs) {
      for (const Port& port : spec_.ports) {
        if (port.stage != stage || (port.operand >= kFirstOutput) != outputs) continue;
        if (!wanted(port.operand)) continue;
        (outputs ? kernels_.load : kernels_.add)(
            Base::transfer(advanced(gradients_[port.operand], 0, port.block * sizes_.hidden), batch,
                           own.rows, now.time, own.units, Base::plane(port.plane), plane_row_));
      }
    };
    move_ports(true);
    Step<T> step = Base::blank_step();
    for (int index = 0; index < spec_.planes; ++index) {
      step.planes[index] += own.rows.begin * plane_row_;
    }
    step.rows = own.rows.size();
    step.first_unit = own.units.begin;
    step.end_unit = own.units.end;
    step.record_row = Base::record_size_;
    step.records = Base::records_at(batch, now.time) + own.rows.begin * step.record_row;
    step.slot_row = slot_row_;
    step.slots = now.slots + own.rows.begin * slot_row_;
    if (breaks_.any()) hold_gradients(batch, now.time, stage, own);
    cell_.backward[stage](step);
    const auto give_back = [&](const State& state, int64_t row, std::span<T> held) {
      std::ranges::copy(held, Base::units_in(Base::plane(state.plane), row, own.units).begin());
    };
    Base::for_each_skipped(held_, batch, own.rows, now.time, stage, own.units, give_back);
    move_ports(false);
  }

  // No gradient passes a reset. Those of a skipped step go around the cell, which sees zeros.
  void hold_gradients(const Batch& batch, int64_t time, int stage, Share own) const {
    for (const State& state : spec_.states) {
      if (state.stage != stage) continue;
      Base::reset(Base::plane(state.plane), batch, own.rows, time + 1, own.units);
    }
    const auto hold = [&](const State& state, int64_t row, std::span<T> held) {
      const std::span<T> gradient = Base::units_in(Base::plane(state.plane), row, own.units);
      std::ranges::copy(gradient, held.begin());
      std::ranges::fill(gradient, T{0});
      if (state.plane != kHidden) return;
      const std::span<T> from_y = Base::units_in(Base::plane(kNextHidden), row, own.units);
      kernels_.add_column_sums(from_y.data(), 0, 1, own.units.size(), held.data());
      std::ranges::fill(from_y, T{0});
    };
    Base::for_each_skipped(held_, batch, own.rows, time, stage, own.units, hold);
  }

  void pack_operands(const Batch& batch, const Chunk& chunk, int part) const {
    const auto pack = [&](const Reversed<T>& product) {
      const Range columns = Base::share_of(product.columns, part);
      if (product.operand == nullptr || columns.size() == 0) return;
      for_each_step(batch, chunk, [&](int64_t time, int64_t rows, int64_t offset) {
        T* const target =
            product.operand + columns.begin / lanes_ * operand_panel_ + offset * lanes_;
        if (&product == &input_) {
          kernels_.load({advanced(views_[kX], 0, columns.begin), batch.rows, rows, time,
                         Base::reverse_, columns.size(), target, lanes_, operand_panel_});
          for (int64_t r = 0; breaks_.can_skip() && r < rows; ++r) {
            if (!breaks_.skips(batch.rows[r], time)) continue;
            for (int64_t v = 0; v * lanes_ < columns.size(); ++v) {
              std::fill_n(target + v * operand_panel_ + r * lanes_, lanes_, T{0});
            }
          }
          return;
        }
        T* const saved = Base::records_at(batch, time) + product.spec->saved * width_;
        kernels_.pack({View{saved + columns.begin, kElementTypeOf<T>, 0, Base::record_size_, 1},
                       rows, columns.size(), target, operand_panel_, lanes_});
      });
      round_panels(product.operand, operand_panel_, columns, chunk.rows);
    };
    pack(input_);
    for (const Reversed<T>& product : stages_) pack(product);
  }

  void scatter_input_gradient(const Batch& batch, const Chunk& chunk, int part) const {
    const Range columns = Base::share_of(sizes_.input, part);
    if (x_ == nullptr || columns.size() == 0) return;
    for_each_step(batch, chunk, [&](int64_t time, int64_t rows, int64_t offset) {
      kernels_.add(Base::transfer(gradients_[kX], batch, {0, rows}, time, columns,
                                  x_ + offset * x_row_, x_row_));
    });
  }

  void add_weight_gradient(const Reversed<T>& product, int64_t rows, int part) const {
    if (product.operand == nullptr) return;
    const Range units = Base::share_of(product.units, part);
    T* const strip = strips_ + part * kStripUnits * strip_row_;
    for (int i = 0; i < product.spec->gates.count; ++i) {
      const View gate = Base::gate_of(gradients_, product.spec->matrix, product.spec->gates[i]);
      T* const slot = slots_ + (product.spec->first_slot + i) * width_;
      for (int64_t unit = units.begin; unit < units.end; unit += kStripUnits) {
        if (interruption_.requested()) return;
        const int64_t count = std::min(kStripUnits, units.end - unit);
        // Panels that adjoin make a plain transposition.
        kernels_.pack({View{slot + unit, kElementTypeOf<T>, 0, 1, slot_row_}, count, rows, strip,
                       lanes_, strip_row_});
        // NOLINTNEXTLINE(readability-suspicious-call-argument): the strip is transposed
        rounded({strip, strip_row_}, {strip, strip_row_}, count, rows);
        multiply({.a = strip,
                  .a_row = strip_row_,
                  .b = product.operand,
                  .b_panel = operand_panel_,
                  .c = static_cast<T*>(gate.data) + unit * gate.row,
                  .c_row = gate.row,
                  .rows = count,
                  .columns = product.columns,
                  .depth = rows,
                  .accumulate = true});
      }
    }
  }

  void add_constant_gradients(int64_t rows, int part) const {
    const Range units = Base::share_of(sizes_.hidden, part);
    for (const Term& term : spec_.terms) {
      if (!wanted(term.operand)) continue;
      T* const sums = static_cast<T*>(gradients_[term.operand].data) +
                      Base::layer_.block_of(term.operand, term.gate) * sizes_.hidden;
      kernels_.add_column_sums(slots_ + term.slot * width_ + units.begin, slot_row_, rows,
                               units.size(), sums + units.begin);
    }
  }

  const std::array<View, kOperands>& gradients_;
  const int64_t chunk_rows_;
  const int64_t slot_row_;
  const int64_t operand_panel_;
  const int64_t strip_row_;
  const int64_t x_row_;
  T* const slots_;   // the chunk's
  T* const strips_;  // for each part, some units' slots, transposed
  T* const x_;       // the chunk's gradient of X
  T* const held_;    // the states' gradients, of the rows that skip a step
  const PairKernels* const pairs_;
  const int64_t rounded_row_;
  T* const rounded_;  // for each part, some rows of slots in bfloat16
  const Reversed<T> input_;
  std::array<Reversed<T>, kMaxStages> stages_;
};

template <class T>
void backward_as(const Problem& problem, const Views& gradients, const Machine& machine) {
  Scratch scratch;
  const Schedule schedule(problem, scratch);
  if (schedule.real_steps == 0) return;
  const Sharing sharing = share_backward(problem, schedule.real_steps, machine.threads);
  Interruption interruption(is_long(problem, schedule.real_steps) ? machine.check : nullptr);
  std::vector<BackwardJob<T>> jobs;
  jobs.reserve(problem.layer.directions());
  for (int direction = 0; direction < problem.layer.directions(); ++direction) {
    jobs.emplace_back(problem, gradients, machine, schedule, direction, sharing.parts, scratch,
                      interruption);
  }
  run_jobs(jobs, sharing, machine, interruption);
}

}  // namespace

void backward(const Problem& problem, const Views& gradients, const Machine& machine) {
  if (problem.sizes.hidden == 0) return;
  (problem.wide ? backward_as<double> : backward_as<float>)(problem, gradients, machine);
}

}  // namespace onnxrnn::cpu
