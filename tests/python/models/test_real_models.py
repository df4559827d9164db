"""The shared real models, in every form, against ONNX Runtime."""

import copy
import functools
import wave

import numpy as np
import pytest
import torch
from onnx2fx import op_registry

import onnxrnn
from support.forms import (
    assert_agrees,
    calls,
    compiled,
    expected_outputs,
    exported,
    floats,
    listed,
    scripted,
    tensors,
    varying_axes,
)
from support.marks import needs_torchscript, skip_if_export_restricts_pooling
from support.onnx_models import ort_session
from support.processes import run_python
from support.shared_data import model_feeds, model_names, shared_path

# Shapes for a second input, which differ from `model_feeds` along every axis that is really free.
OTHER_SHAPES = {
    "silero_vad": {"input": (3, 576), "state": (2, 3, 128)},
    "ppocr_en_rec": {"x": (3, 3, 32, 67)},
    "plc_nsnetv2": {"input": (9, 1, 805)},
    "cntk_rnn": {"Input8931": (11, 1, 2)},
}
SILERO = {"constants": {"sr": 16000}, "input_shapes": {"input": ("batch", 576)}}
every_model = pytest.mark.parametrize("name", model_names())


def path_of(name):
    return shared_path("models", f"{name}.onnx")


def convert(name, **options):
    return onnxrnn.convert(path_of(name), **(SILERO if name == "silero_vad" else {}), **options)


converted = functools.cache(convert)


def samples_for(name):
    first, second = model_feeds(name), model_feeds(name, seed=1)
    second |= {key: abs(floats(*shape)) for key, shape in OTHER_SHAPES.get(name, {}).items()}
    return [[array for key, array in feeds.items() if key != "sr"] for feeds in (first, second)]


def check(name, module, samples=None):
    rate = [np.array(16000)] if name == "silero_vad" else []
    for arrays in samples or samples_for(name):
        expected = list(expected_outputs(path_of(name), arrays + rate))
        torch.testing.assert_close(listed(module(*tensors(arrays))), expected, rtol=1e-4, atol=1e-4)


@every_model
def test_eager(name):
    module = converted(name)
    assert isinstance(module, torch.fx.GraphModule)
    assert not module.training
    assert not list(module.parameters())
    check(name, module)


@every_model
@pytest.mark.quick("cntk_rnn", "dtln_1", "plc_nsnetv2", "silero_vad")
def test_export(name):
    samples, batch = samples_for(name), torch.export.Dim("batch")
    example, dims = samples[0], varying_axes(*samples)
    if name == "silero_vad":
        dims = {0: batch}, {1: batch}
        samples.append([example[0][:1], example[1][:, :1]])
    elif name == "ppocr_en_rec":
        skip_if_export_restricts_pooling()
        dims[0][0] = batch
        samples.append([example[0][:1, ..., :50]])
    check(name, exported(converted(name), example, dynamic_shapes=dims), samples)


@needs_torchscript
@every_model
def test_torchscript(name):
    check(name, scripted(converted(name), *samples_for(name)))


@every_model
@pytest.mark.quick("dtln_1", "silero_vad")
def test_compile(name):
    check(name, compiled(converted(name)))


@every_model
def test_moves_to_another_dtype_and_device(name):
    double = copy.deepcopy(converted(name)).to(torch.float64)

    def through_float64(*inputs):
        results = listed(double(*(x.double() for x in inputs)))
        assert {y.dtype for y in results} == {torch.float64}
        return [y.float() for y in results]

    check(name, through_float64)
    inputs = tensors(samples_for(name)[0])
    on_meta = listed(copy.deepcopy(converted(name)).to("meta")(*(x.to("meta") for x in inputs)))
    on_cpu = listed(converted(name)(*inputs))
    assert [(y.is_meta, y.shape) for y in on_meta] == [(True, y.shape) for y in on_cpu]


LOAD_AND_RUN = """
import sys, torch
for module, inputs, expected in torch.load(sys.argv[1], weights_only=False):
    torch.testing.assert_close(module(*inputs), expected, rtol=1e-4, atol=1e-4)
    print("same")
"""


@pytest.mark.slow
def test_saved_modules_load_in_a_new_process(tmp_path):
    saved = []
    for name in model_names():
        inputs = tensors(samples_for(name)[1])
        saved.append((converted(name), inputs, converted(name)(*inputs)))
    torch.save(saved, tmp_path / "modules.pt")
    assert run_python("-c", LOAD_AND_RUN, tmp_path / "modules.pt").split() == ["same"] * len(saved)


@every_model
def test_fine_tunes(name):
    module, inputs = convert(name, trainable=True), tensors(samples_for(name)[0])
    check(name, module)
    module.train()
    buffers = copy.deepcopy(dict(module.named_buffers()))
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-5)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = sum(y.square().mean() for y in listed(module(*inputs)))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    torch.testing.assert_close(dict(module.named_buffers()), buffers, rtol=0, atol=0)


def test_gate_reordering_is_folded_and_ifs_are_inlined():
    module = converted("silero_vad")
    assert not list(module.children())
    (lstm,) = calls(module, torch.ops.onnxrnn.lstm)
    assert [weight.op for weight in lstm.args[1:4]] == ["get_attr"] * 3


def test_registry_of_onnx2fx_is_untouched(monkeypatch):
    before = copy.deepcopy(op_registry._VERSIONED_REGISTRY)
    look_up, unchanged = op_registry.is_supported, []

    def watch(*arguments):
        unchanged.append(before == op_registry._VERSIONED_REGISTRY)
        return look_up(*arguments)

    monkeypatch.setattr(op_registry, "is_supported", watch)
    convert("dtln_1")
    assert set(unchanged) == {True}
    assert before == op_registry._VERSIONED_REGISTRY


def speech_probabilities(step, rate):
    """Streams the recording through `step(window, state, rate)`, as Silero's own wrapper does."""
    with wave.open(str(shared_path("models", "speech_16k.wav"))) as file:
        audio = np.frombuffer(file.readframes(file.getnframes()), np.int16)[:: 16000 // rate]
    hop, context = 512 * rate // 16000, 64 * rate // 16000
    audio = np.pad(audio.astype(np.float32) / 32768, (context, 0))
    state, probabilities = np.zeros((2, 1, 128), np.float32), []
    for start in range(0, len(audio) - hop - context, hop):
        output, state = step(audio[None, start : start + context + hop], state, np.array(rate))
        probabilities.append(output.item())
    return np.array(probabilities)


@pytest.mark.parametrize("rate", [16000, 8000])
@pytest.mark.parametrize("is_fixed", [True, False])
def test_silero_finds_the_same_speech(rate, is_fixed):
    path = path_of("silero_vad")
    session = ort_session(path)
    fixed = {"constants": {"sr": rate}, "input_shapes": {"input": (1, 576 * rate // 16000)}}
    module = onnxrnn.convert(path, **(fixed if is_fixed else {}))

    def ours(*arrays):
        return [y.numpy() for y in module(*tensors(arrays[: 2 if is_fixed else 3]))]

    def theirs(*arrays):
        return session.run(None, dict(zip(("input", "state", "sr"), arrays, strict=True)))

    found, expected = (speech_probabilities(step, rate) for step in (ours, theirs))
    assert 0.2 < (expected > 0.5).mean() < 0.95
    np.testing.assert_array_equal(found > 0.5, expected > 0.5)
    np.testing.assert_allclose(found, expected, atol=1e-4)


BOTH_RATES = [
    [floats(batch, size), floats(2, batch, 128), np.array(rate)]
    for batch, size, rate in ((2, 576, 16000), (3, 288, 8000))
]


@needs_torchscript
def test_silero_as_torchscript_keeps_both_rates():
    path = path_of("silero_vad")
    assert_agrees(path, scripted(onnxrnn.convert(path), *BOTH_RATES), *BOTH_RATES, tolerance=1e-4)


@pytest.mark.slow
def test_silero_needs_its_rate_fixed_to_export():
    with pytest.raises(RuntimeError, match=r"If node 'If_0' cannot be exported.*constants="):
        exported(onnxrnn.convert(path_of("silero_vad")), BOTH_RATES[0])


@pytest.mark.slow
def test_silero_with_only_its_rate_fixed_exports_and_compiles():
    module = onnxrnn.convert(path_of("silero_vad"), constants={"sr": 16000})
    check("silero_vad", exported(module, *samples_for("silero_vad")))
    check("silero_vad", compiled(module, backend="aot_eager"))
