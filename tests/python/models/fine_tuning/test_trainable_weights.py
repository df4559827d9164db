"""Which constants `trainable=True` makes parameters."""

import copy
import pickle

import numpy as np
import torch

import onnxrnn
from support.forms import assert_agrees, floats, parse


def parameters_of(module):
    return {name for name, _ in module.named_parameters()}


def test_statistics_scalars_and_settings_stay_frozen():
    text = """(float[N, 2, T] x) => (y) {
        c = Conv(x, kernel, bias)
        n = BatchNormalization(c, scale, shift, mean, variance)
        r = Resize(n, "", scales)
        a = Add(r, three)
        m = Mul(a, half)
        p = PRelu(m, slope)
        y = Max(p, floor)
    }"""
    stored = {name: abs(floats(2, seed=i)) for i, name in enumerate(["scale", "shift", "bias"])}
    stored |= {"mean": floats(2), "variance": floats(2) + 2, "kernel": floats(2, 2, 3)}
    stored |= {"scales": np.float32([1, 1, 2]), "three": np.float32([3]), "half": np.float32(0.5)}
    stored |= {"slope": np.float32([0.1]), "floor": np.float32([[-np.inf], [0]])}
    model = parse(text, **stored)
    module = onnxrnn.convert(model, trainable=True)
    assert parameters_of(module) == {"kernel", "bias", "scale", "shift", "slope"}
    assert_agrees(model, module.train(), [floats(3, 2, 7)])


def test_one_tensor_as_both_scale_and_statistic():
    # PyTorch's exporter stores equal tensors once.
    text = """(float[N, 2] x) => (y) {
        variance = Identity(ones)
        y = BatchNormalization(x, ones, zeros, zeros, variance)
    }"""
    model = parse(text, ones=np.ones(2, np.float32), zeros=np.zeros(2, np.float32))
    module = onnxrnn.convert(model, trainable=True)
    with torch.no_grad():
        module.ones.mul_(3)
    torch.testing.assert_close(module(torch.ones(1, 2)), torch.full((1, 2), 3.0), atol=1e-4, rtol=0)


def test_tied_weights_stay_tied():
    text = """(int64[N] tokens) => (y) {
        embedded = Gather(table, tokens)
        transposed = Transpose(table)
        y = MatMul(embedded, transposed)
    }"""
    converted = onnxrnn.convert(parse(text, table=floats(5, 3)), trainable=True)
    tokens, table = torch.tensor([1, 4]), torch.tensor(floats(5, 3), requires_grad=True)
    (table[tokens] @ table.T).square().sum().backward()
    for module in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)), converted):
        module(tokens).square().sum().backward()
        (parameter,) = module.parameters()
        torch.testing.assert_close(parameter.grad, table.grad)


def test_weights_inside_and_across_branches():
    text = """(float[2] x, bool c) => (y) {
        y = If<
            then_branch = a () => (a) <float[2] inner = {2, 3}> {
                p = Mul(x, inner) a = Mul(p, both)
            },
            else_branch = b () => (b) {
                k = Constant<value = float[2] {5, 7}>() b = Sum(x, k, both)
            }
        >(c)
    }"""
    module = onnxrnn.convert(parse(text, both=np.float32([10, 20])), trainable=True)
    for condition in (True, False):
        module(torch.ones(2), torch.tensor(condition)).sum().backward()
    gradients = {name: parameter.grad.tolist() for name, parameter in module.named_parameters()}
    assert gradients == {"inner": [10, 20], "k": [1, 1], "both": [3, 4]}


def test_weights_that_free_sizes_expand_or_cut():
    text = """(float[T, N, 2] x) => (y) {
        shape = Shape(x) t = Slice(shape, i0, i1) n = Slice(shape, i1, i2)
        positions = Slice(table, i0, t) shifted = Add(x, positions)
        state_shape = Concat<axis = 0>(i1, n, i1)
        h = Expand(learned, state_shape) c = Expand(zeros, state_shape)
        y = LSTM<hidden_size = 2>(shifted, W, R, "", "", h, c)
    }"""
    stored = {"table": floats(9, 1, 2), "W": floats(1, 8, 2), "R": floats(1, 8, 2, seed=1)}
    stored |= {"learned": floats(1, 1, 2), "zeros": np.zeros((1, 1, 2), np.float32)}
    model = parse(text, i0=[0], i1=[1], i2=[2], **stored)
    for shape in (("T", "N", 2), (5, 1, 2)):
        module = onnxrnn.convert(model, input_shapes={"x": shape}, trainable=True)
        assert parameters_of(module) == {"table", "learned", "W", "R"}
        assert_agrees(model, module, [floats(5, 1, 2)])


def test_silence_under_a_root_gives_finite_gradients():
    text = """(float[N] x) => (y) {
        scaled = Mul(x, w) power = Mul(scaled, scaled) a = Sqrt(power) b = Pow(power, e)
        y = Add(a, b)
    }"""
    model = parse(text, w=np.float32([2, 2]), e=np.float32(0.25))
    module = onnxrnn.convert(model, trainable=True)
    module(torch.tensor([0.0, 2.0])).sum().backward()
    assert module.w.grad.tolist() == [0, 2.5]  # of |2w| + sqrt(|2w|)


def test_a_fixed_input_is_not_trained():
    model = parse("(float[2] x, float[2] gain) => (y) { y = Sum(x, gain, w) }", w=floats(2))
    module = onnxrnn.convert(model, constants={"gain": [1, 2]}, trainable=True)
    assert parameters_of(module) == {"w"}


def test_converting_under_inference_mode_still_trains():
    with torch.inference_mode():
        model = parse("(float[2] x) => (y) { y = Mul(x, w) }", w=floats(2))
        module = onnxrnn.convert(model, trainable=True)
    module(torch.tensor([2.0, 3.0])).sum().backward()
    assert module.w.grad.tolist() == [2, 3]
