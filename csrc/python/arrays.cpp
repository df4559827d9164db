#include "python/arrays.h"

#include <pybind11/numpy.h>
#include <torch/csrc/utils/pybind.h>

#include "program_ops/program.h"

namespace py = pybind11;

namespace onnxrnn {
namespace {

class ProgramOnArrays {
 public:
  ProgramOnArrays(at::Tensor bytes, int most_threads)
      : bytes_(std::move(bytes)),
        program_(program::program_in(bytes_)),
        most_threads_(most_threads) {
    for (const program::Port& port : program_->ports()) {
      dtypes_.emplace_back(program::kTypeNames[static_cast<int>(port.type)]);
    }
  }

  // Returns None if the inputs are not exactly the program's, or if it finds fault with their data.
  py::object run(const py::list& inputs) const {
    if (inputs.size() != program_->inputs().size()) return py::none();
    c10::SmallVector<program::Region, 16> regions;
    c10::SmallVector<py::array, 16> kept;
    for (const program::Port& port : program_->inputs()) {
      const py::handle given = inputs[regions.size()];
      if (!py::isinstance<py::array>(given)) return py::none();
      auto array = py::reinterpret_borrow<py::array>(given);
      if (!array.dtype().equal(dtypes_[regions.size()]) ||
          !std::ranges::equal(sizes_of(port), std::span(array.shape(), array.ndim()))) {
        return py::none();
      }
      if ((array.flags() & py::array::c_style) == 0 ||
          reinterpret_cast<uintptr_t>(array.data()) % size_of(port.type) != 0) {
        array = array.attr("copy")();
      }
      // No instruction may write to an input.
      regions.push_back({static_cast<std::byte*>(const_cast<void*>(array.data())), 0});
      kept.push_back(std::move(array));
    }
    py::list results;
    for (const program::Port& port : program_->outputs()) {
      py::array array(dtypes_[regions.size()], sizes_of(port));
      regions.push_back({static_cast<std::byte*>(array.mutable_data()), 0});
      results.append(array);
    }
    const char* fault = nullptr;
    {
      const py::gil_scoped_release released;
      fault = program::run_one_row(*program_, regions, most_threads_);
    }
    return fault == nullptr ? py::object(std::move(results)) : py::none();
  }

 private:
  static std::span<const int64_t> sizes_of(const program::Port& port) {
    return std::span(port.shape.sizes).first(port.shape.rank);
  }

  at::Tensor bytes_;
  std::shared_ptr<const program::Program> program_;
  int most_threads_;
  std::vector<py::dtype> dtypes_;
};

}  // namespace

void bind_program_on_arrays(py::module_& module) {
  py::class_<ProgramOnArrays>(module, "ProgramOnArrays", py::module_local())
      .def(py::init<at::Tensor, int>())
      .def("run", &ProgramOnArrays::run);
}

}  // namespace onnxrnn
