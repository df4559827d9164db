// The private operator that runs programs over time. No saved file holds a call of it.

#include "program/loop.h"

#include <ATen/ops/from_blob.h>

#include <cstring>
#include <numeric>

#include "cpu/scratch.h"
#include "ops/machine.h"
#include "ops/route.h"
#include "program_ops/program.h"

namespace onnxrnn::program {
namespace {

using at::Tensor;

// `wiring` has the steps in a chunk, the number of slots, and three numbers for each: its Role,
// which of `inputs` it is given (or -1), and whether it is returned. Then come two numbers for each
// port of each program: its slot, and 1 if it is a state after the step.
//
// The results are in the order of the slots. Each state gives its last value, and then all its
// values if it is returned.
constexpr ops::Definition kRunLoop{
    "_run_loop", "Tensor[] programs, int[] wiring, Tensor[] inputs, int steps, bool reverse",
    "Tensor[]", nullptr};

enum class Role : uint8_t {
  Shared,
  Sum,  // which is shared too, and starts at zero
  Sequence,
  State,
  History,  // a state's values from an earlier call
  Count,    // the given int64 plus the step's number
  GoesOn,
};

class Wiring {
 public:
  Wiring(ops::Arguments arguments, cpu::Scratch& scratch)
      : numbers_(arguments[1].toIntVector()),
        inputs_(arguments[2].toTensorVector()),
        steps_(arguments[3].toInt()),
        scratch_(scratch) {
    if (steps_ < 1) reject("steps must be at least 1, got ", steps_);
    loop_.reverse = arguments[4].toBool();
    loop_.chunk = std::min(next(1, 1 << 20), steps_);
    needs_.resize(next(0, std::ssize(numbers_)));
    for (Need& need : needs_) {
      need = {static_cast<Role>(next(0, static_cast<int>(Role::GoesOn))),
              next(-1, std::ssize(inputs_) - 1), next(0, 1) == 1};
    }
    const ops::Tensors programs = arguments[0].toTensorVector();
    if (programs.size() != kStages)
      reject("programs must be ", +kStages, ", got ", programs.size());
    for (size_t stage = 0; stage < kStages; ++stage) read_stage(stage, programs[stage]);
    for (const Need& need : needs_) loop_.slots.push_back(slot_for(need));
    loop_.fill = [this](cpu::Range steps) {
      for (const auto& fill : fills_) fill(steps);
    };
  }

  c10::List<Tensor> run(const cpu::Machine& machine) {
    const int64_t done = loop_.run(steps_, machine);
    for (const size_t i : done < steps_ ? sequences_ : std::vector<size_t>()) {
      results_[i] = results_[i].narrow(0, 0, results_[i].size(0) - (steps_ - done));
    }
    return c10::List<Tensor>(results_);
  }

 private:
  struct Need {
    Role role;
    int64_t given;
    bool is_returned;
    const Port* port = nullptr;
  };

  static void require(bool holds) {
    if (!holds) reject("wiring must fit the programs and the inputs");
  }

  int64_t next(int64_t low, int64_t high) {
    require(read_ < numbers_.size() && numbers_[read_] >= low && numbers_[read_] <= high);
    return numbers_[read_++];
  }

  void read_stage(size_t number, const Tensor& bytes) {
    const Program& program = *programs_.emplace_back(program_in(bytes));
    Stage& stage = loop_.stages[number] = {&program, {}};
    for (const Port& port : program.ports()) {
      const size_t slot = next(0, std::ssize(needs_) - 1);
      Need& need = needs_[slot];
      const bool is_later = (next(0, 1) == 1) != loop_.reverse;
      const bool is_output = stage.bindings.size() >= program.inputs().size();
      if (need.port == nullptr) need.port = &port;
      require(port.type == need.port->type && port.bytes() == need.port->bytes() &&
              (!is_output || need.given < 0 || need.role == Role::State));
      const bool has_sides = need.role == Role::State || need.role == Role::History;
      stage.bindings.push_back({slot, has_sides && is_later ? 1 : 0});
    }
  }

  // A first axis for that many copies, unless that is 0.
  static at::DimVector sizes_for(const Port& port, int64_t copies) {
    at::DimVector sizes(copies > 0 ? 1 : 0, copies);
    sizes.append(sizes_of(port).begin(), sizes_of(port).end());
    return sizes;
  }

  const Tensor& given(const Need& need, int64_t copies) const {
    require(need.given >= 0);
    const Tensor& x = inputs_[need.given];
    require(x.defined() && x.is_cpu() && ops::is_dense(x) &&
            x.scalar_type() == dtype_of(*need.port) &&
            x.sizes().equals(sizes_for(*need.port, copies)));
    return x;
  }

  static bool lies_well(const Tensor& x) {
    return x.is_contiguous() &&
           reinterpret_cast<uintptr_t>(x.const_data_ptr()) % x.element_size() == 0;
  }

  // No instruction may write to it.
  std::byte* data_of(const Tensor& x) {
    const Tensor& own =
        lies_well(x) ? x : copies_.emplace_back(x.clone(at::MemoryFormat::Contiguous));
    return static_cast<std::byte*>(const_cast<void*>(own.const_data_ptr()));
  }

  std::byte* result(const Port& port, int64_t copies) {
    if (copies > 0) sequences_.push_back(results_.size());
    const Tensor& x =
        results_.emplace_back(ops::internals::empty(sizes_for(port, copies), dtype_of(port)));
    cpu::prefer_huge_pages(x.mutable_data_ptr(), x.nbytes());
    return static_cast<std::byte*>(x.mutable_data_ptr());
  }

  Slot over_time(const Need& need, int64_t more) {
    const int64_t bytes = need.port->bytes();
    if (need.is_returned) return {result(*need.port, steps_ + more), bytes, false};
    return {scratch_.take<std::byte>({loop_.chunk + more, bytes}), bytes, true};
  }

  Slot slot_for(const Need& need) {
    require(need.port != nullptr && need.port->bytes() > 0);
    const Port& port = *need.port;
    switch (need.role) {
      case Role::Shared:
      case Role::Sum: {
        if (need.given >= 0) return {data_of(given(need, 0)), 0, false};
        std::byte* const data =
            need.is_returned ? result(port, 0) : scratch_.take<std::byte>({port.bytes()});
        if (need.role == Role::Sum) std::memset(data, 0, port.bytes());
        return {data, 0, false};
      }
      case Role::Sequence:
        return need.given < 0 ? over_time(need, 0) : given_sequence(need);
      case Role::State: {
        std::byte* const carried = result(port, 0);
        std::memcpy(carried, data_of(given(need, 0)), port.bytes());
        Slot slot = over_time(need, 1);
        slot.carried = carried;
        return slot;
      }
      case Role::History:
        return {data_of(given(need, steps_ + 1)), port.bytes(), false};
      case Role::Count:
        return count(need);
      case Role::GoesOn:
        loop_.goes_on = loop_.slots.size();
        return over_time(need, 0);
    }
    __builtin_unreachable();
  }

  // A strided one is copied chunk by chunk, so that memory does not grow with its length.
  Slot given_sequence(const Need& need) {
    const Tensor& x = given(need, steps_);
    if (lies_well(x)) return {data_of(x), need.port->bytes(), false};
    require(!need.is_returned);
    const Slot slot = over_time(need, 0);
    fills_.emplace_back([&x, slot](cpu::Range steps) {
      const Tensor part = x.narrow(0, steps.begin, steps.size());
      at::from_blob(slot.data, part.sizes(), part.options()).copy_(part);
    });
    return slot;
  }

  Slot count(const Need& need) {
    require(need.port->type == Type::Int64 && need.port->shape.rank == 0 && !need.is_returned);
    const auto start = static_cast<uint64_t>(given(need, 0).item<int64_t>());
    const Slot slot = over_time(need, 0);
    fills_.emplace_back([start, slot](cpu::Range steps) {
      auto* const numbers = reinterpret_cast<uint64_t*>(slot.data);
      std::iota(numbers, numbers + steps.size(), start + steps.begin);
    });
    return slot;
  }

  std::vector<int64_t> numbers_;
  size_t read_ = 0;
  ops::Tensors inputs_;
  int64_t steps_;
  cpu::Scratch& scratch_;
  std::vector<std::shared_ptr<const Program>> programs_;
  std::vector<Need> needs_;
  ops::Tensors copies_;
  ops::Tensors results_;
  std::vector<size_t> sequences_;  // among the results
  std::vector<std::function<void(cpu::Range)>> fills_;
  Loop loop_{};
};

void loop_kernel(const ops::Invocation& invocation) {
  const at::AutoDispatchBelowADInplaceOrView below;
  cpu::Scratch scratch;
  c10::List<Tensor> results = Wiring(invocation.arguments(), scratch).run(ops::torch_machine());
  torch::jit::drop(invocation.stack, invocation.count());
  invocation.stack.emplace_back(std::move(results));
}

}  // namespace

// Its callers have turned gradients off.
TORCH_LIBRARY_FRAGMENT(onnxrnn, library) {
  library.def(ops::schema_of(kRunLoop).c_str());
  library.impl("_run_loop",
               torch::dispatch(c10::DispatchKey::CPU, ops::boxed(kRunLoop, loop_kernel, 0)));
}

}  // namespace onnxrnn::program
