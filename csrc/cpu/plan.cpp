#include "cpu/plan.h"

#include <algorithm>
#include <cmath>

#include "cpu/packed.h"

namespace onnxrnn::cpu {
namespace {

// Work is counted in multiply-adds at the machine's peak: some 50,000 to the microsecond. The costs
// of threads are those of cores that share no cache.
constexpr double kWorkToStartThread = 300'000;
constexpr double kWorkToMeet = 160'000;
// Weights stream from the L2 cache no faster than this many rows can use them.
constexpr double kRowsToHideStreaming = 2.5;
constexpr double kPointwiseWork = 40;  // for each gate of each unit
// Packing takes about as long as dot products lose in this many passes over the weights.
constexpr double kPassesToRepayPacking = 8;

// Groups never meet, but each reads all the weights: the further out those lie in the caches, the
// more rows a group needs to hide that.
double rows_for_group(double weights) {
  if (weights <= 200'000) return 1;
  if (weights <= 600'000) return 2;
  return weights <= 1'500'000 ? 16 : 96;
}

struct Load {
  double weights;  // of one direction
  double rows;     // in an average step
  double step;
  double total;  // of one direction

  Load(const Problem& problem, int64_t real_steps) {
    const auto real = [](int64_t size) { return static_cast<double>(size); };
    const Sizes<int64_t>& sizes = problem.sizes;
    const double columns = real(sizes.hidden) * problem.layer.gates();
    const double steps = std::max(real(sizes.steps), 1.0);
    const double input = columns * real(sizes.input);
    double recurrent = problem.layer.cell == CellKind::Sru ? 0 : columns * real(sizes.output);
    if (problem.layer.cell == CellKind::ProjectedLstm) {
      recurrent += real(sizes.hidden) * real(sizes.output);
    }
    weights = input + recurrent;
    rows = real(real_steps) / steps;
    step = input * std::max(rows, kRowsToHideStreaming / steps) +
           recurrent * std::max(rows, kRowsToHideStreaming) + columns * rows * kPointwiseWork;
    total = step * steps;
  }
};

int how_many(double wanted, int most) {
  return static_cast<int>(std::clamp(wanted, 1.0, static_cast<double>(most)));
}

// Gives each direction its own threads when that leaves none idle. Returns the threads of each.
int share_directions(const Problem& problem, double total, int most_for_one, int threads,
                     Sharing& sharing) {
  const int directions = problem.layer.directions();
  threads = how_many(total * directions / kWorkToStartThread, threads);
  sharing.directions_apart =
      directions == 2 && threads > 1 && threads / 2 * 2 >= std::min(threads, most_for_one);
  return sharing.directions_apart ? threads / 2 : threads;
}

}  // namespace

Sharing share_forward(const Problem& problem, int64_t real_steps, int64_t lanes, int threads) {
  Sharing sharing;
  if (threads == 1) return sharing;
  const Load load(problem, real_steps);
  const double vectors = static_cast<double>(problem.sizes.hidden) / static_cast<double>(lanes);
  const int most_parts = how_many(std::min(load.step / kWorkToMeet, vectors / 2), threads);
  const int most_groups = how_many(static_cast<double>(problem.sizes.batch), threads);
  threads = share_directions(problem, load.total, most_parts * most_groups, threads, sharing);

  const int good_groups = how_many(load.rows / rows_for_group(load.weights), threads);
  // Use as many threads as can be, with the number of groups nearest to the good one.
  int best_score = -threads;
  for (int groups = 1; groups <= std::min(most_groups, threads); ++groups) {
    const int parts = std::min(most_parts, threads / groups);
    const int score = groups * parts * threads - std::abs(groups - good_groups);
    if (score > best_score) {
      best_score = score;
      sharing.groups = groups;
      sharing.parts = parts;
    }
  }
  return sharing;
}

Sharing share_backward(const Problem& problem, int64_t real_steps, int threads) {
  Sharing sharing;
  const Load load(problem, real_steps);
  const int most_parts = how_many(load.step / kWorkToMeet, threads);
  threads = share_directions(problem, 2 * load.total, most_parts, threads, sharing);
  sharing.parts = std::min(most_parts, threads);
  return sharing;
}

bool is_long(const Problem& problem, int64_t real_steps) {
  // A step also takes some time however little it computes.
  constexpr double kLongWork = 100e6;
  constexpr double kWorkOfStep = 5'000;
  const auto steps = static_cast<double>(real_steps);
  return Load(problem, real_steps).total + steps * kWorkOfStep > kLongWork;
}

bool worth_packing(const View& weights, int64_t depth, int64_t rows, int64_t passes,
                   int64_t lanes) {
  if (weights.column != 1 || depth < lanes) return true;  // the dot kernel cannot read these
  // A dot product wastes a few vector operations on its sum, which shallow ones feel most.
  const double uses = static_cast<double>(rows) * static_cast<double>(passes);
  return static_cast<double>(passes) > kPassesToRepayPacking ||
         uses > 4 + static_cast<double>(depth) / 8;
}

const TinyKernel* tiny_kernel(const Problem& problem, const Machine& machine) {
  constexpr int64_t kMostSequences = 4;
  const Layer& layer = problem.layer;
  const Sizes<int64_t>& sizes = problem.sizes;
  // Arranging R for the kernel takes about as long as it saves in H / 4 steps.
  if (problem.wide || is_quantised(problem) || layer.cell > CellKind::Lstm ||
      sizes.batch > kMostSequences || sizes.steps < 2 + sizes.hidden / 4) {
    return nullptr;
  }
  const TinyKernels& kernels = machine.kernels->tiny[static_cast<int>(layer.cell)];
  const auto* const found = std::ranges::find_if(kernels, [&](const TinyKernel& kernel) {
    return kernel.halves * machine.kernels->single.lanes >= 2 * sizes.hidden;
  });
  if (found == kernels.end()) return nullptr;

  Layer plain = plain_layer(layer.cell, layer.direction);
  plain.gate_order = layer.gate_order;
  if (layer.directions() == 1) plain.activations[1] = layer.activations[1];  // which nothing reads
  const auto& views = problem.views[0];
  const bool has_more = views[kPeepholes].data != nullptr || views[kCells].data != nullptr ||
                        views[kGates].data != nullptr ||
                        (problem.packed != nullptr && problem.packed->peepholes);
  return layer == plain && !has_more ? found : nullptr;
}

const PairKernels* pair_kernels(const Problem& problem, const Machine& machine) {
  // Fewer rows wait for the weights, and smaller layers for their activations.
  const bool pays = problem.sizes.batch >= 4 && problem.sizes.hidden >= 32;
  return problem.may_round && pays && problem.packed == nullptr ? machine.kernels->pairs : nullptr;
}

int64_t sweep_block(const Problem& problem) {
  // Smaller weights mostly stay in L1. The sizes are whole cache lines, and fill a tile's width.
  constexpr double kLeastBytes = 80'000;
  const int gates = problem.layer.gates();
  const auto hidden = static_cast<double>(problem.sizes.hidden);
  ElementType type = problem.wide ? ElementType::Float64 : ElementType::Float32;
  if (problem.packed != nullptr) type = problem.packed->storage();
  if (type == ElementType::Int8) return 0;  // a row's scale is known only once all of it is
  const double bytes = hidden * hidden * gates * static_cast<double>(size_of(type));
  if (problem.sizes.batch != 1 || problem.sizes.steps < 3 || bytes < kLeastBytes) return 0;
  return gates == 1 ? 64 : 32;
}

}  // namespace onnxrnn::cpu
