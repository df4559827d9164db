#include "cpu/crew.h"
#include "cpu/plan.h"
#include "sample.h"

namespace onnxrnn::cpu {
namespace {

TEST(Crew, RunsEachPartOfEachPhaseOnceAndInOrder) {
  constexpr int kParts = 5;
  constexpr int kPhases = 300;
  for (const int members : {1, 2, kParts}) {  // the others never come
    Scratch scratch;
    const Crew crew(kParts, scratch);
    std::vector<std::array<int, kParts>> totals(kPhases + 1);
    run_on_new_threads(members, [&](int own) {
      Crew::Member member(crew, own);
      for (int phase = 0; phase < kPhases; ++phase) {
        member.phase(
            [&](int part) { totals[phase + 1][part] += totals[phase][(part + 1) % kParts] + 1; });
      }
    });
    for (const int total : totals.back()) EXPECT_EQ(total, kPhases);
  }
}

Sharing sharing_of(const Shape& shape, int threads) {
  const Layer layer =
      plain_layer(shape.cell, shape.busy ? Direction::Bidirectional : Direction::Forward);
  return share_forward({layer, shape.sizes, false, {}, {}}, shape.sizes.steps * shape.sizes.batch,
                       8, threads);
}

TEST(Plan, LeavesASmallCallOnOneThread) {
  const Sharing sharing = sharing_of({CellKind::Gru, {3, 1, 8, 4, 4}, true}, 16);
  EXPECT_FALSE(sharing.directions_apart);
  EXPECT_EQ(sharing.groups * sharing.parts, 1);
}

TEST(Plan, GivesEveryThreadWorkInALargeCall) {
  for (const int threads : {2, 3, 8, 16, 64}) {
    for (const Shape& shape : {Shape{CellKind::Lstm, {50, 32, 256, 256, 256}, true},
                               Shape{CellKind::Lstm, {25, 64, 1024, 1024, 1024}, false},
                               Shape{CellKind::Gru, {100, 4096, 8, 8, 8}, false}}) {
      const Sharing sharing = sharing_of(shape, threads);
      EXPECT_EQ((sharing.directions_apart ? 2 : 1) * sharing.groups * sharing.parts, threads)
          << shape;
    }
  }
}

TEST(Interruption, EndsALongCallOnEveryThread) {
  struct Stop : std::exception {};
  const Layer layer = plain_layer(CellKind::Gru, Direction::Bidirectional);
  for (const int64_t hidden : {8, 200}) {
    std::vector<float> zeros(3 * hidden * hidden);
    Problem endless{layer, {int64_t{1} << 40, 3, hidden, hidden, hidden}, false, {}, {}};
    for (auto& views : endless.views) {
      views[kX] = view_of(zeros, 0, 0);
      views[kW] = views[kR] = view_of(zeros, 0, hidden);
    }
    // The calling thread is one of the workers, as in torch's pool.
    const auto run = [](int count, const std::function<void(int)>& work) {
      const std::jthread others(run_on_new_threads, count - 1, [&](int i) { work(i + 1); });
      work(0);
    };
    const Machine machine{runnable_kernels().back(), 4, run, [] { throw Stop(); }};
    EXPECT_THROW(forward(endless, machine), Stop);
  }
}

class Threads : public EachInstructionSet {};

// The sizes are split by units, in a sweep, by rows, by both, and through a tiny layer.
TEST_P(Threads, GiveTheSameBitsHoweverManyRun) {
  for (const Shape& shape : shapes_of({{2, 1, 300, 261},
                                       {10, 1, 3, 387},
                                       {4, 420, 6, 10},
                                       {3, 3, 90, 150},
                                       {300, 3, 4, 20}})) {
    SCOPED_TRACE(shape);
    const Sample<float> inputs(shape);
    Sample<float> alone = inputs;
    alone.run({GetParam(), 1, run_in_turn}, true);
    for (const Machine& machine :
         {Machine{GetParam(), 2, run_on_new_threads}, Machine{GetParam(), 7, run_on_new_threads},
          Machine{GetParam(), 16, run_in_turn}}) {
      Sample<float> shared = inputs;
      shared.run(machine, true);
      EXPECT_TRUE(shared.values == alone.values) << machine.threads << " threads";
      EXPECT_TRUE(shared.gradients == alone.gradients) << machine.threads << " threads";
    }
  }
}

ON_EACH_INSTRUCTION_SET(Threads);

}  // namespace
}  // namespace onnxrnn::cpu
