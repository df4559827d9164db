// Runs an AOTInductor package from onnxrnn.to_aoti, without Python or TorchScript.
//
//   run_package MODEL.pt2 < INPUTS.txt
//
// Each line of the input and of the output is a float32 tensor, such as "[1, 2]: 0.5 -3". No
// onnxrnn header is needed: the package finds the operators in the library that is linked.

#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <limits>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

template <class Number>
std::vector<Number> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == '[' || c == ',' || c == ']'; }, ' ');
  std::istringstream stream(text);
  std::vector<Number> numbers{std::istream_iterator<Number>(stream), {}};
  if (!stream.eof()) throw std::runtime_error("expected numbers, got" + text.substr(0, 60));
  return numbers;
}

at::Tensor read_tensor(const std::string& line) {
  const size_t colon = line.find(':');
  if (colon == std::string::npos) throw std::runtime_error("a line must be SHAPE: VALUES");
  return at::tensor(numbers_in<float>(line.substr(colon + 1)))
      .view(numbers_in<int64_t>(line.substr(0, colon)));
}

void print(const at::Tensor& output) {
  const at::Tensor tensor = output.to(at::kFloat).contiguous();
  std::cout << tensor.sizes() << ':';
  for (const float value : std::span(tensor.const_data_ptr<float>(), tensor.numel())) {
    std::cout << ' ' << value;
  }
  std::cout << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: run_package MODEL.pt2 < INPUTS.txt\n";
    return EXIT_FAILURE;
  }
  // Without this, a package misreads an input of the wrong dtype, shape or strides.
  setenv("AOTI_RUNTIME_CHECK_INPUTS", "1", 1);
  try {
    torch::inductor::AOTIModelPackageLoader model(argv[1]);
    std::vector<at::Tensor> inputs;
    for (std::string line; std::getline(std::cin, line);) inputs.push_back(read_tensor(line));
    const std::string wanted = model.get_metadata()["onnxrnn.inputs"];
    if (std::to_string(inputs.size()) != wanted) {
      throw std::runtime_error("the model takes " + wanted + " tensors, got " +
                               std::to_string(inputs.size()));
    }
    std::cout << std::setprecision(std::numeric_limits<float>::max_digits10);
    for (const at::Tensor& output : model.boxed_run(std::move(inputs))) print(output);
    return EXIT_SUCCESS;
  } catch (const c10::Error& error) {
    std::cerr << "run_package: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "run_package: " << error.what() << '\n';
  }
  return EXIT_FAILURE;
}
