"""The modules that are kept as files in saved/. Each takes x [T, N, I] and lengths [N].

Old state dicts are loaded into what these functions build today, so add a case; change none.
"""

from pathlib import Path

import onnx.parser
import torch
from onnx import numpy_helper

import onnxrnn
from compatibility.saved_conversions import CONVERSIONS

SAVED = Path(__file__).parent / "saved"
I, H, Q = 3, 4, 2


def make_inputs(steps, batch):
    return torch.randn(steps, batch, I), torch.randint(1, steps + 1, (batch,))


class Operators(torch.nn.Module):
    """Calls the public operators, but for those of the layers, with and without their defaults."""

    def __init__(self):
        super().__init__()
        shapes = {
            "W": (2, 4 * H, I),
            "R": (2, 4 * H, H),
            "B": (2, 8 * H),
            "P": (2, 3 * H),
            "h": (2, 1, H),
            "c": (2, 1, H),
            "projection": (Q, H),
            "sru_W": (1, 3 * I, I),
            "sru_bi_W": (2, 3 * I, 2 * I),
            "sru_B": (2, 2 * I),
        }
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(0.6 * torch.randn(shape)))

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        H, Q = self.R.size(2), self.projection.size(0)  # TorchScript reads no globals
        W, R, B, P = self.W, self.R, self.B, self.P
        h, c = self.h.repeat(1, x.size(1), 1), self.c.repeat(1, x.size(1), 1)
        gru_W, gru_R, rnn_W, rnn_R = W[:, : 3 * H], R[:, : 3 * H], W[:, :H], R[:, :H]
        wide_x = torch.cat([x, x.cos()], 2)
        stack = [x.transpose(0, 1), h[:1], c[:1], W[0], R[0], B[0, : 4 * H], B[1, : 4 * H]]
        # fmt: off
        results = list(torch.ops.onnxrnn.lstm(x, W[:1], R[:1]))
        results += list(torch.ops.onnxrnn.lstm(
            x, W, R, B, lengths, h, c, P, hidden_size=4, direction="bidirectional",
            activations="HardSigmoid,Tanh,Softsign,Sigmoid,ScaledTanh,Elu",
            activation_alpha=[0.25, 1.5, 0.75], activation_beta=[0.4, 0.5], clip=1.5,
            input_forget=True))
        results += list(torch.ops.onnxrnn.gru(x, gru_W[:1], gru_R[:1]))
        results += list(torch.ops.onnxrnn.gru(
            x.transpose(0, 1), gru_W[:1], gru_R[:1], B[:1, : 6 * H], lengths, h[:1].transpose(0, 1),
            direction="reverse", layout=1, linear_before_reset=True))
        results += list(torch.ops.onnxrnn.rnn(x, rnn_W[:1], rnn_R[:1]))
        results += list(torch.ops.onnxrnn.rnn(
            x, rnn_W, rnn_R, B[:, : 2 * H], lengths, h, direction="bidirectional",
            activations="LeakyRelu,Softplus", clip=2.0, return_sequences=False))
        results += list(torch.ops.onnxrnn.extended_lstm(x, W[0], R[0]))
        results += list(torch.ops.onnxrnn.extended_lstm(
            x, W[0], R[0, :, :Q], B[0, : 4 * H], lengths, h[0, :, :Q], c[0], P[0], self.projection,
            gate_order="ifco", forget_bias=1.0, cell_clip=0.8, projection_clip=0.3,
            return_gates=True))
        results += list(torch.ops.onnxrnn.sru(x, self.sru_W))
        results += list(torch.ops.onnxrnn.sru(
            wide_x, self.sru_bi_W, self.sru_B, wide_x[0], wide_x[0].sin(), bidirectional=True))
        results += list(torch.ops.onnxrnn.inference_lstm(stack, 1, True, True, False))
        # fmt: on
        return results


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = onnxrnn.nn.LSTM(I, H, num_layers=2, bidirectional=True, proj_size=Q)
        self.gru = onnxrnn.nn.GRU(I, H, batch_first=True)
        self.rnn = onnxrnn.nn.RNN(I, H, nonlinearity="relu", bias=False, bidirectional=True)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        y, (h, c) = self.lstm(x, None, lengths)
        gru_y, gru_h = self.gru(x.transpose(0, 1), None, lengths)
        rnn_y, rnn_h = self.rnn(x)
        return [y, h, c, gru_y, gru_h, rnn_y, rnn_h]


_MODEL = """
<ir_version: 10, opset_import: ["" : 18]>
tagger (float[T, N, 3] x, int64[N] lengths) => (float[T, N, 4] scores, float[1, N, 4] last) {
    short_lengths = Cast<to = 6>(lengths)
    y = LSTM<hidden_size = 4, direction = "bidirectional">(x, lstm_W, lstm_R, lstm_B, short_lengths)
    by_row = Transpose<perm = [0, 2, 1, 3]>(y)
    sizes = Shape<end = 2>(x)
    width = Constant<value_ints = [8]>()
    merged_shape = Concat<axis = 0>(sizes, width)
    merged = Reshape(by_row, merged_shape)
    z, last = GRU<hidden_size = 4, linear_before_reset = 1>(merged, gru_W, gru_R)
    direction = Constant<value_ints = [1]>()
    features = Squeeze(z, direction)
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value_float = 0.0>()
    positive = Greater(total, zero)
    chosen = If(positive) <
        then_branch = yes () => (float[T, N, 4] a) { a = Softplus(features) },
        else_branch = no () => (float[T, N, 4] b) { b = Erf(features) }>
    count = Constant<value_int = 2>()
    scores = Loop(count, "", chosen) <
        body = step (int64 i, bool go, float[T, N, 4] before) => (bool on, float[T, N, 4] after) {
            on = Identity(go)
            after = MatMul(before, mix)
        }>
}
"""


def onnx_model():
    """Recurrent nodes, size arithmetic, a branch on data and a loop, with random weights."""
    shapes = {
        "lstm_W": (2, 4 * H, I),
        "lstm_R": (2, 4 * H, H),
        "lstm_B": (2, 8 * H),
        "gru_W": (1, 3 * H, 2 * H),
        "gru_R": (1, 3 * H, H),
        "mix": (H, H),
    }
    return _with_weights(_MODEL, shapes)


def _with_weights(text, shapes):
    model = onnx.parser.parse_model(text)
    for name, shape in shapes.items():
        weights = 0.6 * torch.randn(shape)
        model.graph.initializer.append(numpy_helper.from_array(weights.numpy(), name))
    return model


def converted():
    return onnxrnn.convert(onnx_model(), trainable=True)


class Prepacked(torch.nn.Module):
    """Each cell and type of storage, with a full group of units and part of another."""

    def __init__(self):
        super().__init__()
        units = 19

        def pack(op, gates, directions=1, **attributes):
            shapes = (gates * units, I), (gates * units, units), (2 * gates * units,)
            W, R, B = (0.3 * torch.randn(directions, *shape) for shape in shapes)
            return onnxrnn.prepack(op, W, R, B, **attributes)

        self.lstm = pack(
            "lstm", 4, 2, P=torch.randn(2, 3 * units), direction="bidirectional", clip=1.5,
            input_forget=True, weights=torch.float16,
        )  # fmt: skip
        self.gru = pack("gru", 3, direction="reverse", weights=torch.bfloat16)
        self.linear = pack("gru", 3, linear_before_reset=True, return_sequences=False)
        self.rnn = pack(
            "rnn", 1, activations=["ScaledTanh"], activation_alpha=[1.5], activation_beta=[0.5]
        )

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        results = list(self.lstm(x, lengths)) + list(self.gru(x, lengths))
        return results + list(self.linear(x)) + list(self.rnn(x))


_CONVOLUTIONS = """
<ir_version: 10, opset_import: ["" : 18]>
denoiser (float[T, N, 3] x, int64[N] lengths) => (y, h, last) {
    by_channel = Transpose<perm = [1, 2, 0]>(x)
    plain = Conv<pads = [4, 0], dilations = [2]>(by_channel, plain_W, plain_B)
    leaky = LeakyRelu<alpha = 0.2>(plain)
    depthwise = Conv<group = 18, pads = [1, 1], strides = [2]>(leaky, depthwise_W)
    swish = HardSwish(depthwise)
    wider = ConvTranspose<group = 2, strides = [2]>(swish, transposed_W)
    relu = Relu(wider)
    by_step = Transpose<perm = [2, 0, 1]>(relu)
    product = MatMul(by_step, linear_W)
    value, gate = Split<axis = -1, num_outputs = 2>(product)
    open = Sigmoid(gate)
    y = Mul(value, open)
    "", h = LSTM<hidden_size = 4>(y, lstm_W, lstm_R)
    short_lengths = Cast<to = 6>(lengths)
    "", last = GRU<hidden_size = 4>(x, gru_W, gru_R, "", short_lengths)
}
"""


def frozen_convolutions():
    shapes = {
        "plain_W": (18, I, 3), "plain_B": (18,), "depthwise_W": (18, 1, 3),
        "transposed_W": (18, 2, 3), "linear_W": (4, 2 * I),
        "lstm_W": (1, 4 * H, I), "lstm_R": (1, 4 * H, H),
        "gru_W": (1, 3 * H, I), "gru_R": (1, 3 * H, H),
    }  # fmt: skip
    return onnxrnn.freeze(onnxrnn.convert(_with_weights(_CONVOLUTIONS, shapes)))


class Int8(torch.nn.Module):
    """Our own quantisation, and a file's, whose weights are unsigned and have zero points."""

    def __init__(self):
        super().__init__()
        layers = torch.nn.GRU(I, 19), torch.nn.Linear(19, 864)
        self.gru, self.linear = (onnxrnn.freeze(each, weights=torch.int8) for each in layers)
        model = _with_weights(_QUANTISED, {})
        for name, terms in (("W", I), ("R", H)):
            integers = torch.randint(256, (1, terms, 4 * H), dtype=torch.uint8)
            for suffix, x in [
                ("", integers),
                ("z", integers[:, 0]),
                ("s", torch.rand(1, 4 * H) / 200),
            ]:
                model.graph.initializer.append(numpy_helper.from_array(x.numpy(), name + suffix))
        self.converted = onnxrnn.convert(model)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        # One step, as a later one may round another way on another instruction set.
        y = self.gru(x[:1])[0]
        return [y, self.linear(x.repeat(1, 1, 7)[..., :19])[..., :20], self.converted(x[:1])]


_QUANTISED = """
<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
quantised (float[T, N, 3] x) => (y) {
    y = com.microsoft.DynamicQuantizeLSTM<hidden_size = 4>(x, W, R, "", "", "", "", "", Ws, Wz, Rs, Rz)
}
"""  # noqa: E501


class CellsAndBreaks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = onnxrnn.nn.LSTMCell(I, H), onnxrnn.nn.GRUCell(I, H, bias=False)
        self.rnn = onnxrnn.nn.RNNCell(I, H, nonlinearity="relu")
        self.layer = onnxrnn.nn.LSTM(I, H, bidirectional=True)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        h, c = self.lstm(x[0])
        y = self.layer(x, None, lengths, x[..., 0] > 0.5, x[..., 1] < 0.5)[0]
        return [c, self.gru(x[0], h), self.rnn(x[0], h), y]


_ONE_FRAME = """
<ir_version: 10, opset_import: ["" : 18]>
frame (float[N, 3] x, float[1, N, 4] h, float[N, 3] before, float[N, 3] level)
    => (y, next_h, next_before, next_level) {
    next_before = Identity(x)
    change = Sub(x, before)
    next_level = Max(level, change)
    first = Constant<value_ints = [0]>()
    step = Unsqueeze(next_level, first)
    y, next_h = GRU<hidden_size = 4>(step, W, R, "", "", h)
}
"""


class WholeRecording(torch.nn.Module):
    """A delay line, a cycle and a recurrent node, on the first sequence."""

    def __init__(self):
        super().__init__()
        model = _with_weights(_ONE_FRAME, {"W": (1, 3 * H, I), "R": (1, 3 * H, H)})
        module = onnxrnn.convert(model, input_shapes=_FRAME_SHAPES, trainable=True)
        states = {name: f"next_{name}" for name in ("h", "before", "level")}
        self.whole = onnxrnn.over_time(module, states)

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        zeros = x.new_zeros(1, 3)
        return list(self.whole(x[:, :1], x.new_zeros(1, 1, 4), zeros, zeros + 0.1))


_FRAME_SHAPES = {"x": (1, I), "h": (1, 1, H), "before": (1, I), "level": (1, I)}

_SHORT = """
<ir_version: 10, opset_import: ["" : 18]>
short (float[N, 3, 4] x) => (y) {
    wide = Conv(x, widening)
    product = Conv<pads = [1, 1], strides = [2]>(wide, kernel, bias)
    scaled = Mul(product, gain)
    shifted = Add(shift, scaled)
    y = PRelu(shifted, slope)
}
"""


class ShortConvolution(torch.nn.Module):
    """A large kernel on two frames, with neighbours that have tensors of their own."""

    def __init__(self, prepare):
        super().__init__()
        shapes = {"widening": (171, I, 1), "kernel": (32, 171, 3), "bias": (32,)}
        shapes |= dict.fromkeys(["gain", "shift", "slope"], (32, 1))
        self.converted = prepare(onnxrnn.convert(_with_weights(_SHORT, shapes)))

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        return [self.converted(x[:4].permute(1, 2, 0) / 16)]


class Named(torch.nn.GRU):
    pass


class TestingClasses(torch.nn.Module):
    """Version 0.2.0 left the layers of such a model as they were."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([Named(I, H), torch.nn.Linear(H, 2)])

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        for layer in self.layers:
            x = layer(x)[0] if isinstance(layer, torch.nn.GRU) else x
            x = layer(x) if isinstance(layer, torch.nn.Linear) else x
        return [x]


_DIVISION = """
<ir_version: 10, opset_import: ["" : 18]>
division (int64[N] a, int64[N] b) => (y) { y = Div(a, b) }
"""


class NamedFunctions(torch.nn.Module):
    """Its parts' pickles name an integer division, and the hooks that `freeze` adds."""

    def __init__(self):
        super().__init__()
        layers = torch.nn.Sequential(*(torch.nn.Linear(I, I) for _ in range(3)))
        layers[1].weight, layers[2].form = layers[0].weight, "own"
        self.frozen = onnxrnn.freeze(layers)
        self.divide = onnxrnn.convert(_with_weights(_DIVISION, {}))

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        return [self.frozen(x), self.divide(lengths * 7, 1 - 2 * lengths)]


class Scanning(torch.nn.Module):
    """A cell of the user's, which files hold as a loop."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = torch.nn.Linear(I + H, H), torch.nn.LayerNorm(H)

    def step(self, x, h):
        h = self.norm(self.mix(torch.cat([x, h], 1))).tanh()
        return 2 * h, h

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> list[torch.Tensor]:
        return list(onnxrnn.scan(self.step, x, x.new_zeros(x.shape[1], H)))


CASES = {
    "operators": Operators,
    "layers": Layers,
    "converted": converted,
    **CONVERSIONS,
    "prepacked": Prepacked,
    "frozen_layers": lambda: onnxrnn.freeze(Layers()),
    "frozen_converted": lambda: onnxrnn.freeze(converted()),
    "frozen_convolutions": frozen_convolutions,
    "int8": Int8,
    "cells_and_breaks": CellsAndBreaks,
    "over_time": WholeRecording,
    "frozen_cells": lambda: onnxrnn.freeze(CellsAndBreaks()),
    "short_convolution": lambda: ShortConvolution(lambda module: module),
    "frozen_short_convolution": lambda: ShortConvolution(onnxrnn.freeze),
    "accelerated_subclass": lambda: onnxrnn.accelerate(TestingClasses()),
    "frozen_subclass": lambda: onnxrnn.freeze(TestingClasses()),
    "named_functions": NamedFunctions,
    "scanning": Scanning,
}
# These are saved only as state dicts and pickles.
PICKLED_ONLY = {*CONVERSIONS, *(name for name in CASES if "short" in name or "subclass" in name)}
PICKLED_ONLY.add("named_functions")
