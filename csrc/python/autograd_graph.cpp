#include "python/autograd_graph.h"

#include <ATen/ThreadLocalState.h>
#include <torch/csrc/autograd/engine.h>

#include <future>
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace onnxrnn {
namespace {

std::vector<Edge> edges_of(const std::vector<at::Tensor>& tensors) {
  std::vector<Edge> edges;
  edges.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) edges.push_back(edge_of(tensor));
  return edges;
}

std::vector<at::Tensor> propagate(const std::vector<Edge>& results,
                                  const std::vector<at::Tensor>& gradients,
                                  const std::vector<Edge>& sources) {
  std::unordered_map<Edge, at::Tensor> sums;
  const auto pass_on = [&](const std::vector<Edge>& edges, std::vector<at::Tensor> values) {
    // This also sums over the axes that were broadcast, and converts the type.
    torch::autograd::validate_outputs(edges, values, [](const std::string& text) { return text; });
    for (size_t i = 0; i < edges.size(); ++i) {
      if (!edges[i].is_valid() || !values[i].defined()) continue;
      at::Tensor& sum = sums[edges[i]];
      sum = sum.defined() ? sum.add(values[i]) : values[i];
    }
  };
  pass_on(results, gradients);
  for (Node* const node : nodes_between(results, sources)) {
    if (node->num_outputs() == 0) continue;  // the accumulator of a leaf that is no source
    std::vector<at::Tensor> given(node->num_inputs());
    for (uint32_t i = 0; i < given.size(); ++i) {
      auto sum = sums.extract(Edge(node->getptr(), i));
      if (sum) given[i] = std::move(sum.mapped());
    }
    if (std::ranges::none_of(given, &at::Tensor::defined)) continue;
    pass_on(node->next_edges(), (*node)(std::move(given)));
  }
  std::vector<at::Tensor> found;
  found.reserve(sources.size());
  for (const Edge& source : sources) found.push_back(std::move(sums[source]));
  return found;
}

}  // namespace

Edge edge_of(const at::Tensor& tensor) {
  return tensor.requires_grad() ? torch::autograd::impl::gradient_edge(tensor) : Edge();
}

// torch does not export that class.
bool is_written_in_python(const Node& node) {
  return std::string_view(typeid(node).name()).ends_with("autograd6PyNodeE");
}

bool has_hooks(Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

std::vector<at::Tensor> try_out(Node& node, const std::function<void(const at::Tensor&)>& note) {
  std::vector<at::Tensor> zeros(node.num_inputs());
  for (size_t i = 0; i < zeros.size(); ++i) {
    if (node.input_metadata(i).was_default_constructed()) continue;
    note(zeros[i] = node.input_metadata(i).zeros_like());
  }
  return node(std::move(zeros));
}

std::vector<Node*> nodes_between(const std::vector<Edge>& results,
                                 const std::vector<Edge>& sources) {
  const std::unordered_set<Edge> ends(sources.begin(), sources.end());
  const auto follow = [&](const std::vector<Edge>& edges, const auto& visit) {
    for (const Edge& edge : edges) {
      if (edge.is_valid() && !ends.contains(edge)) visit(edge.function.get());
    }
  };
  std::unordered_map<Node*, int64_t> readers;
  std::vector<Node*> nodes;
  const auto count = [&](Node* node) {
    if (readers[node]++ == 0) nodes.push_back(node);
  };
  const auto release = [&](Node* node) {
    if (--readers[node] == 0) nodes.push_back(node);
  };
  const auto walk = [&](const auto& visit) {
    nodes.clear();
    follow(results, visit);
    // NOLINTNEXTLINE(modernize-loop-convert): the list grows
    for (size_t i = 0; i < nodes.size(); ++i) follow(nodes[i]->next_edges(), visit);
  };
  walk(count);
  walk(release);
  return nodes;
}

std::vector<at::Tensor> gradients_between(const std::vector<at::Tensor>& results,
                                          const std::vector<at::Tensor>& gradients,
                                          const std::vector<at::Tensor>& sources) {
  const auto run = [&] { return propagate(edges_of(results), gradients, edges_of(sources)); };
  const auto* const wanted = torch::autograd::get_current_graph_task_exec_info();
  if (wanted == nullptr || wanted->empty()) return run();
  // Within torch.autograd.grad, nodes skip whatever that call did not ask for. Another thread is
  // not within it.
  return std::async(std::launch::async,
                    [&, state = at::ThreadLocalState()] {
                      const at::ThreadLocalStateGuard same(state);
                      return run();
                    })
      .get();
}

}  // namespace onnxrnn
