#include "cpu/job.h"

#include "cpu/weights.h"

namespace onnxrnn::cpu {
namespace {

template <class T>
CellOptions<T> cell_options(const Problem& problem, int direction) {
  const Layer& layer = problem.layer;
  const auto& views = problem.views[direction];
  CellOptions<T> options{};
  bool usual = true;
  const auto defaults = default_activations(layer.cell);
  for (size_t i = 0; i < defaults.size(); ++i) {
    const Activation& activation = layer.activations[direction][i];
    options.functions[i] = {activation.kind, static_cast<T>(activation.alpha),
                            static_cast<T>(activation.beta)};
    usual = usual && activation.kind == defaults[i];
  }
  options.clip = static_cast<T>(layer.clip);
  options.cell_clip = static_cast<T>(layer.cell_clip);
  options.projection_clip = static_cast<T>(layer.projection_clip);
  options.forget_bias = static_cast<T>(layer.forget_bias);
  options.clipped = layer.clip != kNoClip;
  options.cell_clipped = layer.cell_clip != kNoClip;
  options.input_forget = layer.input_forget;
  options.peepholes =
      problem.packed != nullptr ? problem.packed->peepholes : views[kPeepholes].data != nullptr;
  options.masked = views[kCellMask].data != nullptr;
  options.gates_traced = views[kGates].data != nullptr;
  options.cells_traced = views[kCells].data != nullptr;
  options.plain = usual && !options.clipped && !options.cell_clipped && !options.input_forget &&
                  !options.peepholes && !options.masked && !options.gates_traced;
  return options;
}

template <class T>
int64_t unit_width(const Problem& problem, const Machine& machine) {
  if (problem.packed != nullptr) return problem.packed->sections.constant_width;
  return round_up(std::max(problem.sizes.hidden, problem.sizes.output),
                  kernels_of<T>(machine).lanes);
}

}  // namespace

int64_t record_size(const Problem& problem, const Machine& machine) {
  const int saved = machine.kernels->single.cells[static_cast<int>(problem.layer.cell)].spec.saved;
  return saved * (problem.wide ? unit_width<double> : unit_width<float>)(problem, machine);
}

Schedule::Schedule(const Problem& problem, Scratch& scratch) {
  const int64_t count = problem.sizes.batch;
  const std::span<Row> sorted(scratch.take<Row>({count}), count);
  for (int64_t n = 0; n < count; ++n) {
    sorted[n] = {n, problem.lengths.empty() ? problem.sizes.steps : problem.lengths[n]};
    if (__builtin_add_overflow(real_steps, sorted[n].length, &real_steps)) real_steps = INT64_MAX;
  }
  if (!problem.lengths.empty()) {
    std::ranges::sort(sorted, [](Row a, Row b) {
      return a.length != b.length ? a.length > b.length : a.index < b.index;
    });
  }
  rows = sorted;
}

void run_watched(int workers, const std::function<void(int)>& work, const Machine& machine,
                 Interruption& interruption) {
  std::atomic<int> running = 0;
  machine.run(workers, [&](int worker) {
    ++running;
    work(worker);
    --running;
    while (interruption.on_calling_thread() && running > 0 && !interruption.requested()) {
      std::this_thread::yield();
    }
  });
}

template <class T>
Job<T>::Job(const Problem& problem, const Machine& machine, int direction,
            std::span<const Row> rows, int parts, Scratch& scratch, Interruption& interruption)
    : interruption_(interruption),
      has_long_steps_(problem.sizes.hidden >= 512),
      layer_(problem.layer),
      packed_(problem.packed),
      direction_(direction),
      sizes_(problem.sizes),
      views_(problem.views[direction]),
      kernel_set_(*machine.kernels),
      kernels_(kernels_of<T>(machine)),
      cell_(kernels_.cells[static_cast<int>(layer_.cell)]),
      spec_(cell_.spec),
      lanes_(kernels_.lanes),
      group_(packed_ != nullptr ? kStoredWidth : lanes_),
      reverse_(layer_.runs_backward(direction)),
      breaks_(views_, reverse_),
      rows_(rows),
      batch_rows_((std::ssize(rows) + batches() - 1) / batches()),
      width_(unit_width<T>(problem, machine)),
      plane_row_(stride_for<T>(std::max(sizes_.hidden, sizes_.output))),
      record_size_(spec_.saved * width_),
      crew_(parts, scratch),
      options_(cell_options<T>(problem, direction)),
      own_constants_(packed_ != nullptr ? nullptr : scratch.take<T>({spec_.constants + 1, width_})),
      constants_(packed_ != nullptr ? reinterpret_cast<const T*>(packed_->section(direction, 0))
                                    : own_constants_),
      planes_(scratch.take<T>({spec_.planes, batch_rows_, plane_row_})) {
  if (problem.records != nullptr) {
    records_ =
        static_cast<T*>(problem.records) + direction * sizes_.steps * sizes_.batch * record_size_;
  }
}

template <class T>
void Job<T>::load_state(const View& state, const Batch& batch, Range rows, int64_t columns,
                        T* target) const {
  if (state.data != nullptr) {
    kernels_.load(transfer(state, batch, rows, 0, {0, columns}, target, plane_row_));
  } else {
    std::fill_n(target + rows.begin * plane_row_, rows.size() * plane_row_, T{0});
  }
}

template <class T>
void Job<T>::fill_constants(int part) const {
  if (own_constants_ == nullptr) return;
  const Batch one{&kOnlyRow, 1, 0};
  const Range units = share_of(sizes_.hidden, part);
  const int64_t padded = whole_vectors(units.size());
  for (int index = 0; index < spec_.constants; ++index) {
    std::fill_n(own_constants_ + index * width_ + units.begin, padded, T{0});
  }
  T* const spare = own_constants_ + spec_.constants * width_;
  for (const Term& term : spec_.terms) {
    if (views_[term.operand].data == nullptr) continue;
    const int64_t first = layer_.block_of(term.operand, term.gate) * sizes_.hidden;
    kernels_.load(
        transfer(advanced(views_[term.operand], 0, first), one, {0, 1}, 0, units, spare, 0));
    kernels_.add_column_sums(spare + units.begin, 0, 1, padded,
                             own_constants_ + term.constant * width_ + units.begin);
  }
}

template <class T>
Weights<T> Job<T>::weights_of(int product) const {
  if constexpr (std::is_same_v<T, float>) {
    if (packed_ != nullptr) {
      const PanelLayout& layout = packed_->sections.layouts[product];
      return {kernels_,
              Panels<T>{layout, packed_->section(direction_, packed_->sections.offsets[product]),
                        kernel_set_.stored_product(layout.type)}};
    }
  }
  const ProductSpec& spec = product == 0 ? spec_.input : spec_.stages[product - 1];
  List<View, 4> gates;
  for (const int gate : spec.gates) gates.add(gate_of(views_, spec.matrix, gate));
  if (product == 0) return {kernels_, gates, sizes_.hidden, sizes_.input};
  return {kernels_, gates, units_of(product - 1), depth_of(product - 1)};
}

template <class T>
Weights<T> Job<T>::weights_of(int product, int64_t rows, int64_t passes, Scratch& scratch) const {
  Weights<T> weights = weights_of(product);
  const Operand matrix = product == 0 ? kW : spec_.stages[product - 1].matrix;
  if (packed_ == nullptr && matrix != kNoOperand &&
      worth_packing(views_[matrix], weights.panels().depth, rows, passes, lanes_)) {
    weights.reserve_panels(scratch);
  }
  return weights;
}

template <class T>
void Job<T>::clear_padding(Row row) const {
  if (row.length == sizes_.steps) return;
  for (const Port& port : spec_.ports) {
    if (port.operand < kFirstOutput || views_[port.operand].data == nullptr) continue;
    const View output = advanced(views_[port.operand], 0, port.block * sizes_.hidden);
    for (int64_t time = row.length; time < sizes_.steps; ++time) {
      clear(output, time, row.index, units_of(port.stage));
    }
  }
}

template <class T>
void Job<T>::clear_skipped_records(Row row, int64_t place) const {
  if (records_ == nullptr || !breaks_.can_skip()) return;
  for (int64_t step = 0; step < row.length; ++step) {
    if (!breaks_.skips(row, step)) continue;
    std::fill_n(records_ + (step * sizes_.batch + place) * record_size_, record_size_, T{0});
  }
}

template <class T>
void Job<T>::reset(T* plane, const Batch& batch, Range rows, int64_t step, Range units) const {
  for (int64_t r = rows.begin; r < rows.end; ++r) {
    if (breaks_.resets_before(batch.rows[r], step))
      std::ranges::fill(units_in(plane, r, units), T{0});
  }
}

template <class T>
void Job<T>::clear(const View& output, int64_t time, int64_t row, int64_t columns) {
  const int64_t first = time * output.time + row * output.row;
  std::fill(static_cast<std::byte*>(advanced(output, 0, first).data),
            static_cast<std::byte*>(advanced(output, 0, first + columns).data), std::byte{0});
}

template <class T>
Step<T> Job<T>::blank_step() const {
  Step<T> step{};
  step.options = &options_;
  step.width = width_;
  step.group = group_;
  step.constants = constants_;
  for (int index = 0; index < spec_.planes; ++index) step.planes[index] = plane(index);
  step.plane_row = plane_row_;
  return step;
}

template class Job<float>;
template class Job<double>;

}  // namespace onnxrnn::cpu
