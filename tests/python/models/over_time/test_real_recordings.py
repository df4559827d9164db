"""`over_time` and `torch.vmap` on the published one-frame models."""

import copy
import json
import pickle
import textwrap

import pytest
import torch
from frame_loops import ONE_FRAME, assert_near, looped, real_model

import onnxrnn
from support.comparison import gradients_of
from support.forms import back_in_onnx, exported, scripted, tensors
from support.marks import HAS_TORCHSCRIPT, IS_OLDEST_TORCH
from support.onnx_models import ort_session
from support.processes import run_python
from support.shared_data import zoo_entries


def test_all_are_listed():
    assert {name for name, entry in zoo_entries().items() if "states" in entry} == set(ONE_FRAME)


@pytest.mark.parametrize("name", ONE_FRAME)
@pytest.mark.quick("silero_vad", "dtln*", "fastenhancer_t")
def test_equals_onnx_runtimes_loop_and_trains(name):
    path, module, states, inputs_for = real_model(name, trainable=True)
    session, whole, inputs = ort_session(path), onnxrnn.over_time(module, states), inputs_for(13)
    rate = [torch.tensor(16000)] * (name == "silero_vad")

    def step(*frame):
        feeds = zip(session.get_inputs(), [*frame, *rate], strict=True)
        return tensors(session.run(None, {port.name: x.numpy() for port, x in feeds}))

    with torch.no_grad():
        expected = looped(step, module, states, inputs)
        for form in (whole, onnxrnn.freeze(whole)):
            assert_near(form(*inputs), expected)
        is_frames = [name not in states for name in json.loads(module.onnx_source)["input_names"]]
        pairs = list(zip(inputs, is_frames, strict=True))
        first = whole(*(x[:4] if frames else x for x, frames in pairs))
        carried = iter(first[1:])
        second = whole(*(x[4:] if frames else next(carried) for x, frames in pairs))
        assert_near([torch.cat([first[0], second[0]]), *second[1:]], expected)
        streams = [torch.stack([x, 2 * x]) for x in (x[0] if frames else x for x, frames in pairs)]
        for form in (module, onnxrnn.freeze(module)):
            assert_near([y[1] for y in torch.vmap(form)(*streams)], step(*(x[1] for x in streams)))
    assert ("nothing stays a loop" in str(whole)) == (name not in ("bsrnn_xxt", "dtln_aec_1"))

    inputs = [x.requires_grad_() for x in inputs_for(3)]
    assert [*map(id, whole.parameters())] == [*map(id, module.parameters())]
    ours, theirs = (
        gradients_of(list(results), [*inputs, *module.parameters()])
        for results in (whole(*inputs), looped(module, module, states, inputs))
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= 1e-3 * b.norm() + 1e-4


@pytest.mark.parametrize("name", ["silero_vad", "dtln_1"])
@pytest.mark.quick("dtln_1")
def test_saved_forms_take_any_number_of_frames(name):
    _, module, states, inputs_for = real_model(name)
    whole = onnxrnn.over_time(module, states)
    samples = [[x.numpy() for x in inputs_for(count)] for count in (5, 3)]
    forms = [exported(whole, *samples), exported(onnxrnn.freeze(whole), *samples)]
    forms += [
        copy.deepcopy(whole),
        pickle.loads(pickle.dumps(whole)),
        back_in_onnx(whole, *samples),
    ]
    if HAS_TORCHSCRIPT:
        forms += [scripted(each, *samples) for each in (whole, onnxrnn.freeze(whole))]
        assert all(hasattr(form, "blocks") for form in forms[-2:])
    for count in (1, 20):
        expected = looped(module, module, states, inputs_for(count))
        for form in forms:
            assert_near(form(*inputs_for(count)), expected)


class Streams(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, frame, state):
        return torch.vmap(self.module)(frame, state)


def test_mapped_modules_freeze_and_export():
    _, module, _, inputs_for = real_model("dtln_1")
    frames, state = inputs_for(3)
    inputs = frames, torch.randn(3, *state.shape)
    expected = [torch.stack(each) for each in zip(*map(module, *inputs), strict=True)]
    frozen, sample = onnxrnn.freeze(Streams(module)), [x.numpy() for x in inputs]
    assert "hidden_size=128" in str(frozen)
    programs = [exported(x, sample, decompose=IS_OLDEST_TORCH) for x in (frozen, Streams(module))]
    forms = [frozen, *programs]
    for form in forms + ([scripted(frozen, sample)] if HAS_TORCHSCRIPT else []):
        assert_near(form(*inputs), expected)


def test_a_batch_that_the_model_rules_out_points_to_vmap():
    with pytest.raises(ValueError, match=r"input_2.*got \[8, 1, 257\].*torch\.vmap"):
        real_model("dtln_1", input_shapes={"input_2": (8, 1, 257)})


@pytest.mark.slow
def test_memory_does_not_grow_with_the_recording():
    path, *_ = real_model("silero_vad")
    code = f"""
        import resource, torch, onnxrnn
        module = onnxrnn.convert({str(path)!r}, constants={{"sr": 16000}})
        whole, state = onnxrnn.over_time(module, {{"state": "stateN"}}), torch.zeros(2, 1, 128)
        frames = torch.rand(1, 1, 576).expand(30_000, 1, 576)  # at once, they would need 400 MB
        peaks = []
        for count in (2_000, 30_000):
            whole(frames[:count], state)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[1] - peaks[0] < 40_000, peaks
    """
    run_python("-c", textwrap.dedent(code))
