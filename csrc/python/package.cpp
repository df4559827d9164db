#include "python/package.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/utils/pybind.h>

#include <mutex>
#include <string>
#include <vector>

#include "ops/autocast.h"

namespace onnxrnn {
namespace {

class Package {
 public:
  explicit Package(const std::string& path) : loader_(path) {}

  std::vector<std::string> call_spec() { return loader_.get_call_spec(); }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs) {
    const pybind11::gil_scoped_release released;  // first, as the running call may need the GIL
    // torch's own queue never wakes a thread that waits behind a call that fails.
    const std::scoped_lock turn(mutex_);
    const ops::NoAutocast no_autocast;  // packages of version 0.2.0 lack a guard of their own
    return loader_.run(inputs);
  }

 private:
  torch::inductor::AOTIModelPackageLoader loader_;
  std::mutex mutex_;
};

}  // namespace

void bind_package(pybind11::module_& module) {
  pybind11::class_<Package>(module, "Package", pybind11::module_local())
      .def(pybind11::init<const std::string&>())
      .def("call_spec", &Package::call_spec)
      .def("run", [](Package& package, const std::vector<at::Tensor>& inputs) {
        HANDLE_TH_ERRORS
        return package.run(inputs);
        END_HANDLE_TH_ERRORS_PYBIND
      });
}

}  // namespace onnxrnn
