// The layer operators' schemas, and what each argument means. Users' files hold these schemas: add
// an argument only at the end, with a default.

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "ops/call.h"

namespace onnxrnn::ops {
namespace {

constexpr Axes kVector = Axes::of("c");
constexpr Axes kMatrix = Axes::of("rc");
constexpr Axes kVectors = Axes::of("dc");
constexpr Axes kMatrices = Axes::of("drc");
constexpr Axes kEachRow = Axes::of("r");

// Reads the arguments in the schema's order, and declares the results in theirs.
class Reader {
 public:
  explicit Reader(Arguments arguments) : call{.arguments = arguments, .layer = {}} {}

  const c10::IValue& value() { return call.arguments[argument_++]; }

  void required(Operand operand, Axes axes) {
    call.places[operand] = {{argument_, argument_}, axes};
    ++argument_;
  }

  void optional(Operand operand, Axes axes) {
    if (is_tensor(call.arguments[argument_])) return required(operand, axes);
    ++argument_;
  }

  // The reverse direction's own tensor for `operand`. Returns whether it is given.
  bool second(Operand operand) {
    const bool given = is_tensor(call.arguments[argument_]);
    if (given) call.places[operand].index[1] = argument_;
    ++argument_;
    return given;
  }

  // `operand` lies in the tensor that holds `other`.
  void also(Operand operand, Operand other, Axes axes) {
    call.places[operand] = {call.places[other].index, axes};
  }

  void result(Operand operand, Axes axes, bool wanted = true) {
    call.places[operand] = {{result_, result_}, axes};
    call.unwanted[operand] = !wanted;
    ++result_;
  }

  void flags(bool batch_first) {
    optional(kResets, flag_axes(batch_first));
    optional(kMask, flag_axes(batch_first));
  }

  bool has(Operand operand) const { return call.places[operand].present(); }

  Call call;

 private:
  int argument_ = 0;
  int result_ = 0;
};

std::vector<double> optional_list(const c10::IValue& value) {
  return value.isNone() ? std::vector<double>() : value.toDoubleVector();
}

template <CellKind Cell>
Call parse_onnx(Arguments arguments) {
  constexpr bool kLstm = Cell == CellKind::Lstm;
  constexpr int kLayoutArgument = kLstm ? 10 : 8;
  const bool batch_first = parse_layout(arguments[kLayoutArgument].toInt());
  const OnnxAxes axes = onnx_axes(batch_first);
  Reader read(arguments);
  read.required(kX, axes.x);
  read.required(kW, kMatrices);
  read.required(kR, kMatrices);
  read.optional(kInputBias, Axes::of("dc", 0, 2));
  read.also(kRecurrentBias, kInputBias, Axes::of("dc", 1, 2));
  read.optional(kLengths, kEachRow);
  read.optional(kInitialH, axes.state);
  if (kLstm) {
    read.optional(kInitialC, axes.state);
    read.optional(kPeepholes, kVectors);
  }

  Layer& layer = read.call.layer;
  layer.cell = Cell;
  read.call.hidden_size = read.value().toOptional<int64_t>();
  layer.direction = parse_direction(read.value().toStringRef());
  read.value();  // layout
  const std::string& names = read.value().toStringRef();
  const auto alphas = optional_list(read.value());
  const auto betas = optional_list(read.value());
  layer.activations =
      parse_activations(default_activations(Cell), layer.directions(), names, alphas, betas);
  layer.clip = parse_clip("clip", read.value().toOptional<double>());
  if (kLstm) layer.input_forget = read.value().toBool();
  if (Cell == CellKind::Gru && read.value().toBool()) layer.cell = CellKind::GruLinearBeforeReset;

  read.result(kY, axes.y, read.value().toBool());
  read.flags(batch_first);
  read.result(kFinalH, axes.state);
  if (kLstm) read.result(kFinalC, axes.state);
  return read.call;
}

// An RNN's next argument is its nonlinearity.
void read_torch_layer(Reader& read, CellKind cell, Direction direction) {
  Layer& layer = read.call.layer;
  layer = plain_layer(cell, direction);
  if (cell == CellKind::Rnn) {
    const std::string& name = read.value().toStringRef();
    if (name != "tanh" && name != "relu") {
      reject("nonlinearity must be 'tanh' or 'relu', got ", in_quotes(name));
    }
    if (name == "relu") layer.activations[0][0] = layer.activations[1][0] = {ActivationKind::Relu};
  }
  layer.gate_order = torch_gate_order(is_lstm(cell) ? CellKind::Lstm : cell);
  read.call.follows_torch_nn = true;
}

// One step of torch.nn.LSTMCell, GRUCell or RNNCell. Its input has no time axis.
template <CellKind Cell>
Call parse_nn_cell(Arguments arguments) {
  Reader read(arguments);
  read.required(kX, kMatrix);
  read.optional(kInitialH, kMatrix);
  if (is_lstm(Cell)) read.optional(kInitialC, kMatrix);
  read.required(kW, kMatrix);
  read.required(kR, kMatrix);
  read.optional(kInputBias, kVector);
  read.optional(kRecurrentBias, kVector);
  read_torch_layer(read, Cell, Direction::Forward);
  read.result(kFinalH, kMatrix);
  if (is_lstm(Cell)) read.result(kFinalC, kMatrix);
  return read.call;
}

// One layer of torch.nn.LSTM, GRU or RNN, on the module's own parameters.
template <CellKind Cell>
Call parse_nn(Arguments arguments) {
  constexpr bool kLstm = Cell == CellKind::Lstm;
  constexpr int kBatchFirstArgument = kLstm ? 14 : 11;
  const bool batch_first = arguments[kBatchFirstArgument].toBool();
  Reader read(arguments);
  read.required(kX, onnx_axes(batch_first).x);
  read.optional(kLengths, kEachRow);
  read.optional(kInitialH, kMatrices);
  if (kLstm) read.optional(kInitialC, kMatrices);
  read.required(kW, kMatrix);
  read.required(kR, kMatrix);
  read.optional(kInputBias, kVector);
  read.optional(kRecurrentBias, kVector);
  if (kLstm) read.optional(kProjection, kMatrix);

  const bool both = read.second(kW);
  const auto read_second = [&](Operand operand, const char* name) {
    const bool expected = both && read.has(operand);
    if (read.second(operand) == expected) return;
    reject(name, "_reverse must be given exactly when ", name, " and weight_ih_reverse are, got ",
           expected ? "None" : "a tensor");
  };
  read_second(kR, "weight_hh");
  read_second(kInputBias, "bias_ih");
  read_second(kRecurrentBias, "bias_hh");
  if (kLstm) read_second(kProjection, "weight_hr");
  read.value();  // batch_first

  read_torch_layer(read, read.has(kProjection) ? CellKind::ProjectedLstm : Cell,
                   both ? Direction::Bidirectional : Direction::Forward);
  read.flags(batch_first);

  read.result(kY, torch_output_axes(batch_first));
  read.result(kFinalH, kMatrices);
  if (kLstm) read.result(kFinalC, kMatrices);
  return read.call;
}

Call parse_extended_lstm(Arguments arguments) {
  constexpr Axes kSequence = Axes::of("trc");
  Reader read(arguments);
  read.required(kX, kSequence);
  read.required(kW, kMatrix);
  read.required(kR, kMatrix);
  read.optional(kInputBias, kVector);
  read.optional(kLengths, kEachRow);
  read.optional(kInitialH, kMatrix);
  read.optional(kInitialC, kMatrix);
  read.optional(kPeepholes, kVector);
  read.optional(kProjection, kMatrix);

  Layer& layer = read.call.layer;
  layer = plain_layer(read.has(kProjection) ? CellKind::ProjectedLstm : CellKind::Lstm,
                      Direction::Forward);
  layer.gate_order = parse_gate_order(read.value().toStringRef(), "iofc");
  layer.forget_bias = read.value().toDouble();
  layer.cell_clip = parse_clip("cell_clip", read.value().toOptional<double>());
  layer.projection_clip = parse_clip("projection_clip", read.value().toOptional<double>());
  if (layer.projection_clip != kNoClip && !read.has(kProjection)) {
    reject("projection_clip must be None without a projection, got ", layer.projection_clip);
  }

  read.result(kY, kSequence);
  read.result(kCells, kSequence);
  read.result(kGates, kSequence, read.value().toBool());
  return read.call;
}

Call parse_sru(Arguments arguments) {
  Reader read(arguments);
  read.required(kX, Axes::of("trc"));
  read.also(kHighway, kX, Axes::of("trb"));
  read.required(kW, kMatrices);
  read.optional(kInputBias, kVectors);
  read.optional(kInitialC, Axes::of("rb"));
  read.optional(kCellMask, Axes::of("rb"));
  const bool both = read.value().toBool();
  read.call.layer =
      plain_layer(CellKind::Sru, both ? Direction::Bidirectional : Direction::Forward);
  read.call.layer.gate_order = parse_gate_order("zfr", "frz");
  read.result(kY, Axes::of("trb"));
  read.result(kCells, Axes::of("trb"));
  return read.call;
}

#define ONNX_INPUTS                                                                    \
  "Tensor X, Tensor W, Tensor R, Tensor? B=None, Tensor? sequence_lens=None, Tensor? " \
  "initial_h=None"
#define ONNX_ATTRIBUTES                                                                         \
  ", *, int? hidden_size=None, str direction=\"forward\", int layout=0, str activations=\"\", " \
  "float[]? activation_alpha=None, float[]? activation_beta=None, float? clip=None, "
#define FLAGS ", Tensor? resets=None, Tensor? mask=None"
#define CELL_WEIGHTS "Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh"
#define NN_WEIGHTS \
  "Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih=None, Tensor? bias_hh=None, "
#define NN_REVERSE_WEIGHTS                                           \
  "Tensor? weight_ih_reverse=None, Tensor? weight_hh_reverse=None, " \
  "Tensor? bias_ih_reverse=None, Tensor? bias_hh_reverse=None, "

constexpr std::array<Definition, 11> kDefinitions{{
    {"lstm",
     ONNX_INPUTS ", Tensor? initial_c=None, Tensor? P=None" ONNX_ATTRIBUTES
                 "bool input_forget=False, bool return_sequences=True" FLAGS,
     "Tensor Y, Tensor Y_h, Tensor Y_c", parse_onnx<CellKind::Lstm>},
    {"gru",
     ONNX_INPUTS ONNX_ATTRIBUTES "bool linear_before_reset=False, bool return_sequences=True" FLAGS,
     "Tensor Y, Tensor Y_h", parse_onnx<CellKind::Gru>},
    {"rnn", ONNX_INPUTS ONNX_ATTRIBUTES "bool return_sequences=True" FLAGS, "Tensor Y, Tensor Y_h",
     parse_onnx<CellKind::Rnn>},
    {"nn_lstm",
     "Tensor input, Tensor? lengths, Tensor? h_0, Tensor? c_0, " NN_WEIGHTS
     "Tensor? weight_hr=None, " NN_REVERSE_WEIGHTS
     "Tensor? weight_hr_reverse=None, bool batch_first=False" FLAGS,
     "Tensor output, Tensor h_n, Tensor c_n", parse_nn<CellKind::Lstm>},
    {"nn_gru",
     "Tensor input, Tensor? lengths, Tensor? h_0, " NN_WEIGHTS NN_REVERSE_WEIGHTS
     "bool batch_first=False" FLAGS,
     "Tensor output, Tensor h_n", parse_nn<CellKind::GruLinearBeforeReset>},
    {"nn_rnn",
     "Tensor input, Tensor? lengths, Tensor? h_0, " NN_WEIGHTS NN_REVERSE_WEIGHTS
     "bool batch_first=False, str nonlinearity=\"tanh\"" FLAGS,
     "Tensor output, Tensor h_n", parse_nn<CellKind::Rnn>},
    {"nn_lstm_cell", "Tensor input, Tensor? h_0, Tensor? c_0, " CELL_WEIGHTS,
     "Tensor h_1, Tensor c_1", parse_nn_cell<CellKind::Lstm>},
    {"nn_gru_cell", "Tensor input, Tensor? h_0, " CELL_WEIGHTS, "Tensor h_1",
     parse_nn_cell<CellKind::GruLinearBeforeReset>},
    {"nn_rnn_cell", "Tensor input, Tensor? h_0, " CELL_WEIGHTS ", str nonlinearity", "Tensor h_1",
     parse_nn_cell<CellKind::Rnn>},
    {"extended_lstm",
     ONNX_INPUTS ", Tensor? initial_c=None, Tensor? P=None, Tensor? projection=None, *, "
                 "str gate_order=\"iofc\", float forget_bias=0.0, float? cell_clip=None, "
                 "float? projection_clip=None, bool return_gates=False",
     "Tensor Y, Tensor C, Tensor gates", parse_extended_lstm},
    {"sru",
     "Tensor X, Tensor W, Tensor? B=None, Tensor? initial_c=None, Tensor? cell_mask=None, *, "
     "bool bidirectional=False",
     "Tensor Y, Tensor C", parse_sru},
}};

}  // namespace

std::span<const Definition> definitions() {
  return kDefinitions;
}

const Definition& definition_named(std::string_view name) {
  const auto* const found = std::ranges::find(kDefinitions, name, &Definition::name);
  TORCH_INTERNAL_ASSERT(found != kDefinitions.end(), "no operator is named ", name);
  return *found;
}

}  // namespace onnxrnn::ops
