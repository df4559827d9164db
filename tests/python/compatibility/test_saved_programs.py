"""Step programs that a release has saved, in each of their forms, still give their results."""

import pytest
import torch

import onnxrnn
from compatibility.saved_modules import SAVED
from compatibility.saved_programs import Everything
from onnxrnn._program import code, format
from support.comparison import assert_same
from support.marks import needs_torchscript

FOLDERS = sorted(SAVED.glob("*/fused"))


def from_state_dict(path):
    inputs, _ = torch.load(path.with_name("streams.pth"))
    fused = onnxrnn.fuse(Everything(), [x[0] for x in inputs])
    fused.load_state_dict(torch.load(path))
    return fused


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("model.onnxrnn", onnxrnn.load),
        ("fused.pth", lambda path: torch.load(path, weights_only=False)),
        ("fused_state.pth", from_state_dict),
        pytest.param("fused.pt", onnxrnn.load, marks=needs_torchscript),
        pytest.param("fused.pt2", onnxrnn.load, marks=pytest.mark.slow),
    ],
)
def test_a_saved_program(name, load, folder):
    (inputs, results), module = torch.load(folder / "streams.pth"), load(folder / name)
    for stream in range(len(inputs[0])):
        assert_same(module(*(x[stream] for x in inputs)), [y[stream] for y in results])


def test_the_newest_sample_has_every_instruction():
    notes = format.read_notes(onnxrnn.load(FOLDERS[-1] / "model.onnxrnn").packed)
    assert notes["instructions"].keys() == set(code.INSTRUCTIONS)
