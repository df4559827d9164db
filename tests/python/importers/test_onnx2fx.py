"""`onnx2fx.convert` after `register()`."""

import copy
import io
import itertools
import operator
import pickle

import numpy as np
import onnx
import onnx2fx
import pytest
import torch
from onnx import helper
from onnx2fx import op_registry

from onnxrnn.importers import onnx2fx as shim
from support.marks import needs_torchscript
from support.onnx_models import (
    make_graph,
    make_model,
    make_node,
    onnx_inputs,
    run_ort,
    single_node_model,
)
from support.samples import INPUTS, KINDS, OUTPUTS, assert_matches, make_busy_call, make_call
from support.shared_data import to_torch

each_kind = pytest.mark.parametrize("kind", KINDS)


def run(module, feeds):
    return module(*map(to_torch, feeds.values()))


def subsets(items):
    return [c for size in range(len(items) + 1) for c in itertools.combinations(items, size)]


@each_kind
def test_every_opset(kind, convert_with_onnx2fx):
    for opset in range(1, onnx.defs.onnx_opset_version() + 1):
        call = make_busy_call(kind, layout=int(opset >= 14))
        model, feeds = single_node_model(call, opset)
        if opset < 7:
            model.graph.node[0].attribute.append(helper.make_attribute("output_sequence", 0))
        assert_matches(run(convert_with_onnx2fx(model), feeds), call.expected())


def test_layout_before_opset_14_is_ignored_with_a_warning(convert_with_onnx2fx):
    call = make_call("gru")
    model, feeds = single_node_model(call, opset=13)
    model.graph.node[0].attribute.append(helper.make_attribute("layout", 1))
    with pytest.warns(UserWarning, match="layout"):
        module = convert_with_onnx2fx(model)
    assert_matches(run(module, feeds), call.expected())


def test_the_default_domain_under_its_long_name(convert_with_onnx2fx):
    call = make_call("gru", layout=1)
    model, feeds = single_node_model(call)
    model.opset_import[0].domain = "ai.onnx"
    assert_matches(run(convert_with_onnx2fx(model), feeds), call.expected())


@each_kind
def test_blank_inputs_in_any_position(kind, convert_with_onnx2fx):
    for optional in subsets(INPUTS[kind][3:]):
        call = make_call(kind, optional=optional)
        model, feeds = single_node_model(call)
        inputs = model.graph.node[0].input
        inputs.extend([""] * (len(INPUTS[kind]) - len(inputs)))
        assert_matches(run(convert_with_onnx2fx(model), feeds), call.expected())


@each_kind
def test_blank_and_missing_outputs_in_any_position(kind, convert_with_onnx2fx):
    call = make_call(kind)
    expected = dict(zip(OUTPUTS[kind], call.expected(), strict=True))
    for wanted in subsets(OUTPUTS[kind])[1:]:
        names = [name if name in wanted else "" for name in OUTPUTS[kind]]
        for listed in range(names.index(wanted[-1]) + 1, len(names) + 1):
            model, feeds = single_node_model(call, outputs=names[:listed])
            module = convert_with_onnx2fx(model)
            assert_matches(run(module, feeds), [expected[name] for name in wanted])
            assert ("return_sequences = False" in module.code) == ("Y" not in wanted)


@each_kind
def test_the_graph_holds_one_call_and_plain_indexing(kind, convert_with_onnx2fx):
    model, _ = single_node_model(make_busy_call(kind))
    before = model.SerializeToString()
    graph = convert_with_onnx2fx(model).graph
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    assert targets == [getattr(torch.ops.onnxrnn, kind), *[operator.getitem] * len(OUTPUTS[kind])]
    assert "call_function" not in vars(graph)
    assert model.SerializeToString() == before


@each_kind
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_dtypes_with_weights_as_graph_inputs(kind, dtype, convert_with_onnx2fx):
    call = make_call(kind)
    model, feeds = single_node_model(call, dtype=dtype, stored=())
    outputs = run(convert_with_onnx2fx(model), feeds)
    assert outputs[0].numpy().dtype == dtype
    assert_matches(outputs, call.expected(outputs[0].dtype))


@each_kind
def test_weights_computed_in_the_graph(kind, convert_with_onnx2fx):
    call = make_call(kind, optional=["B"])
    X, W, R, B = onnx_inputs(call).values()
    nodes = [
        helper.make_node("Transpose", ["W_t"], ["W"], perm=[0, 2, 1]),
        helper.make_node("Mul", ["half_R", "two"], ["R"]),
        helper.make_node("Constant", [], ["B"], value=onnx.numpy_helper.from_array(B)),
        make_node(call),
    ]
    feeds = {"X": X, "two": np.array(2, np.float32)}
    stored = {"W_t": W.swapaxes(1, 2), "half_R": R / 2}
    model = make_model(make_graph(nodes, feeds, OUTPUTS[kind], stored))
    assert_matches(run(convert_with_onnx2fx(model), feeds), call.expected())


@each_kind
@pytest.mark.parametrize("condition", [True, False])
def test_inside_if(kind, condition, convert_with_onnx2fx):
    calls = {True: make_call(kind), False: make_call(kind, direction="reverse", clip=0.5)}
    branches = {
        taken: make_graph([make_node(call, ["", f"h_{taken}"])], {}, [f"h_{taken}"])
        for taken, call in calls.items()
    }
    choice = helper.make_node(
        "If", ["condition"], ["h"], then_branch=branches[True], else_branch=branches[False]
    )
    stored = onnx_inputs(calls[True])
    feeds = {"condition": np.array(condition), "X": stored.pop("X")}
    module = convert_with_onnx2fx(make_model(make_graph([choice], feeds, ["h"], stored)))
    assert_matches(run(module, feeds), [calls[condition].expected()[1]])


@each_kind
def test_inside_loop(kind, convert_with_onnx2fx):
    call = make_call(kind, optional=["B", "initial_h"], clip=0.5)
    stored = onnx_inputs(call)
    state, yes = stored.pop("initial_h"), np.array(True)
    body = make_graph(
        [make_node(call, ["Y", "Y_h"]), helper.make_node("Identity", ["going"], ["go_on"])],
        {"turn": np.array(0), "going": yes, "initial_h": state},
        ["go_on", "Y_h", "Y"],
    )
    body.output[0].type.tensor_type.elem_type = onnx.TensorProto.BOOL
    loop = helper.make_node("Loop", ["turns", "start", "h0"], ["h", "every_Y"], body=body)
    feeds = {"turns": np.array(3), "start": yes, "h0": state}
    model = make_model(make_graph([loop], feeds, ["h", "every_Y"], stored))
    assert_matches(run(convert_with_onnx2fx(model), feeds), run_ort(model, feeds))


def test_an_invalid_node_fails_the_conversion(convert_with_onnx2fx):
    model, _ = single_node_model(make_call("rnn", activations=["Tanh'); print('"]))
    with pytest.raises(ValueError, match="activations"):
        convert_with_onnx2fx(model)


def save_and_load(module, _):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def export(module, inputs):
    free = [{0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}]
    return torch.export.export(module, inputs, dynamic_shapes=free).module()


@each_kind
@pytest.mark.parametrize(
    "wanted", [slice(1), slice(None), slice(1, None)], ids=["Y", "all", "states"]
)
@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda m, _: torch.jit.script(m), id="script", marks=needs_torchscript),
        pytest.param(lambda m, x: torch.jit.trace(m, x), id="trace", marks=needs_torchscript),
        pytest.param(lambda m, _: pickle.loads(pickle.dumps(m)), id="pickle"),
        pytest.param(lambda m, _: copy.deepcopy(m), id="deepcopy"),
        save_and_load,
        export,
    ],
)
def test_a_converted_module_can_be_captured(kind, wanted, capture, convert_with_onnx2fx):
    call = make_busy_call(kind, optional=["B", "P"])
    names = OUTPUTS[kind][wanted]
    model, feeds = single_node_model(call, outputs=names if "Y" in names else ["", *names])
    captured = capture(convert_with_onnx2fx(model), (to_torch(feeds["X"]),))
    larger = call.with_inputs(X=make_busy_call(kind, T=9, N=6).inputs["X"])
    assert_matches(captured(larger.tensors()["X"]), larger.expected()[wanted])


def handlers():
    return {
        (op_type, opset): op_registry.get_handler(op_type, opset_version=opset)
        for op_type in ("LSTM", "GRU", "RNN", "Relu")
        for opset in (1, 7, 14, 22)
    }


def uses_the_operators():
    return "onnxrnn" in onnx2fx.convert(single_node_model(make_call("gru"))[0]).code


@pytest.fixture
def private_registry():
    with op_registry.registry_context():
        yield


@pytest.mark.usefixtures("private_registry")
class TestRegistration:
    def test_one_unregister_undoes_two_registers(self):
        before = handlers()
        assert not uses_the_operators()
        shim.register()
        shim.register()
        assert uses_the_operators()
        shim.unregister()
        assert handlers() == before

    def test_unregister_without_register_changes_nothing(self):
        before = handlers()
        shim.unregister()
        assert handlers() == before

    def test_a_users_earlier_handler_is_displaced_and_restored(self):
        onnx2fx.register_op("GRU", print, since_version=14)
        before = handlers()
        shim.register()
        assert uses_the_operators()
        shim.unregister()
        assert handlers() == before

    def test_a_users_later_handler_outlives_unregister(self):
        before = handlers()
        shim.register()
        onnx2fx.register_op("GRU", print, since_version=22)
        shim.unregister()
        assert handlers() == before | {("GRU", 22): print}

    def test_a_converted_module_outlives_unregister(self):
        call = make_call("lstm", clip=0.25)
        model, feeds = single_node_model(call)
        shim.register()
        module = onnx2fx.convert(model)
        shim.unregister()
        assert_matches(run(module, feeds), call.expected())
