// The C interface. No exception leaves it.

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <cstring>
#include <random>

#include "cpu/instruction_set.h"
#include "cpu/scratch.h"
#include "program/program.h"
#include "runtime/onnxrnn.h"

namespace onnxrnn::runtime {
namespace {

using program::Port;
using program::Region;

static_assert(ONNXRNN_INT64 == static_cast<int>(program::Type::Int64));

struct alignas(cpu::kCacheLine) Line {
  std::array<std::byte, cpu::kCacheLine> bytes;
};

class Memory {
 public:
  explicit Memory(size_t size) : lines_(size / sizeof(Line) + 1) {}
  Memory(const void* source, size_t size) : Memory(size) { std::memcpy(data(), source, size); }

  std::byte* data() { return reinterpret_cast<std::byte*>(lines_.data()); }

 private:
  std::vector<Line> lines_;
};

// What the handles on one model share.
struct Weights {
  Weights(const void* source, size_t size)
      : bytes(source, size), program({bytes.data(), size}, kernels) {
    for (const Port& port : program.ports()) {
      ports.push_back({port.name.c_str(), static_cast<onnxrnn_type>(port.type), port.shape.rank,
                       port.shape.sizes.data(), static_cast<size_t>(port.bytes())});
    }
  }

  // The runtime provides any seed itself.
  size_t inputs() const { return program.inputs().size() - (program.is_random() ? 1 : 0); }

  cpu::KernelSet kernels = cpu::best_kernels();
  Memory bytes;
  program::Program program;
  std::vector<onnxrnn_port> ports;
};

std::span<char> last_error() {
  thread_local std::array<char, 512> text{};
  return text;
}

// It allocates nothing, unlike `reject`.
template <class... Values>
int fail(const char* format, Values... values) {
  static_cast<void>(std::snprintf(last_error().data(), last_error().size(), format, values...));
  return 1;
}

template <class Result, class Body>
Result guarded(Result failure, const Body& body) noexcept {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    fail("%s", "there is not enough memory for this model and this many streams");
  } catch (const std::exception& error) {
    fail("%s", error.what());
  }
  return failure;
}

class Handle {
 public:
  Handle(std::shared_ptr<const Weights> shared, int64_t max_streams)
      : weights(std::move(shared)),
        program_(weights->program),
        max_streams_(max_streams),
        starts_(program_.ports().size()),
        regions_(program_.ports().size()) {
    if (max_streams < 1 || max_streams > kMostStreams) {
      reject("max_streams must be in [1, ", kMostStreams, "], got ", max_streams);
    }
    for (const Port& port : program_.inputs()) copies_.emplace_back(port.bytes() * max_streams);
    program_.prepare(std::min(max_streams, program_.block_rows()), machine());
    if (program_.is_random()) random.seed(std::random_device()());
  }

  int run(const void* const* inputs, void* const* outputs, int64_t streams) {
    if (streams < 0 || streams > max_streams_) {
      return fail("streams must be in [0, %" PRId64 "], as max_streams was, got %" PRId64,
                  max_streams_, streams);
    }
    if (streams == 0) return 0;
    if (bind_outputs(outputs, streams) != 0 || bind_inputs(inputs, streams) != 0) return 1;
    // In blocks of the sizes that have been prepared for.
    const int64_t blocks = (streams + program_.block_rows() - 1) / program_.block_rows();
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = streams * block / blocks;
      for (size_t i = 0; i < regions_.size(); ++i) {
        const int64_t bytes = program_.ports()[i].bytes();
        regions_[i] = {starts_[i] + first * bytes, bytes};
      }
      const int64_t rows = streams * (block + 1) / blocks - first;
      if (const char* fault = program_.run(regions_, rows, machine())) return fail("%s", fault);
    }
    return 0;
  }

  const std::shared_ptr<const Weights> weights;
  std::mt19937_64 random;  // NOLINT(bugprone-random-generator-seed): the constructor seeds it

 private:
  static constexpr int64_t kMostStreams = 1 << 20;

  cpu::Machine machine() { return {&weights->kernels, 1, nullptr, nullptr, &workspace_}; }

  static bool is_aligned(const void* buffer, const Port& port) {
    return reinterpret_cast<uintptr_t>(buffer) % size_of(port.type) == 0;
  }

  // Whether the buffer of port `own` meets that of an output before port `end`.
  bool meets_output(size_t own, size_t end, int64_t streams) const {
    const auto start = [&](size_t i) { return reinterpret_cast<uintptr_t>(starts_[i]); };
    const auto stop = [&](size_t i) { return start(i) + weights->ports[i].bytes * streams; };
    for (size_t i = program_.inputs().size(); i < end; ++i) {
      if (std::max(start(i), start(own)) < std::min(stop(i), stop(own))) return true;
    }
    return false;
  }

  int bind_outputs(void* const* outputs, int64_t streams) {
    for (size_t first = program_.inputs().size(), i = first; i < starts_.size(); ++i) {
      const Port& port = program_.ports()[i];
      starts_[i] = outputs == nullptr ? nullptr : static_cast<std::byte*>(outputs[i - first]);
      if (port.bytes() == 0) continue;
      if (starts_[i] == nullptr || !is_aligned(starts_[i], port) || meets_output(i, i, streams)) {
        return fail("output '%s' must have a buffer of its own, aligned for its type, got %p",
                    port.name.c_str(), static_cast<void*>(starts_[i]));
      }
    }
    return 0;
  }

  int bind_inputs(const void* const* inputs, int64_t streams) {
    for (size_t i = 0; i < weights->inputs(); ++i) {
      const Port& port = program_.ports()[i];
      // No instruction may write to an input.
      starts_[i] =
          inputs == nullptr ? nullptr : static_cast<std::byte*>(const_cast<void*>(inputs[i]));
      if (port.bytes() == 0) continue;
      if (starts_[i] == nullptr) {
        return fail("input '%s' must have a buffer, got NULL", port.name.c_str());
      }
      if (!is_aligned(starts_[i], port) || meets_output(i, starts_.size(), streams)) {
        std::memcpy(copies_[i].data(), starts_[i], port.bytes() * streams);
        starts_[i] = copies_[i].data();
      }
    }
    if (program_.is_random()) {
      starts_[weights->inputs()] = copies_.back().data();
      std::generate_n(reinterpret_cast<uint64_t*>(copies_.back().data()), streams,
                      std::ref(random));
    }
    return 0;
  }

  const program::Program& program_;
  const int64_t max_streams_;
  cpu::Workspace workspace_;
  std::vector<Memory> copies_;  // for inputs that cannot be read where they lie
  std::vector<std::byte*> starts_;
  std::vector<Region> regions_;
};

const onnxrnn_port* no_port(size_t index, size_t count) {
  fail("index must be below %zu, got %zu", count, index);
  return nullptr;
}

}  // namespace
}  // namespace onnxrnn::runtime

using onnxrnn::reject;
using onnxrnn::runtime::guarded;

struct onnxrnn_model : onnxrnn::runtime::Handle {
  using Handle::Handle;
};

onnxrnn_model* onnxrnn_open(const void* bytes, size_t size, int64_t max_streams) {
  return guarded<onnxrnn_model*>(nullptr, [&] {
    if (bytes == nullptr) reject("bytes must be a model's, got NULL");
    auto weights = std::make_shared<const onnxrnn::runtime::Weights>(bytes, size);
    return std::make_unique<onnxrnn_model>(std::move(weights), max_streams).release();
  });
}

onnxrnn_model* onnxrnn_share(const onnxrnn_model* model, int64_t max_streams) {
  return guarded<onnxrnn_model*>(nullptr, [&] {
    if (model == nullptr) reject("model must be an open handle, got NULL");
    return std::make_unique<onnxrnn_model>(model->weights, max_streams).release();
  });
}

int onnxrnn_run(onnxrnn_model* model, const void* const* inputs, void* const* outputs,
                int64_t streams) {
  if (model == nullptr)
    return onnxrnn::runtime::fail("%s", "model must be an open handle, got NULL");
  return guarded(1, [&] { return model->run(inputs, outputs, streams); });
}

void onnxrnn_close(onnxrnn_model* model) {
  const std::unique_ptr<onnxrnn_model> owner(model);
}

const char* onnxrnn_error() {
  return onnxrnn::runtime::last_error().data();
}

size_t onnxrnn_input_count(const onnxrnn_model* model) {
  return model == nullptr ? 0 : model->weights->inputs();
}

size_t onnxrnn_output_count(const onnxrnn_model* model) {
  return model == nullptr ? 0 : model->weights->program.outputs().size();
}

const onnxrnn_port* onnxrnn_input(const onnxrnn_model* model, size_t index) {
  const size_t count = onnxrnn_input_count(model);
  return index < count ? &model->weights->ports[index] : onnxrnn::runtime::no_port(index, count);
}

const onnxrnn_port* onnxrnn_output(const onnxrnn_model* model, size_t index) {
  const size_t count = onnxrnn_output_count(model);
  if (index >= count) return onnxrnn::runtime::no_port(index, count);
  return &model->weights->ports[model->weights->program.inputs().size() + index];
}

void onnxrnn_seed(onnxrnn_model* model, uint64_t seed) {
  if (model != nullptr) model->random.seed(seed);
}
