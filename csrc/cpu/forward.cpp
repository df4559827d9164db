// The forward time loop, for every cell.

#include "cpu/job.h"
#include "cpu/sweep.h"
#include "cpu/tiny_job.h"
#include "cpu/weights.h"

namespace onnxrnn::cpu {
namespace {

// A stage's products for this many bytes' worth of units go straight on to the cell, from L1.
constexpr int64_t kBlockBytes = 8192;
// X is multiplied by W this many rows at a time, so that the results wait in L2.
constexpr int64_t kForwardChunkRows = 128;

template <class T>
class ForwardJob : public Job<T> {
  using Base = Job<T>;
  using Base::batch_rows_, Base::breaks_, Base::cell_, Base::crew_, Base::has_long_steps_,
      Base::interruption_, Base::kernels_, Base::lanes_, Base::plane_row_, Base::sizes_,
      Base::spec_, Base::views_;

 public:
  ForwardJob(const Problem& problem, const Machine& machine, const Schedule& schedule,
             int direction, const Dealt& dealt, int parts, Scratch& scratch,
             Interruption& interruption)
      : Base(problem, machine, direction, dealt.rows, parts, scratch, interruption),
        dealt_(dealt),
        chunk_rows_(std::min(std::max(kForwardChunkRows, batch_rows_),
                             batch_rows_ * std::min(dealt.rows[0].length, kForwardChunkRows))),
        x_row_(stride_for<T>(sizes_.input)),
        input_row_(stride_for<T>(whole_groups(sizes_.hidden) * spec_.input.gates.count)),
        strip_(whole_groups(kernels_.tile_vectors * lanes_)),
        block_size_(std::max<int64_t>(kBlockBytes / sizeof(T), batch_rows_ * strip_ * 4)),
        x_(scratch.take<T>({chunk_rows_, x_row_})),
        inputs_(scratch.take<T>({chunk_rows_, input_row_})),
        blocks_(scratch.take<T>({parts, block_size_})),
        held_(Base::take_held_states(scratch)),
        quantised_x_(chunk_rows_ * quantised_row(sizes_.input)),
        quantised_size_(quantised_x_ +
                        batch_rows_ * quantised_row(std::max(sizes_.hidden, sizes_.output))),
        pairs_(pair_kernels(problem, machine)),
        quantised_(is_quantised(problem) || pairs_ != nullptr
                       ? scratch.take<T>({parts, quantised_size_})
                       : nullptr),
        input_(Base::weights_of(0, schedule.real_steps, 1, scratch)),
        packs_as_it_goes_(input_.fills_panels() && Base::batches() == 1 &&
                          batch_rows_ * dealt.rows[0].length <= chunk_rows_),
        projects_in_blocks_(problem.packed != nullptr && sizes_.steps == 1),
        last_first_(problem.last_first) {
    const int64_t steps = schedule.rows[0].length;
    const int64_t rows = schedule.real_steps / std::max<int64_t>(steps, 1);
    for (int stage = 0; stage < spec_.stages.count; ++stage) {
      stages_[stage] = Base::weights_of(1 + stage, rows, steps, scratch);
      stages_[stage].round_with(pairs_);
    }
    input_.round_with(pairs_);
    if (spec_.stages.count == 1 && stages_[0].packed()) {
      const int64_t block = sweep_block(problem);
      if (block > 0) sweep_ = Sweep<T>(stages_[0].panels(), sizes_.hidden, block, scratch);
    }
  }

  void run(Crew::Member member) const {
    for (int64_t index = 0; index < Base::batches(); ++index) {
      const Batch batch = Base::batch_at(index, dealt_.group, dealt_.groups);
      Step<T> step = Base::blank_step();
      step.input_row = input_row_;
      step.last_input_gate = input_.last_gate_stride();
      step.record_row = Base::record_size_ * dealt_.groups;
      Chunk chunk;
      do {
        chunk = chunk_at(batch, chunk.steps.end, /*onward=*/true, chunk_rows_);
        member.phase([&](int part) {
          if (chunk.steps.begin == 0) start(batch, part, index == 0);
          gather(batch, chunk, part);
        });
        run_chunk(batch, chunk, step, member);
        if (interruption_.requested()) return;
      } while (chunk.steps.end < batch.steps());
      member.phase([&](int part) { finish(batch, part); });
    }
  }

 private:
  int64_t whole_groups(int64_t units) const { return (units + Base::group_ - 1) & -Base::group_; }

  // A part keeps the same units in every product and step.
  Range share_of(int64_t units, int part) const {
    return sweep_.in_use() ? piece_of(units, part, crew_.parts(), sweep_.block())
                           : Base::share_of(units, part);
  }

  void start(const Batch& batch, int part, bool first_batch) const {
    if (first_batch) {
      Base::fill_constants(part);
      for (int stage = 0; stage < spec_.stages.count; ++stage) {
        Base::in_pieces(share_of(Base::units_of(stage), part),
                        [&](Range units) { stages_[stage].pack(units); });
      }
      if (!packs_as_it_goes_) {
        Base::in_pieces(share_of(sizes_.hidden, part), [&](Range units) { input_.pack(units); });
      }
    }
    const Range rows = piece_of(batch.count, part, crew_.parts());
    for (const State& state : spec_.states) {
      const int64_t units = Base::units_of(state.stage);
      Base::load_state(views_[state.initial], batch, rows, units, Base::plane(state.plane));
      if (breaks_.any()) Base::reset(Base::plane(state.plane), batch, rows, 0, {0, units});
    }
  }

  void gather(const Batch& batch, const Chunk& chunk, int part) const {
    if (sizes_.input == 0) return;
    const Range own = piece_of(chunk.rows, part, crew_.parts());
    for_each_step(batch, chunk, [&](int64_t time, int64_t running, int64_t offset) {
      const Range rows{std::max<int64_t>(own.begin - offset, 0),
                       std::min(own.end - offset, running)};
      if (rows.size() > 0) {
        kernels_.load(Base::transfer(views_[kX], batch, rows, time, {0, sizes_.input},
                                     x_ + offset * x_row_, x_row_));
      }
    });
  }

  Rows<T> inputs_at(int64_t unit) const { return {inputs_ + unit * input_.gates(), input_row_}; }

  // Rows as their product takes them. Each part quantises its own copy, which saves a meeting.
  Rows<const T> operand(const Weights<T>& weights, Rows<const T> a, int64_t rows, int64_t depth,
                        int part, int64_t offset) const {
    if constexpr (std::is_same_v<T, float>) {
      if (pairs_ != nullptr ? weights.is_rounded() : quantised_ != nullptr) {
        T* const target = quantised_ + part * quantised_size_ + offset;
        if (pairs_ != nullptr) {
          pairs_->round_rows({a.data, a.stride, 1}, {target, quantised_row(depth), 1}, rows, depth);
        } else {
          Base::kernel_set_.int8->quantise(a.data, a.stride, rows, depth, target);
        }
        return {target, quantised_row(depth)};
      }
    }
    return a;
  }
  Rows<const T> x_operand(int64_t rows, int part) const {
    return operand(input_, {x_, x_row_}, rows, sizes_.input, part, 0);
  }

  void project(Range units, Rows<const T> x, int64_t rows, bool last_first) const {
    input_.multiply(units, x, rows, inputs_at(units.begin), last_first);
  }

  void project(int64_t rows, int part) const {
    const Range units = share_of(sizes_.hidden, part);
    const Rows<const T> x = x_operand(rows, part);
    if (!packs_as_it_goes_) {
      return Base::in_pieces(units, [&](Range piece) { project(piece, x, rows, true); });
    }
    // Each strip of W is packed over the one before, and so never leaves the cache.
    for (int64_t unit = units.begin; unit < units.end && !interruption_.requested();
         unit += strip_) {
      const Weights<T> weights = input_.moved(unit, units.begin);
      const Range first{0, std::min(strip_, units.end - unit)};
      weights.pack(first);
      weights.multiply(first, x, rows, inputs_at(unit), false);
    }
  }

  void run_chunk(const Batch& batch, const Chunk& chunk, Step<T>& step,
                 Crew::Member& member) const {
    step.inputs = inputs_;
    for (int64_t time = chunk.steps.begin; time < chunk.steps.end; ++time) {
      if (has_long_steps_ && interruption_.requested()) return;
      step.rows = batch.running_at(time);
      step.records = Base::records_at(batch, time);
      for (int stage = 0; stage < spec_.stages.count; ++stage) {
        member.phase([&](int part) {
          if (stage == 0 && time == chunk.steps.begin && !projects_in_blocks_)
            project(chunk.rows, part);
          run_stage(batch, time, stage, part, step);
        });
      }
      std::swap(step.planes[kHidden], step.planes[kNextHidden]);
      step.inputs += step.rows * input_row_;
    }
  }

  void run_stage(const Batch& batch, int64_t time, int stage, int part, Step<T>& step) const {
    const Range units = share_of(Base::units_of(stage), part);
    if (units.size() == 0) return;
    const auto move_ports = [&](bool outputs) {
      for (const Port& port : spec_.ports) {
        if (port.stage != stage || (port.operand >= kFirstOutput) != outputs) continue;
        if (views_[port.operand].data == nullptr) continue;
        (outputs ? kernels_.store : kernels_.load)(
            Base::transfer(advanced(views_[port.operand], 0, port.block * sizes_.hidden), batch,
                           {0, step.rows}, time, units, step.planes[port.plane], plane_row_));
      }
    };
    move_ports(false);
    step.last_product_gate = stages_[stage].last_gate_stride();
    const auto compute = [&] {
      if (!sweep_.in_use()) return run_blocks(time, stage, units, part, step);
      const bool afresh = time == 0 || breaks_.skips(batch.rows[0], time - 1) ||
                          breaks_.resets_before(batch.rows[0], time);
      sweep_.run(step, time, afresh, units, cell_.forward[stage]);
    };
    if (!breaks_.any()) {
      compute();
      return move_ports(true);
    }

    // Rows that skip the step take it with the others, and then get their states back.
    const Range rows{0, step.rows};
    const auto hold = [&](const State& state, int64_t row, std::span<T> held) {
      std::ranges::copy(Base::units_in(step.planes[state.plane], row, units), held.begin());
    };
    const auto give_back = [&](const State& state, int64_t row, std::span<T> held) {
      std::ranges::copy(held, Base::units_in(step.planes[state.next_plane()], row, units).begin());
    };
    Base::for_each_skipped(held_, batch, rows, time, stage, units, hold);
    if (step.rows > 1 || !breaks_.skips(batch.rows[0], time)) compute();
    Base::for_each_skipped(held_, batch, rows, time, stage, units, give_back);
    move_ports(true);
    // Now, as all parts read the state in the next step.
    for (const State& state : spec_.states) {
      if (state.stage != stage) continue;
      Base::reset(step.planes[state.next_plane()], batch, rows, time + 1, units);
    }
  }

  void run_blocks(int64_t time, int stage, Range units, int part, Step<T>& step) const {
    T* const products = blocks_ + part * block_size_;
    const Weights<T>& weights = stages_[stage];
    const bool projects = projects_in_blocks_ && stage == 0;
    const Rows<const T> x = projects ? x_operand(step.rows, part) : Rows<const T>{};
    const Rows<const T> state =
        operand(weights, {step.planes[spec_.stages[stage].plane], plane_row_}, step.rows,
                Base::depth_of(stage), part, quantised_x_);
    int64_t block_units = whole_groups(units.size());
    if (block_units * weights.gates() * step.rows > block_size_) {
      block_units = block_size_ / (weights.gates() * step.rows * strip_) * strip_;
    }
    if (projects) block_units = std::min(block_units, 2 * strip_);
    const int64_t blocks =
        block_units >= units.size() ? 1 : (units.size() + block_units - 1) / block_units;
    step.products = products;
    step.product_row = block_units * weights.gates();
    // Odd steps walk the weights backward, and so start with those that are still in cache.
    const bool last_first = (time % 2 == 1) != last_first_;
    for (int64_t turn = 0; turn < blocks; ++turn) {
      if (has_long_steps_ && interruption_.requested()) return;
      step.first_unit = units.begin + (last_first ? blocks - 1 - turn : turn) * block_units;
      step.end_unit = std::min(step.first_unit + block_units, units.end);
      const Range block{step.first_unit, step.end_unit};
      if (projects && !last_first) project(block, x, step.rows, false);
      weights.multiply(block, state, step.rows, {products, step.product_row}, last_first);
      if (projects && last_first) project(block, x, step.rows, true);
      cell_.forward[stage](step);
    }
  }

  // Writes the final states, and the zeros past each sequence's end.
  void finish(const Batch& batch, int part) const {
    const Range rows = piece_of(batch.count, part, crew_.parts());
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const Row row = batch.rows[r];
      for (const State& state : spec_.states) {
        const View& target = views_[state.final];
        if (target.data == nullptr) continue;
        const int64_t units = Base::units_of(state.stage);
        if (row.length == 0) {
          Base::clear(target, 0, row.index, units);
        } else {
          T* const last = Base::plane(row.length % 2 == 0 ? state.plane : state.next_plane());
          kernels_.store(
              Base::transfer(target, batch, {r, r + 1}, 0, {0, units}, last, plane_row_));
        }
      }
      Base::clear_padding(row);
      Base::clear_skipped_records(row, batch.first + r * dealt_.groups);
    }
  }

  const Dealt dealt_;
  const int64_t chunk_rows_;
  const int64_t x_row_;
  const int64_t input_row_;
  const int64_t strip_;  // units, as many as the tile for many rows is wide
  const int64_t block_size_;
  T* const x_;       // a chunk of X
  T* const inputs_;  // its product with W
  T* const blocks_;  // for each part, a block of a stage's product
  T* const held_;    // the states of the rows that skip a step
  const int64_t quantised_x_;
  const int64_t quantised_size_;
  const PairKernels* const pairs_;
  T* const quantised_;  // for each part, a chunk of X and a stage's operand, in int8 or bfloat16
  Weights<T> input_;
  const bool packs_as_it_goes_;    // W, when it is used only once
  const bool projects_in_blocks_;  // in a single step, so that W and R take one walk
  const bool last_first_;
  std::array<Weights<T>, kMaxStages> stages_;
  Sweep<T> sweep_;
};

// Deals the sequences out in turn, so that the groups get equal work from a ragged batch.
Dealt deal(std::span<const Row> rows, int group, int groups, Scratch& scratch) {
  if (groups == 1) return {rows, 0, 1};
  const int64_t count = (std::ssize(rows) - group + groups - 1) / groups;
  const std::span<Row> dealt(scratch.take<Row>({count}), count);
  for (int64_t i = 0; i < count; ++i) dealt[i] = rows[group + i * groups];
  return {dealt, group, groups};
}

template <class SomeJob>
void forward_as(const Problem& problem, const Machine& machine, int64_t lanes) {
  Scratch scratch(machine.workspace);
  const Schedule schedule(problem, scratch);
  const Sharing sharing = share_forward(problem, schedule.real_steps, lanes, machine.threads);
  Interruption interruption(is_long(problem, schedule.real_steps) ? machine.check : nullptr);
  static_assert(std::is_trivially_destructible_v<SomeJob>);
  const int count = problem.layer.directions() * sharing.groups;
  const std::span<SomeJob> jobs(scratch.take<SomeJob>({count}), count);
  for (int index = 0; index < count; ++index) {
    std::construct_at(&jobs[index], problem, machine, schedule, index / sharing.groups,
                      deal(schedule.rows, index % sharing.groups, sharing.groups, scratch),
                      sharing.parts, scratch, interruption);
  }
  run_jobs(jobs, sharing, machine, interruption);
}

}  // namespace

void forward(const Problem& problem, const Machine& machine) {
  if (problem.sizes.batch == 0 || (problem.sizes.hidden == 0 && problem.sizes.output == 0)) return;
  if (problem.wide) {
    forward_as<ForwardJob<double>>(problem, machine, machine.kernels->wide.lanes);
  } else if (tiny_kernel(problem, machine) != nullptr) {
    forward_as<TinyJob>(problem, machine, problem.sizes.hidden);  // its units are not shared out
  } else {
    forward_as<ForwardJob<float>>(problem, machine, machine.kernels->single.lanes);
  }
}

}  // namespace onnxrnn::cpu
