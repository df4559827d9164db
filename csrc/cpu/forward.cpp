// The forward time loop, for every cell.

#include "cpu/job.h"
#include "cpu/sweep.h"
#include "cpu/weights.h"

namespace onnxrnn::cpu {
namespace {

// A stage's products for this many bytes' worth of units go straight on to the cell, from L1.
constexpr int64_t kBlockBytes = 8192;
// X is multiplied by W this many rows at a time, so that the results wait in L2.
constexpr int64_t kChunkRows = 128;

template <class T>
class ForwardJob : public Job<T> {
  using Base = Job<T>;
  using Base::batch_rows_, Base::cell_, Base::crew_, Base::has_long_steps_, Base::interruption_,
      Base::kernels_, Base::lanes_, Base::plane_row_, Base::sizes_, Base::spec_, Base::views_;

 public:
  // `rows` are every `groups`th of the schedule, from number `group` on.
  ForwardJob(const Problem& problem, const Machine& machine, const Schedule& schedule,
             int direction, std::span<const Row> rows, int group, const Sharing& sharing,
             Scratch& scratch, Interruption& interruption)
      : Base(problem, machine, direction, rows, sharing.parts, scratch, interruption),
        group_(group),
        groups_(sharing.groups),
        chunk_rows_(std::min(std::max(kChunkRows, batch_rows_),
                             batch_rows_ * std::min(rows[0].length, kChunkRows))),
        x_row_(stride_for<T>(sizes_.input)),
        input_row_(stride_for<T>(Base::whole_vectors(sizes_.hidden) * spec_.input.gates.count)),
        block_size_(std::max<int64_t>(kBlockBytes / sizeof(T),
                                      batch_rows_ * kernels_.tile_vectors * lanes_ * 4)),
        x_(scratch.take<T>({chunk_rows_, x_row_})),
        inputs_(scratch.take<T>({chunk_rows_, input_row_})),
        blocks_(scratch.take<T>({sharing.parts, block_size_})) {
    const int64_t steps = schedule.rows[0].length;
    input_ = prepare(spec_.input, sizes_.hidden, sizes_.input, schedule.real_steps, 1, scratch);
    packs_as_it_goes_ =
        input_.packed() && Base::batches() == 1 && batch_rows_ * rows[0].length <= chunk_rows_;
    for (int stage = 0; stage < spec_.stages.count; ++stage) {
      stages_[stage] = prepare(spec_.stages[stage], Base::units_of(stage), Base::depth_of(stage),
                               schedule.real_steps / std::max<int64_t>(steps, 1), steps, scratch);
    }
    if (spec_.stages.count == 1 && stages_[0].packed()) {
      const int64_t block = sweep_block(problem);
      if (block > 0) sweep_ = Sweep<T>(stages_[0], sizes_.hidden, block, scratch);
    }
  }

  void run(Crew::Member member) const {
    for (int64_t index = 0; index < Base::batches(); ++index) {
      const Batch batch = Base::batch_at(index, group_, groups_);
      Step<T> step = Base::blank_step();
      step.input_row = input_row_;
      step.last_input_gate = input_.last_gate_stride();
      step.record_row = Base::record_size_ * groups_;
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
  Weights<T> prepare(const ProductSpec& product, int64_t units, int64_t depth, int64_t rows,
                     int64_t passes, Scratch& scratch) const {
    List<View, 4> gates;
    for (const int gate : product.gates) gates.add(Base::gate_of(views_, product.matrix, gate));
    Weights<T> weights(kernels_, gates, units, depth);
    if (gates.count > 0 && worth_packing(gates[0], depth, rows, passes, lanes_)) {
      weights.reserve_panels(scratch);
    }
    return weights;
  }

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
    Base::load_state(views_[kInitialH], batch, rows, sizes_.output, Base::plane(kHidden));
    Base::load_state(views_[kInitialC], batch, rows, sizes_.hidden, Base::plane(kCell));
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

  void project(int64_t rows, int part) const {
    const Range units = share_of(sizes_.hidden, part);
    const auto results = [&](int64_t unit) {
      return Rows<T>{inputs_ + unit * input_.gates(), input_row_};
    };
    if (!packs_as_it_goes_) {
      return Base::in_pieces(units, [&](Range piece) {
        input_.multiply(piece, {x_, x_row_}, rows, results(piece.begin), true);
      });
    }
    // Each strip of W is packed over the one before, and so never leaves the cache.
    const int64_t strip = kernels_.tile_vectors * lanes_;
    for (int64_t unit = units.begin; unit < units.end && !interruption_.requested();
         unit += strip) {
      const Weights<T> weights = input_.moved(unit, units.begin);
      const Range first{0, std::min(strip, units.end - unit)};
      weights.pack(first);
      weights.multiply(first, {x_, x_row_}, rows, results(unit), false);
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
          if (stage == 0 && time == chunk.steps.begin) project(chunk.rows, part);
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
    if (sweep_.in_use()) {
      sweep_.run(step, time, units, cell_.forward[stage]);
    } else {
      run_blocks(time, stage, units, blocks_ + part * block_size_, step);
    }
    move_ports(true);
  }

  void run_blocks(int64_t time, int stage, Range units, T* products, Step<T>& step) const {
    const Weights<T>& weights = stages_[stage];
    int64_t block_units = Base::whole_vectors(units.size());
    int64_t blocks = 1;
    if (block_units * weights.gates() * step.rows > block_size_) {
      const int64_t grain = kernels_.tile_vectors * lanes_;
      block_units = block_size_ / (weights.gates() * step.rows * grain) * grain;
      blocks = (units.size() + block_units - 1) / block_units;
    }
    step.products = products;
    step.product_row = block_units * weights.gates();
    // Odd steps walk the weights backward, and so start with those that are still in cache.
    const bool last_first = time % 2 == 1;
    for (int64_t turn = 0; turn < blocks; ++turn) {
      if (has_long_steps_ && interruption_.requested()) return;
      step.first_unit = units.begin + (last_first ? blocks - 1 - turn : turn) * block_units;
      step.end_unit = std::min(step.first_unit + block_units, units.end);
      weights.multiply({step.first_unit, step.end_unit},
                       {step.planes[spec_.stages[stage].plane], plane_row_}, step.rows,
                       {products, step.product_row}, last_first);
      cell_.forward[stage](step);
    }
  }

  // Writes the final states, and the zeros past each sequence's end.
  void finish(const Batch& batch, int part) const {
    const Range rows = piece_of(batch.count, part, crew_.parts());
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      const Row row = batch.rows[r];
      const auto store_state = [&](Operand state, int index, int64_t columns) {
        if (views_[state].data == nullptr) return;
        if (row.length == 0) return clear(views_[state], 0, row.index, columns);
        kernels_.store(Base::transfer(views_[state], batch, {r, r + 1}, 0, {0, columns},
                                      Base::plane(index), plane_row_));
      };
      store_state(kFinalH, row.length % 2 == 0 ? kHidden : kNextHidden, sizes_.output);
      store_state(kFinalC, kCell, sizes_.hidden);
      if (row.length == sizes_.steps) continue;
      for (const Port& port : spec_.ports) {
        if (port.operand < kFirstOutput || views_[port.operand].data == nullptr) continue;
        const View output = advanced(views_[port.operand], 0, port.block * sizes_.hidden);
        for (int64_t time = row.length; time < sizes_.steps; ++time) {
          clear(output, time, row.index, Base::units_of(port.stage));
        }
      }
    }
  }

  static void clear(const View& output, int64_t time, int64_t row, int64_t columns) {
    const int64_t first = time * output.time + row * output.row;
    std::fill(static_cast<std::byte*>(advanced(output, 0, first).data),
              static_cast<std::byte*>(advanced(output, 0, first + columns).data), std::byte{0});
  }

  const int group_;
  const int groups_;
  const int64_t chunk_rows_;
  const int64_t x_row_;
  const int64_t input_row_;
  const int64_t block_size_;
  T* const x_;       // a chunk of X
  T* const inputs_;  // its product with W
  T* const blocks_;  // for each part, a block of a stage's product
  Weights<T> input_;
  bool packs_as_it_goes_;  // W, when it is used only once
  std::array<Weights<T>, kMaxStages> stages_;
  Sweep<T> sweep_;
};

// Deals the sequences out in turn, so that the groups get equal work from a ragged batch.
std::span<const Row> deal(std::span<const Row> rows, int group, int groups, Scratch& scratch) {
  if (groups == 1) return rows;
  const int64_t count = (std::ssize(rows) - group + groups - 1) / groups;
  const std::span<Row> dealt(scratch.take<Row>({count}), count);
  for (int64_t i = 0; i < count; ++i) dealt[i] = rows[group + i * groups];
  return dealt;
}

template <class T>
void forward_as(const Problem& problem, const Machine& machine) {
  Scratch scratch;
  const Schedule schedule(problem, scratch);
  const Sharing sharing =
      share_forward(problem, schedule.real_steps, kernels_of<T>(machine).lanes, machine.threads);
  Interruption interruption(is_long(problem, schedule.real_steps) ? machine.check : nullptr);
  std::vector<ForwardJob<T>> jobs;
  jobs.reserve(static_cast<size_t>(problem.layer.directions()) * sharing.groups);
  for (int direction = 0; direction < problem.layer.directions(); ++direction) {
    for (int group = 0; group < sharing.groups; ++group) {
      jobs.emplace_back(problem, machine, schedule, direction,
                        deal(schedule.rows, group, sharing.groups, scratch), group, sharing,
                        scratch, interruption);
    }
  }
  run_jobs(jobs, sharing, machine, interruption);
}

}  // namespace

void forward(const Problem& problem, const Machine& machine) {
  if (problem.sizes.batch == 0 || (problem.sizes.hidden == 0 && problem.sizes.output == 0)) return;
  (problem.wide ? forward_as<double> : forward_as<float>)(problem, machine);
}

}  // namespace onnxrnn::cpu
