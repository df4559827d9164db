#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/shape.h"

namespace onnxrnn {
namespace {

using Kind = ActivationKind;

std::array<Activations, 2> parse(CellKind cell, int directions, std::string_view names,
                                 const std::vector<double>& alphas = {},
                                 const std::vector<double>& betas = {}) {
  return parse_activations(default_activations(cell), directions, names, alphas, betas);
}

template <class Body>
std::string error_of(const Body& body) {
  try {
    body();
  } catch (const ArgumentError& error) {
    return error.what();
  }
  return "no error";
}

TEST(Activations, DefaultToOnnxs) {
  const Activations lstm{{{Kind::Sigmoid}, {Kind::Tanh}, {Kind::Tanh}}};
  EXPECT_EQ(parse(CellKind::Lstm, 2, "")[1], lstm);
  EXPECT_EQ(parse(CellKind::Rnn, 1, "")[0][0].kind, Kind::Tanh);
}

TEST(Activations, ConsumeOnlyTheParametersThatTheyTake) {
  const auto parsed =
      parse(CellKind::Lstm, 2, "hardsigmoid,TANH,Elu,Relu,Affine,LeakyRelu", {0.3, 2, 4}, {0.6});
  const Activations forward{{{Kind::HardSigmoid, 0.3, 0.6}, {Kind::Tanh}, {Kind::Elu, 2}}};
  const Activations reverse{{{Kind::Relu}, {Kind::Affine, 4, 0}, {Kind::LeakyRelu, 0.01}}};
  EXPECT_EQ(parsed[0], forward);
  EXPECT_EQ(parsed[1], reverse);
}

TEST(Activations, OfAnRnnTakeOneParameterForEachDirection) {
  EXPECT_EQ(parse(CellKind::Rnn, 2, "Tanh,Elu", {0.25, 0.5})[1][0].alpha, 0.5);
  EXPECT_EQ(parse(CellKind::Rnn, 2, "Tanh,Elu", {0.25})[1][0].alpha, 0.25);
  EXPECT_EQ(parse(CellKind::Rnn, 1, "Relu,Tanh")[0][0].kind, Kind::Relu);
}

TEST(Activations, ErrorsSayWhatWasExpectedAndWhatCame) {
  EXPECT_EQ(error_of([] { parse(CellKind::Gru, 2, "Tanh,Tanh"); }),
            "activations must list 4 names (2 for each direction), got 2");
  EXPECT_EQ(error_of([] { parse(CellKind::Rnn, 1, "ScaledTanh", {1}); }),
            "activation_beta must hold a value for ScaledTanh, which has no default, got 0 values");
  EXPECT_TRUE(error_of([] { parse(CellKind::Rnn, 1, "Ge\x1blu"); }).ends_with("got 'Ge?lu'"));
  EXPECT_TRUE(error_of([] { parse(CellKind::Gru, 1, "Tanh,"); }).ends_with("got ''"));
}

TEST(Attributes, AreChecked) {
  EXPECT_EQ(parse_clip("clip", std::nullopt), kNoClip);
  EXPECT_EQ(error_of([] { parse_clip("clip", 0.0); }), "clip must be greater than 0, got 0");
  EXPECT_THROW(parse_clip("clip", NAN), ArgumentError);
  EXPECT_EQ(error_of([] { parse_layout(2); }), "layout must be 0 or 1, got 2");
  EXPECT_THROW(parse_direction("Forward"), ArgumentError);
  EXPECT_THROW(parse_gate_order("iiof", "iofc"), ArgumentError);
}

TEST(GateOrder, MovesPeepholesWithTheirGates) {
  Layer layer = plain_layer(CellKind::Lstm, Direction::Forward);
  layer.gate_order = parse_gate_order("icfo", "iofc");
  const auto blocks = [&](Operand operand) {
    return std::array{layer.block_of(operand, 0), layer.block_of(operand, 1),
                      layer.block_of(operand, 2)};
  };
  EXPECT_EQ(blocks(kW), (std::array{0, 3, 2}));
  EXPECT_EQ(blocks(kPeepholes), (std::array{0, 2, 1}));
}

TEST(Shapes, FollowOnnxInBothLayouts) {
  using Shape = std::array<int64_t, 4>;
  const Layer layer = plain_layer(CellKind::Gru, Direction::Bidirectional);
  const Sizes<int64_t> sizes{3, 5, 7, 11, 11};
  EXPECT_EQ(shape_of(kY, onnx_axes(false).y, layer, sizes), (Shape{3, 2, 5, 11}));
  EXPECT_EQ(shape_of(kY, onnx_axes(true).y, layer, sizes), (Shape{5, 3, 2, 11}));
  EXPECT_EQ(shape_of(kFinalH, onnx_axes(true).state, layer, sizes), (Shape{5, 2, 11}));
  EXPECT_EQ(shape_of(kW, Axes::of("drc"), layer, sizes), (Shape{2, 33, 7}));
  EXPECT_EQ(shape_of(kY, Axes::of("trb"), layer, sizes), (Shape{3, 5, 22}));
  EXPECT_EQ(shape_in_letters(kInputBias, Axes::of("dc", 0, 2), layer), "[D, 6*H]");
}

}  // namespace
}  // namespace onnxrnn
