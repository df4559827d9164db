// The executor and the C runtime, on a recorded program that has every instruction.

#include "program/program.h"

#include <cstring>
#include <fstream>

#include "cpu/packed.h"
#include "cpu/scratch.h"
#include "runtime/onnxrnn.h"
#include "support.h"

namespace onnxrnn::program {
namespace {

using Bytes = std::vector<std::byte>;
constexpr int64_t kStreams = 3;

Bytes read_sample(const std::string& name) {
  std::ifstream file(ONNXRNN_SAVED "/0.3.0/fused/" + name, std::ios::binary);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  const std::span bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

// Each port has a buffer of its exact size, so that a sanitizer sees any access past the end.
struct Buffers {
  Buffers(const Program& program, int64_t rows) {
    for (const Port& port : program.ports()) {
      regions.push_back({ports.emplace_back(port.bytes() * rows).data(), port.bytes()});
    }
  }

  std::vector<Bytes> ports;
  std::vector<Region> regions;
};

// The recorded inputs and results, over and over. The seed stays 0.
Buffers recorded(const Program& program, int64_t repeats) {
  const Bytes all = read_sample("streams.bin");
  Buffers buffers(program, kStreams * repeats);
  for (size_t i = 0, start = 0; i < buffers.ports.size(); ++i) {
    if (i + 1 == program.inputs().size()) continue;
    const size_t size = program.ports()[i].bytes() * kStreams;
    for (int64_t n = 0; n < repeats; ++n)
      std::memcpy(&buffers.ports[i][n * size], &all.at(start), size);
    start += size;
  }
  return buffers;
}

void expect_same_results(const Program& program, const Buffers& found, const Buffers& wanted) {
  for (size_t i = program.inputs().size(); i < found.ports.size(); ++i) {
    for (size_t at = 0; at < found.ports[i].size(); at += sizeof(float)) {
      const float expected = *reinterpret_cast<const float*>(&wanted.ports[i][at]);
      ASSERT_NEAR(*reinterpret_cast<const float*>(&found.ports[i][at]), expected,
                  2e-5 * (1 + std::abs(expected)))
          << program.ports()[i].name << " at byte " << at;
    }
  }
}

Buffers inputs_alone(const Program& program, int64_t repeats) {
  Buffers buffers = recorded(program, repeats);
  for (Bytes& output : std::span(buffers.ports).subspan(program.inputs().size())) {
    std::ranges::fill(output, std::byte{0xff});
  }
  return buffers;
}

using cpu::kernels_under_test;
using Programs = cpu::EachInstructionSet;
using ProgramThreads = cpu::EachInstructionSet;
ON_EACH_INSTRUCTION_SET(Programs);
ON_EACH_INSTRUCTION_SET(ProgramThreads);

TEST_P(Programs, GiveTheRecordedResults) {
  const Bytes bytes = read_sample("model.onnxrnn");
  const Program program(bytes, *GetParam());
  const Buffers found = inputs_alone(program, 1);
  ASSERT_EQ(program.run(found.regions, kStreams, {GetParam(), 1, nullptr}), nullptr);
  expect_same_results(program, found, recorded(program, 1));
}

TEST_P(ProgramThreads, ShareTheRows) {
  const Bytes bytes = read_sample("model.onnxrnn");
  const Program program(bytes, *GetParam());
  const Buffers found = inputs_alone(program, 41);
  ASSERT_EQ(program.run(found.regions, 41 * kStreams, {GetParam(), 3, cpu::run_on_new_threads}),
            nullptr);
  expect_same_results(program, found, recorded(program, 41));
}

// Changes a number of the code, or of a packed layer's header, to one that is nearly right.
void mutate(Bytes& bytes, std::mt19937& random) {
  std::array<int64_t, 3> sizes{};
  std::memcpy(sizes.data(), &bytes[16], sizeof(sizes));
  const auto change = [&]<class Word>(size_t offset, Word word) {
    std::memcpy(&word, &bytes[offset], sizeof(word));
    const std::array<Word, 10> values{word + 1,
                                      word - 1,
                                      word * 2,
                                      word + 16,
                                      0,
                                      1,
                                      ~Word{0},
                                      Word(random() % 40),
                                      ~Word{0} / 2,
                                      Word{1} << random() % (8 * sizeof(Word))};
    std::memcpy(&bytes[offset], &values[random() % values.size()], sizeof(word));
  };
  if (random() % 8 != 0) return change(128 + sizes[0] + random() % (sizes[1] / 8) * 8, uint64_t{});
  std::vector<size_t> layers;
  for (int64_t offset = 128; offset < 128 + sizes[0]; offset += 64) {
    if (std::memcmp(&bytes[offset], "ONNXRNNP", 8) == 0) layers.push_back(offset);
  }
  change(layers[random() % layers.size()] + 12 + random() % 20 * 4, uint32_t{});
}

TEST_P(Programs, AreRefusedOrStayInBoundsWhenDamaged) {
  const Bytes whole = read_sample("model.onnxrnn");
  const char* const wanted = std::getenv("ONNXRNN_FUZZ_ROUNDS");
  const int64_t rounds = wanted == nullptr ? 6000 : std::stoll(wanted);
  std::mt19937 random(1);
  int64_t ran = 0;
  for (int64_t round = 0; round < rounds; ++round) {
    Bytes bytes = whole;
    for (size_t left = 1 + random() % 3; left > 0; --left) mutate(bytes, random);
    const uint64_t checksum = cpu::checksum_of(bytes);
    std::memcpy(&bytes[120], &checksum, sizeof(checksum));
    try {
      const Program program(bytes, *GetParam());
      const auto is_large = [](const Port& port) { return port.bytes() > 1 << 20; };
      if (program.work() > 1e7 || program.arena_bytes() > 1 << 20 ||
          std::ranges::any_of(program.ports(), is_large)) {
        continue;
      }
      const int64_t rows = 1 + round % 2;
      Buffers buffers(program, rows);
      for (Bytes& port : buffers.ports) {
        for (std::byte& byte : port) byte = static_cast<std::byte>(round % 3 == 0 ? random() : 1);
      }
      program.run(buffers.regions, rows, {GetParam(), 1, nullptr});
      ++ran;
    } catch (const ArgumentError& error) {
      ASSERT_NE(std::string(error.what()).find("damaged"), std::string::npos) << error.what();
    }
  }
  EXPECT_GT(ran, rounds / 20);
  EXPECT_LT(ran, rounds / 2);
}

using Model = std::unique_ptr<onnxrnn_model, decltype(&onnxrnn_close)>;

Model open_sample(int64_t max_streams) {
  const Bytes bytes = read_sample("model.onnxrnn");
  return {onnxrnn_open(bytes.data(), bytes.size(), max_streams), onnxrnn_close};
}

int run_on(const Model& model, const Buffers& buffers, int64_t streams) {
  std::vector<void*> starts;
  starts.reserve(buffers.regions.size());
  for (const Region& region : buffers.regions) starts.push_back(region.data);
  return onnxrnn_run(model.get(), starts.data(), &starts[4], streams);
}

TEST(RuntimeThreads, HandlesShareWeightsAndOutliveEachOther) {
  const Bytes bytes = read_sample("model.onnxrnn");
  const Program program(bytes, *kernels_under_test()[0]);
  Model first = open_sample(1);
  std::vector<Model> others;
  others.reserve(3);
  for (int n = 0; n < 3; ++n) others.emplace_back(onnxrnn_share(first.get(), 99), onnxrnn_close);
  first.reset();
  cpu::run_on_new_threads(3, [&](int worker) {
    const Buffers found = inputs_alone(program, 33);
    ASSERT_EQ(run_on(others[worker], found, 99), 0) << onnxrnn_error();
    expect_same_results(program, found, recorded(program, 33));
  });
}

TEST(Runtime, DescribesItsPorts) {
  const Model model = open_sample(1);
  ASSERT_EQ(onnxrnn_input_count(model.get()), 3);  // the seed is not the caller's
  ASSERT_EQ(onnxrnn_output_count(model.get()), 6);
  const onnxrnn_port& tokens = *onnxrnn_input(model.get(), 1);
  EXPECT_STREQ(tokens.name, "tokens");
  EXPECT_EQ(std::tuple(tokens.type, tokens.rank, tokens.sizes[0], tokens.bytes),
            std::tuple(ONNXRNN_INT32, 1, 4, 16));
  EXPECT_EQ(onnxrnn_output(model.get(), 0)->sizes[1], 5);
  EXPECT_EQ(onnxrnn_input(model.get(), 3), nullptr);
  EXPECT_STREQ(onnxrnn_error(), "index must be below 3, got 3");
}

TEST(Runtime, ReportsMistakes) {
  const Bytes bytes = read_sample("model.onnxrnn");
  const auto expect_error = [](bool has_failed, const std::string& part) {
    EXPECT_TRUE(has_failed) << part;
    EXPECT_NE(std::string(onnxrnn_error()).find(part), std::string::npos) << onnxrnn_error();
  };
  expect_error(onnxrnn_open(nullptr, 9, 1) == nullptr, "bytes must be");
  expect_error(onnxrnn_open(bytes.data(), 0, 1) == nullptr, "got 0 bytes");
  expect_error(onnxrnn_open(bytes.data(), bytes.size() - 8, 1) == nullptr, "truncated");
  expect_error(open_sample(0) == nullptr, "max_streams must be");
  expect_error(open_sample(INT64_MAX) == nullptr, "max_streams must be");
  expect_error(onnxrnn_share(nullptr, 1) == nullptr, "model must be");
  expect_error(onnxrnn_run(nullptr, nullptr, nullptr, 1) != 0, "model must be");

  const Model model = open_sample(2);
  Buffers buffers = recorded(Program(bytes, *kernels_under_test()[0]), 1);
  expect_error(run_on(model, buffers, 3) != 0, "streams must be in [0, 2]");
  expect_error(run_on(model, buffers, -1) != 0, "got -1");
  EXPECT_EQ(run_on(model, buffers, 0), 0);
  buffers.regions[1].data = nullptr;
  expect_error(run_on(model, buffers, 1) != 0, "input 'tokens' must have a buffer");
  buffers.regions[5].data = buffers.regions[4].data;
  expect_error(run_on(model, buffers, 1) != 0, "a buffer of its own");
}

}  // namespace
}  // namespace onnxrnn::program
