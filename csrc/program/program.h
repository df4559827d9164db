#pragma once

// A step program: a list of instructions that describes one row, and runs on any number of them.
// Users save the bytes: docs/reference/formats.md has the format, and a change needs a new version.

#include "cpu/scratch.h"
#include "program/instruction.h"

namespace onnxrnn::program {

struct Port {
  std::string name;
  Type type;
  Shape shape;

  int64_t bytes() const { return shape.elements() * size_of(type); }
};

// In the order of their numbers.
std::vector<std::string> instruction_names();

// In multiply-adds, as in cpu/plan.cpp.
inline constexpr double kWorkOfThread = 1'000'000;

cpu::Workspace& thread_workspace();

class Program {
 public:
  // Verifies the bytes, which must be aligned for any number and outlive the program. Throws
  // ArgumentError.
  Program(std::span<const std::byte> bytes, const cpu::KernelSet& kernels);

  std::span<const Port> ports() const { return ports_; }
  std::span<const Port> inputs() const { return ports().first(inputs_); }
  std::span<const Port> outputs() const { return ports().subspan(inputs_); }
  // Whether the last input is a seed for random numbers.
  bool is_random() const { return is_random_; }
  int64_t instructions() const { return std::ssize(instructions_); }
  int64_t arena_bytes() const { return arena_row_; }
  double work() const { return work_; }
  // The most rows that go through the instructions together.
  int64_t block_rows() const { return block_rows_; }

  // `ports` has a region for each, and no output overlaps another port. Threads share the rows, or
  // else a large layer. Returns what was wrong with the data, or null.
  //
  // Memory comes from the machine's workspace, or else from each thread's own. `seconds`, if given,
  // has each instruction's time added to it.
  const char* run(std::span<const Region> ports, int64_t rows, const cpu::Machine& machine,
                  std::span<double> seconds = {}, double work_of_thread = kWorkOfThread) const;

  // Grows the machine's workspace until no run on up to `rows` rows allocates. They are one block.
  void prepare(int64_t rows, const cpu::Machine& machine) const;

 private:
  friend class Runner;

  void read_code(Reader& read);
  const char* run_rows(std::span<const Region> ports, int64_t begin, int64_t end,
                       cpu::Machine machine, Interruption& interruption, std::span<double> seconds,
                       bool is_trial = false) const;

  std::span<const std::byte> constants_;
  std::vector<Port> ports_;
  size_t inputs_ = 0;
  bool is_random_ = false;
  std::vector<std::unique_ptr<Instruction>> instructions_;
  int64_t arena_row_ = 0;
  int64_t temporaries_ = 0;
  int64_t block_rows_ = 1;
  double work_ = 0;
};

// A program with the memory for some rows, which go through its instructions together.
class Runner {
 public:
  Runner(const Program& program, int64_t most_rows, const cpu::Machine& machine,
         cpu::Scratch& scratch, double work_of_thread);

  Region* ports() { return regions_ + kFirstPort; }
  // The caller has set the ports and the KernelFloatMode. Returns what was wrong with the data, in
  // this run or an earlier one, or null.
  const char* run(int64_t rows, std::span<double> seconds = {}, bool is_trial = false);

 private:
  const Program& program_;
  Region* regions_;
  Frame frame_;
};

}  // namespace onnxrnn::program
