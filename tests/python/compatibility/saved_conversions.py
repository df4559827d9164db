"""Converted models that are kept in saved/ as pickles and state dicts. Add a case; change none.

Each takes x [T, N, 3] and lengths [N], as the cases of saved_modules.py do.
"""

from functools import partial

import onnx.parser
import torch
from onnx import numpy_helper

import onnxrnn

_HEADER = '<ir_version: 8, opset_import: ["" : {opset}]> model (float[T, N, 3] x, int64[N] lengths)'

# Operators that onnx2fx converts to closures.
_IMPORTED = """=> (float[T, N, 3] y, float[T, N, 3] z) {
    mixed = MatMul(x, mix)
    y = Shrink<lambd = 0.25, bias = 0.125>(mixed)
    z = ThresholdedRelu<alpha = 0.25>(mixed)
}"""

_RECURRENT = """=> (float[T, 2, N, 4] y, float[1, N, 4] last) {
    short_lengths = Cast<to = 6>(lengths)
    y = LSTM<hidden_size = 4, direction = "bidirectional", clip = 2.0>(x, W, R, B, short_lengths)
    "", last = GRU<hidden_size = 4, linear_before_reset = 1>(x, gru_W, gru_R)
}"""

# This loop becomes an RNN for as long as `gain` keeps its value.
_CELL = """=> (last, ys) <float gain = {1.0}> {
    first = ReduceMax<axes = [0], keepdims = 0>(x)
    last, ys = Scan<num_scan_inputs = 1, body = cell (float[N, 3] h, float[N, 3] item) => (new, y) {
        own = MatMul(h, R)
        given = MatMul(item, W)
        sum = Add(own, given)
        scaled = Mul(sum, gain)
        new = Tanh(scaled)
        y = Identity(new)
    }>(first, x)
}"""

_CONTROL_FLOW = """=> (chosen, halved, scanned, stacked) {
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value_float = 0.0>()
    positive = Greater(total, zero)
    chosen = If(positive) <
        then_branch = yes () => (a) { product = MatMul(x, mix)  a = Add(product, bias) },
        else_branch = no () => (b) { b = Mul(x, bias) }>
    most = Constant<value_int = 20>()
    start = Constant<value = bool {1}>()
    halved = Loop(most, start, x) <
        body = halve (int64 i, bool go, float[T, N, 3] before) => (on, after) {
            half = Constant<value_float = 0.5>()
            after = Mul(before, half)
            largest = ReduceMax<keepdims = 0>(after)
            on = Greater(largest, half)
        }>
    first = ReduceMean<axes = [0], keepdims = 0>(x)
    last, scanned = Scan<num_scan_inputs = 1, scan_input_directions = [1],
        body = cell (float[N, 3] h, float[N, 3] item) => (next, shown) {
            fed = Gemm(h, mix, bias)
            sum = Add(fed, item)
            next = Tanh(sum)
            shown = Identity(next)
        }>(first, x)
    none = SequenceEmpty()
    three = Constant<value_int = 3>()
    power, list = Loop(three, "", last, none) <
        body = grow (int64 i, bool go, float[N, 3] h, seq(float) items) => (on, next, more) {
            on = Identity(go)
            next = MatMul(h, mix)
            more = SequenceInsert(items, next)
        }>
    stacked = ConcatFromSequence<axis = 0, new_axis = 1>(list)
}"""

# Each way in which conversion makes a new tensor from weights, some of them from a shared one.
_FOLDED = """=> (convolved, unrolled, last, frames) {
    channels = Transpose<perm = [1, 2, 0]>(x)
    raw = Conv<pads = [1, 1]>(channels, kernel, kernel_bias)
    variance = Abs(spread)
    convolved = BatchNormalization(raw, scale, shift, mean, variance)

    p1 = MatMul(x, mix)   s1 = Add(p1, bias)  t1 = Tanh(s1)
    p2 = MatMul(t1, mix)  s2 = Add(p2, bias)  t2 = Tanh(s2)
    p3 = MatMul(t2, other)  s3 = Add(p3, bias)  t3 = Tanh(s3)
    p4 = MatMul(t3, mix)  s4 = Add(p4, bias)
    rows = Flatten<axis = 2>(s4)
    g1 = Gemm(rows, head, bias)
    g2 = Gemm<beta = 0.5>(g1, head, bias)
    unrolled = Gemm<transB = 1>(g2, tail)

    order = Constant<value_ints = [2, 3, 0, 1, 4, 5]>()
    first = Constant<value_ints = [0]>()
    ordered_W = Gather(torch_W, order)  W = Unsqueeze(ordered_W, first)
    ordered_R = Gather(torch_R, order)  R = Unsqueeze(ordered_R, first)
    "", last = GRU<hidden_size = 2>(x, W, R)

    means = ReduceMean<axes = [2]>(channels)
    repeats = Constant<value_ints = [1, 1, 1408]>()
    repeated = Tile(means, repeats)
    frames = Conv<strides = [16]>(repeated, long_kernel)
}"""
_FOLDED_WEIGHTS = {
    "kernel": (4, 3, 3),
    **dict.fromkeys(["kernel_bias", "scale", "shift", "mean", "spread"], (4,)),
    **dict.fromkeys(["mix", "other", "head", "tail"], (3, 3)),
    "bias": (3,),
    "torch_W": (6, 3),
    "torch_R": (6, 2),
    "long_kernel": (4, 3, 1376),
}


def _model(text, opset, shapes):
    model = onnx.parser.parse_model(_HEADER.format(opset=opset) + text)
    for name, shape in shapes.items():
        weights = torch.randn(shape) / max(shape[-1], 3) ** 0.5
        model.graph.initializer.append(numpy_helper.from_array(weights.numpy(), name))
    return model


def _converted(text, shapes, trainable=False):
    return onnxrnn.convert(_model(text, 17, shapes), trainable=trainable)


def _from_onnx2torch():
    import onnx2torch

    shapes = {"W": (2, 16, 3), "R": (2, 16, 4), "B": (2, 32)}
    shapes |= {"gru_W": (1, 12, 3), "gru_R": (1, 12, 4)}
    onnxrnn.importers.onnx2torch.register()
    try:
        return onnx2torch.convert(_model(_RECURRENT, 13, shapes))
    finally:
        onnxrnn.importers.onnx2torch.unregister()


CONVERSIONS = {
    "imported_node": partial(_converted, _IMPORTED, {"mix": (3, 3)}),
    "onnx2torch": _from_onnx2torch,
    "control_flow": partial(_converted, _CONTROL_FLOW, {"mix": (3, 3), "bias": (3,)}),
    "control_flow_trainable": partial(
        _converted, _CONTROL_FLOW, {"mix": (3, 3), "bias": (3,)}, trainable=True
    ),
    "rewritten_loop": partial(_converted, _CELL, {"W": (3, 3), "R": (3, 3)}),
    "folded": partial(_converted, _FOLDED, _FOLDED_WEIGHTS),
    "folded_trainable": partial(_converted, _FOLDED, _FOLDED_WEIGHTS, trainable=True),
}
