// Shares a call's rows among threads, and takes them through the instructions in blocks.

#include <atomic>
#include <chrono>
#include <mutex>

#include "cpu/float_mode.h"
#include "cpu/range.h"
#include "cpu/scratch.h"
#include "program/program.h"

namespace onnxrnn::program {
namespace {

// In multiply-adds.
constexpr double kWorkOfInstruction = 1'000;
constexpr double kLongWork = 100e6;

}  // namespace

cpu::Workspace& thread_workspace() {
  thread_local cpu::Workspace workspace(cpu::kMaxKeptScratch);
  return workspace;
}

const char* Program::run(std::span<const Region> ports, int64_t rows, const cpu::Machine& machine,
                         std::span<double> seconds, double work_of_thread) const {
  const double work = (work_ + kWorkOfInstruction * static_cast<double>(instructions())) *
                      static_cast<double>(rows);
  Interruption interruption(work > kLongWork ? machine.check : nullptr);
  const int parts = static_cast<int>(
      std::min({work / work_of_thread, static_cast<double>(rows), 1.0 * machine.threads}));
  // A few rows of a large model leave threads idle, which its layers can use.
  const bool shares_rows = parts > 1 && (parts == machine.threads || work_ < 8 * kWorkOfThread);
  if (!shares_rows || !seconds.empty()) {
    const char* const fault = run_rows(ports, 0, rows, machine, interruption, seconds);
    interruption.throw_if_requested();
    return fault;
  }
  std::atomic<const char*> fault = nullptr;
  std::exception_ptr failure;
  std::once_flag failed;
  machine.run(parts, [&](int part) {
    const cpu::Range own = cpu::piece_of(rows, part, parts);
    try {
      const cpu::Machine alone{machine.kernels, 1, nullptr};
      if (const char* found = run_rows(ports, own.begin, own.end, alone, interruption, {})) {
        fault = found;
      }
    } catch (...) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  });
  interruption.throw_if_requested();
  if (failure) std::rethrow_exception(failure);
  return fault;
}

// The layers choose their kernels by the number of rows, so each number is tried.
void Program::prepare(int64_t rows, const cpu::Machine& machine) const {
  std::vector<std::vector<int64_t>> zeros;
  std::vector<Region> regions;
  for (const Port& port : ports_) {
    zeros.emplace_back(port.bytes() * rows / int64_t{sizeof(int64_t)} + 1);
    regions.push_back({reinterpret_cast<std::byte*>(zeros.back().data()), port.bytes()});
  }
  Interruption none(nullptr);
  for (; rows > 0; --rows) run_rows(regions, 0, rows, machine, none, {}, /*is_trial=*/true);
  const cpu::Scratch last(machine.workspace);  // a workspace grows as its next use begins
}

const char* Program::run_rows(std::span<const Region> ports, int64_t begin, int64_t end,
                              cpu::Machine machine, Interruption& interruption,
                              std::span<double> seconds, bool is_trial) const {
  if (begin == end) return nullptr;
  if (machine.workspace == nullptr) machine.workspace = &thread_workspace();
  const int64_t blocks = (end - begin + block_rows_ - 1) / block_rows_;
  const int64_t block = (end - begin + blocks - 1) / blocks;
  cpu::Scratch scratch(machine.workspace);
  Runner runner(*this, block, machine, scratch, kWorkOfThread);
  const cpu::KernelFloatMode mode;
  const char* fault = nullptr;
  for (int64_t first = begin; first < end && !interruption.requested(); first += block) {
    for (size_t i = 0; i < ports.size(); ++i) {
      runner.ports()[i] = {ports[i].data + first * ports[i].row, ports[i].row};
    }
    fault = runner.run(std::min(block, end - first), seconds, is_trial);
  }
  return fault;
}

Runner::Runner(const Program& program, int64_t most_rows, const cpu::Machine& machine,
               cpu::Scratch& scratch, double work_of_thread)
    : program_(program),
      regions_(scratch.take<Region>({kFirstPort + std::ssize(program.ports_)})),
      frame_{regions_, most_rows, machine, scratch.take<std::byte>({program.temporaries_}),
             work_of_thread} {
  // No instruction may write to the constants.
  regions_[kConstants] = {const_cast<std::byte*>(program.constants_.data()), 0};
  regions_[kArena] = {scratch.take<std::byte>({most_rows, program.arena_row_}), program.arena_row_};
}

const char* Runner::run(int64_t rows, std::span<double> seconds, bool is_trial) {
  frame_.rows = rows;
  frame_.is_trial = is_trial;
  if (seconds.empty()) {
    for (const auto& instruction : program_.instructions_) instruction->run(frame_);
  }
  for (size_t i = 0; i < seconds.size(); ++i) {
    const auto start = std::chrono::steady_clock::now();
    program_.instructions_[i]->run(frame_);
    seconds[i] += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return frame_.fault;
}

}  // namespace onnxrnn::program
