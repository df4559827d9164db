"""Nodes that users really bring, and real models, through onnx2fx."""

import numpy as np
import onnx
import pytest
import torch

from onnxrnn.importers import read_node
from support.onnx_models import ort_session, run_ort
from support.samples import assert_matches
from support.shared_data import (
    case_names,
    load_case,
    model_feeds,
    model_names,
    shared_path,
    to_torch,
)

TESTED_SEPARATELY = ("gru_state_batch1", "lstm_bfloat16_opset22")


def count_calls(module):
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    return sum(str(node.target).startswith("onnxrnn.") for graph in graphs for node in graph.nodes)


def count_recurrent_nodes(graph):
    return sum(
        (node.op_type in ("LSTM", "GRU", "RNN"))
        + sum(count_recurrent_nodes(attribute.g) for attribute in node.attribute)
        for node in graph.node
    )


@pytest.mark.parametrize("name", [name for name in case_names() if name not in TESTED_SEPARATELY])
def test_case(name, convert_with_onnx2fx):
    model, inputs, expected = load_case(name)
    module = convert_with_onnx2fx(model)
    assert count_calls(module) == count_recurrent_nodes(model.graph)
    assert_matches(module(*map(to_torch, inputs)), expected)


def test_a_stored_state_of_batch_one_is_refused(convert_with_onnx2fx):
    model, inputs, _ = load_case("gru_state_batch1")
    with pytest.raises(RuntimeError, match=r"initial_h.*batch"):
        convert_with_onnx2fx(model)(*map(to_torch, inputs))


def test_the_bfloat16_case_at_the_operator():
    model, inputs, expected = load_case("lstm_bfloat16_opset22")  # onnx2fx cannot load it
    graph = model.graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values |= {value.name: array for value, array in zip(graph.input, inputs, strict=True)}
    op, names, kwargs = read_node(graph.node[0], opset=22)
    outputs = op(*(name and to_torch(values[name]) for name in names), **kwargs)
    assert outputs[0].dtype == torch.bfloat16
    assert_matches(outputs[: len(expected)], expected)


@pytest.mark.parametrize("name", model_names())
@pytest.mark.quick("cntk_rnn", "dtln_1", "plc_nsnetv2", "silero_vad")
def test_model_agrees_with_onnx_runtime(name, convert_with_onnx2fx):
    model, feeds = onnx.load(shared_path("models", f"{name}.onnx")), model_feeds(name)
    module = convert_with_onnx2fx(model)
    assert count_calls(module) == count_recurrent_nodes(model.graph)
    outputs = module(*map(to_torch, feeds.values()))
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    for output, expected in zip(outputs, run_ort(model, feeds), strict=True):
        np.testing.assert_allclose(output.numpy(), expected, rtol=0, atol=1e-4, strict=True)


@pytest.mark.parametrize(("rate", "context", "frame"), [(16000, 64, 512), (8000, 32, 256)])
@pytest.mark.slow
def test_silero_does_not_drift_on_real_speech(rate, context, frame, convert_with_onnx2fx):
    soundfile = pytest.importorskip("soundfile")
    path = shared_path("models", "silero_vad.onnx")
    audio, recorded_rate = soundfile.read(shared_path("models", "speech_16k.wav"), dtype="float32")
    audio = audio[:: recorded_rate // rate]
    module, session = convert_with_onnx2fx(str(path)), ort_session(path)
    state, ort_state = torch.zeros(2, 1, 128), np.zeros((2, 1, 128), np.float32)
    ours, theirs = [], []
    for start in range(0, audio.size - context - frame, frame):
        window = audio[None, start : start + context + frame].copy()
        probability, state = module(to_torch(window), state, torch.tensor(rate))
        expected, ort_state = session.run(
            None, {"input": window, "state": ort_state, "sr": np.array(rate)}
        )
        ours.append(probability.item())
        theirs.append(expected.item())
    assert min(theirs) < 0.2 and max(theirs) > 0.9
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
