// torch.func's transforms cannot enter a C++ autograd function, so they get the portable path.

#include "ops/autocast.h"
#include "ops/composite.h"

namespace onnxrnn::ops {
namespace {

void kernel(const Invocation& invocation) {
  cast_for_autocast(invocation);  // this key comes before autocast's
  invocation.finish(portable_forward(invocation.parse(), invocation.namer()));
}

}  // namespace

TORCH_LIBRARY_IMPL(onnxrnn, FuncTorchDynamicLayerFrontMode, library) {
  register_kernels(library, kernel);
}

}  // namespace onnxrnn::ops
