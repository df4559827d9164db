// Runs a fused model of float inputs on the C runtime. Prints a frame's median seconds and their
// 99.9th percentile, the seconds from the start to the first result, and the peak bytes.

#include <onnxrnn.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <vector>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): it then ends, as it should
  using Clock = std::chrono::steady_clock;
  const auto since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  const Clock::time_point opening = Clock::now();
  std::vector<char> bytes(std::filesystem::file_size(argv[argc - 1]));
  std::ifstream(argv[argc - 1], std::ios::binary).read(bytes.data(), std::ssize(bytes));
  onnxrnn_model* const model = onnxrnn_open(bytes.data(), bytes.size(), 1);
  const size_t inputs = onnxrnn_input_count(model);
  std::vector<std::vector<float>> buffers;
  std::vector<void*> ports;
  for (size_t i = 0; i < inputs + onnxrnn_output_count(model); ++i) {
    const onnxrnn_port* port =
        i < inputs ? onnxrnn_input(model, i) : onnxrnn_output(model, i - inputs);
    ports.push_back(buffers.emplace_back(port->bytes / sizeof(float), 0.1F).data());
  }
  const auto run = [&] { return onnxrnn_run(model, ports.data(), ports.data() + inputs, 1); };
  if (run() != 0) return 1;
  const double first = since(opening);

  std::vector<double> times(2'000);
  for (double& seconds : times) {
    const Clock::time_point start = Clock::now();
    run();
    seconds = since(start);
  }
  std::ranges::sort(times);
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kibibytes = 0;
  status >> kibibytes;
  std::cout << times[times.size() / 2] << ' ' << times[times.size() * 999 / 1000] << ' ' << first
            << ' ' << kibibytes * 1024 << '\n';
  onnxrnn_close(model);
}
