import numpy as np
import pytest
from onnx import helper

import onnxrnn
from support.onnx_models import make_node
from support.samples import DIRECTIONS, KINDS, make_call


def gru(**attributes):
    return helper.make_node("GRU", ["x", "w", "r"], ["y"], **attributes)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_shapes_are_the_numpy_model_s(kind, direction, layout):
    call = make_call(kind, direction=direction, layout=layout)
    shapes = onnxrnn.infer_shapes(make_node(call), call.inputs["X"].shape, 14)
    assert shapes == tuple(output.shape for output in call.expected())


def test_names_and_unknown_sizes_pass_through():
    node = gru(hidden_size=4, direction="bidirectional")
    assert onnxrnn.infer_shapes(node, ["T", None, 3], 14) == (("T", 2, None, 4), (2, None, 4))


def test_numpy_sizes_become_ints():
    sequence, _ = onnxrnn.infer_shapes(gru(hidden_size=4), tuple(np.array([5, 0, 3])), 14)
    assert repr(sequence) == "(5, 1, 0, 4)"


def test_layout_counts_from_opset_14():
    node = gru(hidden_size=4, layout=1)
    assert onnxrnn.infer_shapes(node, ("a", "b", 3), 14)[0] == ("a", "b", 1, 4)
    with pytest.warns(UserWarning, match="layout=1 is ignored"):
        assert onnxrnn.infer_shapes(node, ("a", "b", 3), 13)[0] == ("a", 1, "b", 4)


@pytest.mark.parametrize(
    ("attributes", "r_shape", "hidden"),
    [({}, (1, 12, 4), 4), ({}, (1, None, "H"), "H"), ({"hidden_size": 4}, ("D", 12, "H"), 4)],
)
def test_the_hidden_size_may_come_from_r(attributes, r_shape, hidden):
    shapes = onnxrnn.infer_shapes(gru(**attributes), (5, 2, 3), 14, r_shape=r_shape)
    assert shapes[1] == (1, 2, hidden)


@pytest.mark.parametrize(
    ("x_shape", "r_shape", "error", "message"),
    [
        ((5, 2), None, ValueError, r"x_shape must have 3 dimensions, got \(5, 2\)"),
        ("TNI", None, TypeError, "x_shape must be a sequence"),
        ((5, 2.0, 3), None, TypeError, "x_shape must hold ints, names or None, got 2.0"),
        ((5, True, 3), None, TypeError, "got True"),
        ((-1, 2, 3), None, ValueError, "x_shape must hold sizes of 0 or more, got -1"),
        ((5, 2, 3), (1, 15, 5), ValueError, r"r_shape must be .*\(1, 12, 4\), got \(1, 15, 5\)"),
        ((5, 2, 3), (2, 12, 4), ValueError, "r_shape must be"),
    ],
)
def test_a_bad_shape_is_refused(x_shape, r_shape, error, message):
    with pytest.raises(error, match=message):
        onnxrnn.infer_shapes(gru(hidden_size=4), x_shape, 14, r_shape=r_shape)


def test_the_hidden_size_must_come_from_somewhere():
    with pytest.raises(ValueError, match="r_shape must be given"):
        onnxrnn.infer_shapes(gru(), (5, 2, 3), 14)


def test_another_node_is_refused():
    with pytest.raises(ValueError, match="must be an LSTM, GRU or RNN"):
        onnxrnn.infer_shapes(helper.make_node("Relu", ["x"], ["y"]), (5, 2, 3), 14)
