"""The hook for onnx2torch."""

import copy
import io

import numpy as np
import onnx
import onnx2torch
import pytest
import torch
from onnx import helper
from onnx2torch.node_converters import registry

from onnxrnn.importers import onnx2torch as shim
from support.marks import needs_torchscript
from support.onnx_models import make_graph, make_model, onnx_inputs, run_ort, single_node_model
from support.samples import KINDS, assert_matches, make_busy_call, make_call
from support.shared_data import case_names, load_case, to_torch

REFUSED = ("gru_state_batch1", "lstm_inside_if")
CASES = [name for name in case_names() if name not in REFUSED]


@pytest.fixture
def convert():
    shim.register()
    yield onnx2torch.convert
    shim.unregister()


def as_list(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


@pytest.mark.parametrize("name", CASES)
def test_case_runs(name, convert):
    model, inputs, expected = load_case(name)
    assert_matches(convert(model)(*map(to_torch, inputs)), expected)


@needs_torchscript
@pytest.mark.parametrize("name", CASES)
def test_case_traces(name, convert):
    model, inputs, expected = load_case(name)
    inputs = tuple(map(to_torch, inputs))
    example = tuple(x * 0.5 if x.is_floating_point() else torch.ones_like(x) for x in inputs)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(convert(model), example), file)
    assert_matches(torch.jit.load(io.BytesIO(file.getvalue()))(*inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_case_trains(name, convert):
    """A small step against the gradient lowers the loss by what the gradient promises."""
    model, inputs, _ = load_case(name)
    module = convert(model).double()
    inputs = [x.double() if x.is_floating_point() else x for x in map(to_torch, inputs)]
    # Weights that the graph computes come from buffers, like all that onnx2torch passes as inputs.
    weights = list(module.parameters()) or [
        buffer.requires_grad_() for buffer in module.buffers() if buffer.is_floating_point()
    ]

    def loss():
        return sum(output.square().sum() for output in as_list(module(*inputs)))

    before, rate = loss(), 1e-7
    before.backward()
    promised = rate * sum(weight.grad.square().sum() for weight in weights)
    torch.optim.SGD(weights, lr=rate).step()
    assert promised > 0
    assert (before - loss()).item() == pytest.approx(promised.item(), rel=1e-3)


def test_a_stored_state_of_batch_one_is_refused(convert):
    model, inputs, _ = load_case("gru_state_batch1")
    with pytest.raises(RuntimeError, match=r"initial_h.*batch"):
        convert(model)(*map(to_torch, inputs))


def test_onnx2torch_has_no_if(convert):
    with pytest.raises(NotImplementedError, match="'If'"):
        convert(load_case("lstm_inside_if")[0])


@pytest.mark.parametrize("opset", [1, 3, 7, 13, 14, 22, onnx.defs.onnx_opset_version()])
@pytest.mark.parametrize("kind", KINDS)
def test_every_opset_and_attribute(kind, opset, convert):
    call = make_busy_call(kind, layout=int(opset >= 14))
    model, feeds = single_node_model(call, opset)
    assert_matches(convert(model)(*map(to_torch, feeds.values())), call.expected())


def test_outputs_come_singly_and_in_the_graph_s_order(convert):
    call = make_call("lstm", optional=())
    weights = onnx_inputs(call)
    feeds = {"X": weights.pop("X")}
    nodes = [
        helper.make_node("LSTM", ["X", "W", "R"], ["Y", "Y_h", "Y_c"], hidden_size=7),
        helper.make_node("Relu", ["Y"], ["Y_c_"]),
    ]
    model = make_model(make_graph(nodes, feeds, ["Y_c", "Y_c_", "Y_h"], weights))
    untouched = model.SerializeToString()
    assert_matches(convert(model)(to_torch(feeds["X"])), run_ort(model, feeds))
    assert model.SerializeToString() == untouched


def test_weights_are_parameters_and_stay_tied(convert):
    stored = onnx_inputs(make_call("gru", I=7, optional=("B", "initial_h")))
    feeds = dict.fromkeys(("a", "b"), stored["X"])
    del stored["X"]
    nodes = [
        helper.make_node("GRU", [x, "W", "R", "B", "", "initial_h"], [f"{x}_y"], hidden_size=7)
        for x in feeds
    ]
    module = convert(make_model(make_graph(nodes, feeds, ["a_y", "b_y"], stored)))
    assert [name for name, _ in module.named_parameters()] == ["GRU.W", "GRU.R", "GRU.B"]
    assert module.GRU.W is module.GRU_1.W
    np.testing.assert_array_equal(module.GRU.initial_h, stored["initial_h"])


def test_a_module_is_copied_saved_and_exported(convert, tmp_path):
    call = make_busy_call("lstm")
    model, feeds = single_node_model(call)
    module, inputs = convert(model), tuple(map(to_torch, feeds.values()))
    torch.save(module, tmp_path / "module.pt")
    for other in (
        copy.deepcopy(module),
        torch.load(tmp_path / "module.pt", weights_only=False),
        torch.export.export(module, inputs).module(),
    ):
        assert_matches(other(*inputs), call.expected())


def test_an_invalid_node_is_named(convert):
    model, _ = single_node_model(make_call("rnn", activations=["Swish"]))
    with pytest.raises(ValueError, match=r"RNN node.*Swish"):
        convert(model)


def test_unregister_restores_what_was_there(monkeypatch):
    table = registry._CONVERTER_REGISTRY
    monkeypatch.setitem(table, registry.OperationDescription("", "GRU", 14), print)
    before = dict(table), onnx2torch.converter.OnnxGraph
    shim.register()
    shim.register()
    assert registry.get_converter("GRU", 14) is not print
    for _ in range(2):
        shim.unregister()
        assert (table, onnx2torch.converter.OnnxGraph) == before
