import math

import pytest
import torch
from onnx import AttributeProto, helper

from onnxrnn.importers import read_node


def node(op_type="LSTM", inputs=("x", "w", "r"), outputs=("y",), extra=(), **attributes):
    made = helper.make_node(op_type, inputs, outputs, name="encoder", **attributes)
    made.attribute.extend(extra)
    return made


def test_every_input_and_attribute():
    attributes = {
        "hidden_size": 5,
        "direction": "reverse",
        "layout": 1,
        "activation_alpha": [0.5],
        "activation_beta": [0.25],
        "clip": 2.0,
    }
    lstm = node(
        inputs=["x", "w", "r", "", "lens", "", "c", ""],
        activations=["HardSigmoid", "tanh", "Relu"],
        input_forget=1,
        **attributes,
    )
    before = lstm.SerializeToString()
    call = read_node(lstm, 14)
    assert call._fields == ("op", "inputs", "kwargs")
    assert call.op is torch.ops.onnxrnn.lstm
    assert call.inputs == ("x", "w", "r", None, "lens", None, "c", None)
    assert call.kwargs == attributes | {
        "activations": "HardSigmoid,tanh,Relu",
        "input_forget": True,
    }
    assert call.kwargs["input_forget"] is True
    assert lstm.SerializeToString() == before


@pytest.mark.parametrize("op_type", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("domain", ["", "ai.onnx"])
def test_a_bare_node(op_type, domain):
    op = getattr(torch.ops.onnxrnn, op_type.lower())
    assert read_node(node(op_type, domain=domain), 22) == (op, ("x", "w", "r"), {})


@pytest.mark.parametrize("outputs", [[], [""], ["", "h"], ["", "", "c"]], ids=str)
def test_an_unwanted_y_is_not_computed(outputs):
    assert read_node(node(outputs=outputs), 14).kwargs == {"return_sequences": False}


def test_attributes_that_mean_nothing_are_left_out():
    empty = [
        helper.make_attribute("activations", [], attr_type=AttributeProto.STRINGS),
        helper.make_attribute("activation_alpha", [], attr_type=AttributeProto.FLOATS),
    ]
    assert read_node(node(clip=math.inf, output_sequence=0, extra=empty), 1).kwargs == {}


def test_layout_before_opset_14_is_ignored_with_a_warning():
    with pytest.warns(UserWarning, match=r"'encoder'.*layout=1 is ignored.*opset 13"):
        assert read_node(node(layout=1), 13).kwargs == {}


INVALID_NODES = {
    "unknown attribute 'dropout'": node(dropout=0.5),
    "unknown attribute 'linear_before_reset'": node("LSTM", linear_before_reset=1),
    "unknown attribute 'input_forget'": node("GRU", input_forget=1),
    "unknown attribute 'return_sequences'": node("RNN", return_sequences=0),
    "clip must have type FLOAT, got INT": node(clip=1),
    "hidden_size must have type INT, got FLOAT": node(hidden_size=4.0),
    "activations must have type STRINGS, got STRING": node("RNN", activations="Tanh"),
    "activation_alpha must have type FLOATS, got INTS": node(activation_alpha=[1]),
    "layout must have type INT, got UNDEFINED": node(extra=[AttributeProto(name="layout", i=1)]),
    "clip is given twice": node(clip=1.0, extra=[helper.make_attribute("clip", 2.0)]),
    "clip must have a value.*'limit'": node(
        extra=[AttributeProto(name="clip", type=AttributeProto.FLOAT, ref_attr_name="limit")]
    ),
    "activations.*'Sigmoid,Tanh'": node(activations=["Sigmoid,Tanh", "Tanh"]),
    "activations.*got ''": node("RNN", activations=[""]),
    "activations.*xff": node("RNN", activations=[b"\xff"]),
    "activations.*'Swish'": node("RNN", activations=["Swish"]),
    "activations.*3.*got 2": node(activations=["Sigmoid", "Tanh"]),
    "activation_alpha.*ScaledTanh": node("RNN", activations=["ScaledTanh"]),
    "direction.*'backward'": node(direction="backward"),
    "direction.*letters": node(direction="forward'\n"),
    "layout.*got 2": node(layout=2),
    "clip.*got 0": node(clip=0.0),
    "clip.*got -inf": node(clip=-math.inf),
    "clip.*got nan": node(clip=math.nan),
    "hidden_size.*got -1": node(hidden_size=-1),
    "input R is required": node(inputs=["x", "w"]),
    "input W is required": node(inputs=["x", "", "r"]),
    "at most 6 inputs, got 7": node("GRU", inputs=list("abcdefg")),
    "at most 2 outputs, got 3": node("RNN", outputs=list("abc")),
}


@pytest.mark.parametrize("message", INVALID_NODES)
def test_an_invalid_node_is_refused_by_name(message):
    with pytest.raises(ValueError, match=f"node 'encoder': .*{message}"):
        read_node(INVALID_NODES[message], 14)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((node("Relu"), 14), ValueError, "LSTM, GRU or RNN.*got 'Relu'"),
        ((node(domain="com.example"), 14), ValueError, "domain 'com.example'"),
        ((node(), 0), ValueError, "opset must be at least 1, got 0"),
        ((node(), "14"), TypeError, "opset must be an int, got str"),
        (("LSTM", 14), TypeError, "node must be an onnx.NodeProto, got str"),
    ],
)
def test_wrong_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        read_node(*arguments)
