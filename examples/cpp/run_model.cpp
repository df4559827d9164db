// Runs a TorchScript model that uses onnxrnn's operators, without Python.
//
//   run_model MODEL.pt INPUTS.pt
//
// INPUTS.pt holds a tuple of the model's arguments, from torch.save. Each output tensor is printed
// on a line: its shape, a colon, and its values. No onnxrnn header is needed: linking the library
// registers the operators.

#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <limits>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

std::vector<c10::IValue> read_inputs(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  const c10::IValue inputs = torch::jit::pickle_load(bytes);
  if (!inputs.isTuple()) {
    throw std::runtime_error(path + " must hold a tuple of arguments, got " + inputs.tagKind());
  }
  return inputs.toTupleRef().elements().vec();
}

void print(const c10::IValue& output) {
  if (output.isTuple()) {
    for (const c10::IValue& item : output.toTupleRef().elements()) print(item);
  } else if (output.isList()) {
    for (const c10::IValue& item : output.toListRef()) print(item);
  } else {
    const at::Tensor tensor = output.toTensor().to(at::kDouble).contiguous();
    std::cout << tensor.sizes() << ':';
    for (const double value : std::span(tensor.const_data_ptr<double>(), tensor.numel())) {
      std::cout << ' ' << value;
    }
    std::cout << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: run_model MODEL.pt INPUTS.pt\n";
    return EXIT_FAILURE;
  }
  try {
    const c10::InferenceMode no_gradients;
    torch::jit::Module model = torch::jit::load(argv[1]);
    std::cout << std::setprecision(std::numeric_limits<float>::max_digits10);
    print(model.forward(read_inputs(argv[2])));
    return EXIT_SUCCESS;
  } catch (const c10::Error& error) {
    std::cerr << "run_model: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "run_model: " << error.what() << '\n';
  }
  return EXIT_FAILURE;
}
