"""int8 weights in `prepack` and `freeze`."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import onnxrnn
from onnxrnn import _cli
from support.forms import exported, floats, parse, scripted
from support.marks import HAS_TORCHSCRIPT
from support.onnx_models import ort_session
from support.shared_data import shared_path

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
CALLS = [
    ("lstm", {}),
    ("lstm", {"direction": "bidirectional", "clip": 1.5, "input_forget": True, "P": True}),
    ("gru", {"direction": "reverse", "layout": 1}),
    ("gru", {"linear_before_reset": True}),
    ("rnn", {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
]


def weights_for(op, I, H, direction="forward", P=False, **_):
    torch.manual_seed(0)
    D, rows = 1 + (direction == "bidirectional"), GATES[op] * H
    shapes = {"W": (rows, I), "R": (rows, H), "B": (2 * rows,)} | ({"P": (3 * H,)} if P else {})
    return {name: (2 * torch.rand(D, *shape) - 1) / H**0.5 for name, shape in shapes.items()}


def packed(op, I, H, **attributes):
    return onnxrnn.prepack(
        op, **attributes | weights_for(op, I, H, **attributes), weights=torch.int8
    )


def error_of(result, truth):
    return ((result - truth).norm() / truth.norm()).item()


@pytest.mark.parametrize(("op", "attributes"), CALLS)
@pytest.mark.parametrize(("I", "H"), [(5, 7), (130, 150)])
def test_the_error_is_under_two_percent(op, attributes, I, H):
    x, lengths = torch.randn(20, 20, I, generator=torch.manual_seed(1)), torch.arange(20)
    wide = {name: each.double() for name, each in weights_for(op, I, H, **attributes).items()}
    expected = getattr(onnxrnn, op)(x.double(), sequence_lens=lengths, **attributes | wide)
    for result, truth in zip(packed(op, I, H, **attributes)(x, lengths), expected, strict=True):
        assert 1e-4 < error_of(result, truth) < 0.02


def test_a_step_equals_the_integer_model():
    weights, x = weights_for("rnn", 70, 33), torch.randn(1, 9, 70) + torch.arange(9)[:, None] / 3
    layer = onnxrnn.prepack("rnn", **weights, activations=["Affine"], weights=torch.int8)
    W, a = weights["W"][0].numpy(), x[0].numpy()
    w_scale = np.abs(W).max(1, keepdims=True) / np.float32(127)
    low, high = np.minimum(a.min(1, keepdims=True), 0), np.maximum(a.max(1, keepdims=True), 0)
    scale = high / np.float32(255) - low / np.float32(255)
    zero = np.rint(-low / scale)
    steps = np.minimum(np.rint(a / scale) + zero, 255) - zero
    sums = steps.astype(np.int64) @ np.rint(W / w_scale).astype(np.int64).T
    expected = sums * scale * w_scale.T + weights["B"].view(2, -1).sum(0).numpy()
    np.testing.assert_allclose(layer(x)[1][0], expected, rtol=0, atol=2e-6)


@settings(max_examples=40)
@given(st.sampled_from(CALLS), st.sampled_from([3, 20, 70, 300]), st.integers(1, 30), st.data())
def test_a_rows_bits_depend_on_nothing_else(call, H, batch, data):
    op, attributes = call[0], call[1] | {"direction": "forward", "layout": 0}
    layer = packed(op, I := data.draw(st.integers(1, 90)), H, **attributes)
    x = torch.randn(12, batch, I) * 10 ** torch.randn(batch, 1)
    row, cuts = data.draw(st.integers(0, batch - 1)), data.draw(st.sets(st.integers(1, 11)))
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(data.draw(st.integers(2, 5)))
        whole, *last = layer(x)
        torch.set_num_threads(1)
        pieces, states = [], ()
        for piece in x[:, row : row + 1].tensor_split(sorted(cuts)):
            y, *states = layer(piece, None, *states)
            pieces.append(y)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(torch.cat(pieces)[:, :, 0], whole[:, :, row])
    assert all(torch.equal(a[:, 0], b[:, row]) for a, b in zip(states, last, strict=True))


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_zeros_are_exact_and_a_bad_value_spoils_only_its_sequence(op, value):
    layer, x = packed(op, 9, 20), torch.randn(4, 3, 9)
    x[:, 0] = 0
    clean = layer(x)[0]
    torch.testing.assert_close(
        clean[0, :, 0], getattr(onnxrnn, op)(x, **weights_for(op, 9, 20))[0][0, :, 0]
    )
    x[2, 1, 8] = value
    spoiled = layer(x)[0]
    assert spoiled[2:, :, 1].isnan().all()
    spoiled[2:, :, 1] = clean[2:, :, 1]
    assert torch.equal(spoiled, clean)


def test_refusals():
    W, R = torch.ones(1, 1, 2**16 + 1), torch.ones(1, 1, 1)
    with pytest.raises(RuntimeError, match="at most 65536 with these weights, got 65537"):
        onnxrnn.prepack("rnn", W, R, weights=torch.int8)
    with pytest.raises(RuntimeError, match="must be finite, got inf"):
        onnxrnn.prepack("rnn", R / 0, R, weights=torch.int8)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 256, proj_size=128), nn.Linear(128, 200)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_frozen_model_is_small_and_near_in_every_form():
    torch.manual_seed(0)
    model, samples = Tagger(), ([floats(5, 2, 64)], [floats(7, 3, 64)])
    frozen, x = onnxrnn.freeze(model, weights=torch.int8), torch.tensor(samples[1][0])
    sizes = [sum(each.nbytes for each in m.state_dict().values()) for m in (frozen, model)]
    assert sizes[0] < 0.3 * sizes[1]
    assert error_of(frozen(x), model(x)) < 0.02
    assert torch.equal(frozen(x[:, 1:2]), frozen(x)[:, 1:2])
    for make in [exported] + [scripted] * HAS_TORCHSCRIPT:
        assert torch.equal(make(frozen, *samples)(x), frozen(x))


def test_silero_finds_the_same_speech():
    path = shared_path("models", "silero_vad.onnx")
    vad = onnxrnn.freeze(onnxrnn.convert(path, constants={"sr": 16000}), weights=torch.int8)
    audio = soundfile.read(shared_path("models", "speech_16k.wav"), dtype="float32")[0]
    session, ours, theirs = ort_session(path), [], []
    state, their_state = torch.zeros(2, 1, 128), np.zeros((2, 1, 128), np.float32)
    for frame in torch.tensor(np.pad(audio, (64, 0)))[None].unfold(1, 576, 512).unbind(1):
        probability, state = vad(frame, state)
        feeds = {"input": frame.numpy(), "state": their_state, "sr": np.array(16000)}
        expected, their_state = session.run(None, feeds)
        ours.append(probability.item())
        theirs.append(expected.item())
    assert np.array_equal(np.greater(ours, 0.5), np.greater(theirs, 0.5))
    assert 1e-4 < np.abs(np.subtract(ours, theirs)).max() < 0.1


def test_the_command(tmp_path, capsys):
    path, output = str(shared_path("models", "dtln_1.onnx")), tmp_path / "out.pt2"
    assert _cli.main(["convert", path, "-o", str(output), "--freeze", "int8"]) == 0
    assert "of the norm" in capsys.readouterr().out
    assert output.stat().st_size < 0.4 * shared_path("models", "dtln_1.onnx").stat().st_size


def test_the_command_warns_of_a_large_error_on_made_up_inputs(tmp_path, capsys):
    W = floats(128, 128)
    W[0] = 1e4  # beside which the others round to 0, although it meets only zeros
    text = "(float[1, 128] x) => (float[1, 128] y) { kept = Mul(x, keep) y = MatMul(kept, W) }"
    onnx.save(parse(text, W=W, keep=(W[:, 0] < 2).astype(W.dtype)), path := tmp_path / "in.onnx")
    assert (
        _cli.main(["convert", str(path), "-o", str(tmp_path / "out.pt2"), "--freeze", "int8"]) == 0
    )
    assert "In int8, y is off by" in capsys.readouterr().out
