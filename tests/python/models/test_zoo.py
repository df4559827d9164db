"""Every float model of the zoo: from the command line, back to ONNX, and in training."""

import pytest
import torch

import onnxrnn
from onnxrnn import _cli
from support.forms import back_in_onnx, listed, tensors
from support.marks import needs_torchscript, skip_if_export_restricts_pooling
from support.onnx_models import ort_session
from support.shared_data import zoo_entry

NAMES = ["beatnet", "bsrnn_xxt", "dfn3_enc", "fastenhancer_t", "nakdimon", "pyannote_seg3"]
NAMES += ["ulunas", "unity_hallway"]
SAMPLED = "discrete_actions"


def samples_of(name):
    path, runs = zoo_entry(name)
    session = ort_session(path)
    return path, session, [[run[port.name] for port in session.get_inputs()] for run in runs]


def check(name, module):
    _, session, samples = samples_of(name)
    for arrays in samples:
        feeds = {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)}
        expected, results = tensors(session.run(None, feeds)), listed(module(*tensors(arrays)))
        for port, ours, theirs in zip(session.get_outputs(), results, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            if port.name != SAMPLED:
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def written_by_the_command(name, output, capsys):
    assert _cli.main(["convert", str(zoo_entry(name)[0]), "-o", str(output)]) == 0
    assert "agrees with ONNX Runtime" in capsys.readouterr().out
    return output


@needs_torchscript
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(
    "beatnet", "dfn3_enc", "fastenhancer_t", "pyannote_seg3", "unity_hallway", "bsrnn_xxt"
)
@pytest.mark.quick("beatnet", "pyannote_seg3", "unity_hallway")
def test_torchscript(name, tmp_path, capsys):
    check(name, torch.jit.load(written_by_the_command(name, tmp_path / "out.pt", capsys)))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick("unity_hallway")
def test_export(name, tmp_path, capsys):
    if name == "pyannote_seg3":
        skip_if_export_restricts_pooling()
    path = written_by_the_command(name, tmp_path / "out.pt2", capsys)
    check(name, torch.export.load(path).module())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_goes_back_to_onnx(name):
    path, _, samples = samples_of(name)
    check(name, back_in_onnx(onnxrnn.convert(path), *samples))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick("beatnet", "dfn3_enc")
def test_trains(name):
    path, _, samples = samples_of(name)
    module, inputs = onnxrnn.convert(path, trainable=True), tensors(samples[-1])
    check(name, module)
    optimizer, losses = torch.optim.Adam(module.parameters(), lr=1e-5), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = sum(y.square().mean() for y in listed(module(*inputs)) if y.requires_grad)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert all(parameter.isfinite().all() for parameter in module.parameters())
