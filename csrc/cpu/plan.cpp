#include "cpu/plan.h"

#include <algorithm>
#include <cstdlib>

namespace onnxrnn::cpu {
namespace {

double tune(const char* name, double value) {
  const char* s = getenv(name);
  return s ? atof(s) : value;
}
// Work is counted in multiply-adds at the machine's peak: some 50,000 to the microsecond.
const double kWorkToStartThread = tune("T_START", 250'000);
const double kWorkToMeet = tune("T_MEET", 40'000);
// Weights stream from the L2 cache no faster than this many rows can use them.
constexpr double kRowsToHideStreaming = 2.5;
constexpr double kPointwiseWork = 40;  // for each gate of each unit
// Groups each read all the weights, so they need enough rows to hide that, or small weights.
const double kRowsForGroup = tune("T_ROWS", 24);
const double kWeightsInCache = tune("T_CACHE", 100'000);
const double kDotPasses = tune("T_PASSES", 8);
const double kDotRows = tune("T_DOTROWS", 1);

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

  const double rows_for_group = load.weights <= kWeightsInCache ? 3 : kRowsForGroup;
  // Every group packs the weights for itself, which takes as long as some 16 rows do.
  const int good_groups = how_many(
      std::min(load.rows / rows_for_group, static_cast<double>(real_steps) / 256), threads);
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

bool worth_packing(const View& weights, int64_t depth, int64_t rows, int64_t passes,
                   int64_t lanes) {
  if (weights.column != 1 || depth < lanes) return true;  // the dot kernel cannot read these
  // A dot product wastes a few vector operations on its sum, which shallow ones feel most.
  const double uses = static_cast<double>(rows) * static_cast<double>(passes);
  const double vectors = static_cast<double>(depth) / static_cast<double>(lanes);
  return static_cast<double>(passes) > kDotPasses || uses > kDotRows * (8 + vectors);
}

}  // namespace onnxrnn::cpu
