#pragma once

// The part of autograd's graph that lies between some tensors and the results computed from them.
//
// torch.autograd.grad cannot serve: it runs the tensors' hooks, and where one of them was computed
// from another it goes on into that history. This is all of our use of autograd's private C++ API.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

namespace onnxrnn {

using torch::autograd::Edge;
using torch::autograd::Node;

// Invalid for a tensor that needs no gradient.
Edge edge_of(const at::Tensor& tensor);

// Whether it is the backward of a torch.autograd.Function.
bool is_written_in_python(const Node& node);

bool has_hooks(Node& node);

// Calls the node on zeros.
std::vector<at::Tensor> try_out(Node& node, const std::function<void(const at::Tensor&)>& note);

// The nodes from `results` back to `sources`, each before those that it leads to.
std::vector<Node*> nodes_between(const std::vector<Edge>& results,
                                 const std::vector<Edge>& sources);

// For each source, or undefined. The graph keeps its saved tensors.
std::vector<at::Tensor> gradients_between(const std::vector<at::Tensor>& results,
                                          const std::vector<at::Tensor>& gradients,
                                          const std::vector<at::Tensor>& sources);

}  // namespace onnxrnn
