// Declares the operators. Each dispatch key's kernels have a file of their own.

#include "ops/registration.h"

namespace onnxrnn::ops {

TORCH_LIBRARY(onnxrnn, library) {
  // Lengths are read on the host, which a replayed CUDA graph would not do again.
  const std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe};
  for (const Definition& definition : definitions()) {
    library.def(schema_of(definition).c_str(), tags);
    library.def(c10::str(backward_name(definition), "(Tensor?[] grad_outputs, int needed, ",
                         definition.parameters, ") -> Tensor[]")
                    .c_str(),
                tags);
  }
  library.def(
      "inference_lstm(Tensor[] input_list, int num_layers, bool has_biases, bool batch_first, "
      "bool bidirectional) -> (Tensor output, Tensor hidden, Tensor cell)",
      tags);
  library.def("_checked_lengths(Tensor lengths, SymInt steps, str name) -> Tensor", tags);
}

}  // namespace onnxrnn::ops
