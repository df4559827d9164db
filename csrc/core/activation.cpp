#include "core/activation.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"

namespace onnxrnn {
namespace {

struct Definition {
  std::string_view name;
  ActivationKind kind;
  int parameters = 0;  // 1: alpha; 2: alpha and beta
  std::optional<double> alpha = std::nullopt;
  std::optional<double> beta = std::nullopt;
};

constexpr std::array<Definition, 11> kDefinitions{{
    {"Sigmoid", ActivationKind::Sigmoid},
    {"Tanh", ActivationKind::Tanh},
    {"Relu", ActivationKind::Relu},
    {"Affine", ActivationKind::Affine, 2, 1.0, 0.0},
    {"LeakyRelu", ActivationKind::LeakyRelu, 1, 0.01},
    {"ThresholdedRelu", ActivationKind::ThresholdedRelu, 1, 1.0},
    {"ScaledTanh", ActivationKind::ScaledTanh, 2},
    {"HardSigmoid", ActivationKind::HardSigmoid, 2, 0.2, 0.5},
    {"Elu", ActivationKind::Elu, 1, 1.0},
    {"Softsign", ActivationKind::Softsign},
    {"Softplus", ActivationKind::Softplus},
}};

// Not std::tolower, which follows the locale.
char ascii_lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

const Definition& find_definition(std::string_view name) {
  while (name.starts_with(' ')) name.remove_prefix(1);
  while (name.ends_with(' ')) name.remove_suffix(1);
  for (const Definition& definition : kDefinitions) {
    if (std::ranges::equal(name, definition.name, {}, ascii_lower, ascii_lower)) return definition;
  }
  std::string known;
  for (const Definition& definition : kDefinitions) {
    known.append(known.empty() ? "" : ", ").append(definition.name);
  }
  reject("activations must be among ", known, ", got ", in_quotes(name));
}

std::vector<const Definition*> find_definitions(std::string_view names) {
  std::vector<const Definition*> found;
  for (size_t comma = 0; comma != std::string_view::npos; names.remove_prefix(comma + 1)) {
    comma = names.find(',');
    found.push_back(&find_definition(names.substr(0, comma)));
  }
  return found;
}

// Hands out activation_alpha or activation_beta.
struct ParameterList {
  std::string_view argument;
  std::span<const double> values;
  bool one_for_each_direction;
  size_t consumed = 0;

  double take(const Definition& definition, std::optional<double> fallback, size_t direction) {
    const size_t index = one_for_each_direction ? direction : consumed++;
    if (index < values.size()) return values[index];
    if (!fallback) {
      reject(argument, " must hold a value for ", definition.name, ", which has no default, got ",
             values.size(), " values");
    }
    return *fallback;
  }
};

}  // namespace

std::string_view name_of(ActivationKind kind) {
  return std::ranges::find(kDefinitions, kind, &Definition::kind)->name;
}

int parameters_of(ActivationKind kind) {
  return std::ranges::find(kDefinitions, kind, &Definition::kind)->parameters;
}

std::array<Activations, 2> parse_activations(std::span<const ActivationKind> defaults,
                                             int directions, std::string_view names,
                                             std::span<const double> alphas,
                                             std::span<const double> betas) {
  std::array<Activations, 2> result;
  const size_t each = defaults.size();
  if (names.empty()) {
    for (size_t i = 0; i < each; ++i) result[0][i].kind = result[1][i].kind = defaults[i];
    return result;
  }

  const auto definitions = find_definitions(names);
  const size_t expected = each * directions;
  const bool simple_rnn = each == 1;
  // ONNX's own default for RNN lists two names, whatever the direction.
  if (definitions.size() != expected && !(simple_rnn && definitions.size() == 2)) {
    reject("activations must list ", expected, " names (", each, " for each direction), got ",
           definitions.size());
  }

  ParameterList alpha{"activation_alpha", alphas, simple_rnn && alphas.size() == expected};
  ParameterList beta{"activation_beta", betas, simple_rnn && betas.size() == expected};
  for (size_t i = 0; i < expected; ++i) {
    const Definition& definition = *definitions[i];
    const size_t direction = i / each;
    Activation& activation = result[direction][i % each];
    activation.kind = definition.kind;
    if (definition.parameters >= 1) {
      activation.alpha = alpha.take(definition, definition.alpha, direction);
    }
    if (definition.parameters == 2) {
      activation.beta = beta.take(definition, definition.beta, direction);
    }
  }
  return result;
}

}  // namespace onnxrnn
