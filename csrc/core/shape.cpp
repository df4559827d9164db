#include "core/shape.h"

namespace onnxrnn {
namespace {

struct Letter {
  char letter = 'D';
  int64_t factor = 1;

  Letter() = default;
  explicit Letter(int64_t /*directions*/) {}
  Letter(char name, int64_t times) : letter(name), factor(times) {}
  Letter operator*(int64_t times) const { return {letter, factor * times}; }
};

}  // namespace

std::string shape_in_letters(Operand operand, Axes axes, const Layer& layer) {
  const char output = layer.cell == CellKind::ProjectedLstm ? 'Q' : 'H';
  const Sizes<Letter> sizes{{'T', 1}, {'N', 1}, {'I', 1}, {'H', 1}, {output, 1}};
  const auto shape = shape_of(operand, axes, layer, sizes);
  std::string text = "[";
  for (int axis = 0; axis < axes.rank; ++axis) {
    if (axis > 0) text += ", ";
    if (shape[axis].factor != 1) text += std::to_string(shape[axis].factor) + "*";
    text += shape[axis].letter;
  }
  return text + "]";
}

}  // namespace onnxrnn
