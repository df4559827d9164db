// Caffe2's InferenceLSTM: a stack of nn_lstm layers without a gradient.

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/autocast.h"
#include "ops/registration.h"

namespace onnxrnn::ops {
namespace {

using at::Tensor;
using Results = std::tuple<Tensor, Tensor, Tensor>;

constexpr int64_t kFirstWeight = 3;

struct LayerStack {
  at::TensorList inputs;
  int64_t layers;
  int64_t per_direction;  // tensors
  int64_t directions;
  bool batch_first;

  void check_list() const {
    if (layers < 1) reject("num_layers must be at least 1, got ", layers);
    const int64_t weights = std::ssize(inputs) - kFirstWeight;
    const int64_t per_layer = per_direction * directions;
    if (weights % per_layer != 0 || weights / per_layer != layers) {
      reject("input_list must hold input, h0, c0 and ", per_layer, " tensors for each of ", layers,
             " layers (from num_layers, has_biases and bidirectional), got ", inputs.size(),
             " tensors");
    }
    for (const int index : {1, 2}) {
      const Tensor& state = inputs[index];
      const char* const name = index == 1 ? "h0" : "c0";
      if (!is_dense(state))
        reject_as_not_dense(c10::str("input_list[", index, "] (", name, ")"), state);
      if (state.dim() != 3 || state.sym_size(0) != layers * directions) {
        reject("input_list[", index, "] (", name, ") must have shape [num_layers*D, N, H] = [",
               layers * directions, ", N, H], got ", state.sym_sizes());
      }
    }
  }

  // Runs nn_lstm, after checking its arguments under the names that the caller knows.
  Tensors run_layer(int64_t layer, const Tensor& input) const {
    static const c10::OperatorHandle op = find_operator("nn_lstm");
    const auto state = [&](int index) {
      return layers == 1 ? inputs[index] : inputs[index].narrow(0, layer * directions, directions);
    };
    torch::jit::Stack stack{input, c10::IValue(), state(1), state(2)};
    std::vector<int64_t> sources{0, -1, 1, 2};
    constexpr int64_t kSlots = 5;  // nn_lstm's weights for one direction
    for (int64_t slot = 0; slot < 2 * kSlots; ++slot) {
      const bool given = slot / kSlots < directions && slot % kSlots < per_direction;
      sources.push_back(kFirstWeight + (layer * directions + slot / kSlots) * per_direction +
                        slot % kSlots);
      stack.push_back(given ? c10::IValue(inputs[sources.back()]) : c10::IValue());
    }
    stack.emplace_back(batch_first);
    stack.resize(op.schema().arguments().size());  // no resets and no mask

    validate<c10::SymInt>(definition_named("nn_lstm").parse(stack), [&](int index) {
      if (index == 0 && layer > 0) return c10::str("the output of layer ", layer - 1);
      const bool sliced = layers > 1 && (index == 2 || index == 3);
      return c10::str("input_list[", sources[index], "] (", sliced ? "one layer of " : "",
                      op.schema().arguments()[index].name(), ")");
    });
    op.callBoxed(stack);
    return {stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor()};
  }

  Results run() const {
    check_list();
    Tensor output = inputs[0];
    Tensors hidden;
    Tensors cell;
    for (int64_t layer = 0; layer < layers; ++layer) {
      const Tensors results = run_layer(layer, output);
      output = results[0];
      hidden.push_back(results[1]);
      cell.push_back(results[2]);
    }
    if (layers == 1) return {output, hidden[0], cell[0]};
    return {output, at::cat(hidden), at::cat(cell)};
  }
};

Results inference_lstm(at::TensorList input_list, int64_t num_layers, bool has_biases,
                       bool batch_first, bool bidirectional) {
  const NoAutocast no_autocast;
  const LayerStack stack{input_list, num_layers, has_biases ? 4 : 2, bidirectional ? 2 : 1,
                         batch_first};
  return reporting_as("inference_lstm", [&] { return stack.run(); });
}

}  // namespace

TORCH_LIBRARY_IMPL(onnxrnn, CompositeExplicitAutograd, library) {
  library.impl("inference_lstm", inference_lstm);
}

TORCH_LIBRARY_IMPL(onnxrnn, Autograd, library) {
  library.impl("inference_lstm", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace onnxrnn::ops
