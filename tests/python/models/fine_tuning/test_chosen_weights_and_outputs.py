"""`convert`'s patterns for `trainable`, and its `outputs`."""

import numpy as np
import pytest
import torch

import onnxrnn
from support.forms import floats, parse, tensors
from support.shared_data import shared_path

TEXT = """(float[N, 3] x, bool flag) => (y) {
    a = MatMul(x, W1)
    b = Add(a, b1)
    c = If(flag) <
        then_branch = yes () => (r) { both = Relu(b)  one = Tanh(both)  r = MatMul(one, W2) },
        else_branch = no () => (r) { both = Neg(b)  r = Det(both) }>
    two = Constant<value_int = 2>()
    d = Loop(two, "", c) <
        body = step (int64 i, bool go, h) => (go, inner) { inner = Mul(h, b2) }>
    y = Unique(d)
}"""
WEIGHTS = {"W1": floats(3, 3), "b1": floats(3), "W2": floats(3, 3, seed=1), "b2": floats(3, seed=1)}
MODEL, X = parse(TEXT, **WEIGHTS), floats(2, 3)
SUMS = X @ WEIGHTS["W1"] + WEIGHTS["b1"]


def converted(outputs=("d",), **options):
    return onnxrnn.convert(MODEL, constants={"flag": True}, outputs=outputs, **options)


@pytest.mark.parametrize(
    ("patterns", "names"), [(["W*"], {"W1", "W2"}), (["?2", "b1"], {"W2", "b2", "b1"})]
)
def test_patterns_choose_the_parameters(patterns, names):
    module = converted(trainable=patterns)
    assert dict(module.named_parameters()).keys() == names
    result = module(*tensors([X]))
    expected = np.tanh(SUMS.clip(0)) @ WEIGHTS["W2"] * WEIGHTS["b2"] ** 2
    np.testing.assert_allclose(result.detach(), expected, atol=1e-6)
    assert all(x.any() for x in torch.autograd.grad(result.sum(), list(module.parameters())))


def test_a_name_with_brackets_is_its_own_pattern():
    model = parse("(float[3] x) => (y) { y = Mul(x, w) }", w=floats(3))
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "w[0]"
    assert len(list(onnxrnn.convert(model, trainable=["w[0]"]).parameters())) == 1


def test_outputs_keep_their_order_and_drop_the_rest():
    module = converted(["one", "a", "x"], trainable=True)
    assert module.state_dict().keys() == {"W1", "b1"}
    expected = tensors([np.tanh(SUMS.clip(0)), X @ WEIGHTS["W1"], X])
    torch.testing.assert_close(module(*tensors([X])), expected)
    assert onnxrnn.verify(MODEL, module)


def test_a_value_that_both_branches_compute():
    module = onnxrnn.convert(MODEL, outputs=["both"])
    for flag, expected in ((True, SUMS.clip(0)), (False, -SUMS)):
        np.testing.assert_allclose(module(*tensors([X, flag])), expected, atol=1e-6)


def test_silero_vads_embedding():
    path = shared_path("models", "silero_vad.onnx")
    name = "If_0_then_branch__Inline_0__/encoder/3/activation/Relu_output_0"
    module = onnxrnn.convert(
        path, constants={"sr": 16000}, input_shapes={"input": ("N", 576)}, outputs=[name]
    )
    assert module(torch.rand(2, 576), torch.zeros(2, 2, 128)).shape == (2, 128, 1)
    assert "lstm" not in module.code
    assert onnxrnn.verify(path, module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["W*", "w1"]}, "pattern 'w1', expected one that matches"),
        ({"trainable": ["b2"], "outputs": ["a"]}, "pattern 'b2'"),
        ({"trainable": []}, "at least one pattern"),
        ({"trainable": "W*"}, "trainable must be a bool or a list of patterns, got str"),
        ({"outputs": "a"}, "outputs must be a list of strings, got 'a'"),
        ({"outputs": []}, "at least one value"),
        ({"outputs": ["a", "a"]}, "distinct"),
        ({"outputs": ["bth"]}, r"names 'bth'.*such as \['both'"),
        ({"outputs": ["inner"]}, "'inner', expected a value outside the bodies of Loop"),
    ],
)
def test_wrong_choices(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        converted(**options)


@pytest.mark.parametrize("constants", [None, {"flag": False}])
def test_a_value_of_a_branch_that_may_not_run(constants):
    with pytest.raises(ValueError, match=r"'one', which only one branch.*constants="):
        onnxrnn.convert(MODEL, constants=constants, outputs=["one"])
