"""Loops over a cell become one call. scripts/make_keras_models.py wrote the files in keras/."""

from pathlib import Path

import numpy as np
import pytest
import torch

import onnxrnn
from onnxrnn.models import _convert
from support.comparison import assert_same, float_leaves, gradients_of
from support.forms import assert_agrees, exported, floats, parse, scripted, tensors
from support.marks import HAS_TORCHSCRIPT

FILES = sorted(Path(__file__).with_name("keras").glob("*.onnx"))
assert FILES


def sample_for(path, batch, steps):
    x = floats(batch, 7 if path.stem.endswith(("gru_mask", "last")) else steps, 10)
    x[x[..., 0] < -0.3] = 0  # masked steps
    x[-1, :2] = 0
    return [x]


def as_a_loop(model, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_convert, "simplify_loops", lambda module: None)
        return onnxrnn.convert(model, **options)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
@pytest.mark.quick("k2_gru_[bm]*", "k2_lstm_hard", "k3_lstm_[bm]*", "k3_rnn_mask")
def test_values_gradients_and_state_dicts(path):
    arrays = sample_for(path, 3, 9)
    for trainable in (False, True):
        fused, loop = (make(path, trainable=trainable) for make in (onnxrnn.convert, as_a_loop))
        assert "onnxrnn." in fused.code
        assert not list(fused.children())
        assert_agrees(path, fused, arrays)
        state = {key: x * 0.5 if x.dim() > 0 else x for key, x in loop.state_dict().items()}
        found = []
        for module in (fused, loop):
            module.load_state_dict(state)
            results = float_leaves(module(*tensors(arrays)))
            found.append(
                results + (gradients_of(results, list(module.parameters())) if trainable else [])
            )
        assert_same(*found)


@pytest.mark.parametrize("name", ["k2_lstm_bi", "k3_lstm_last", "k3_gru_plain"])
@pytest.mark.quick("k3_gru_plain")
def test_other_forms(name):
    path = FILES[0].with_stem(name)
    module, samples = (
        onnxrnn.convert(path),
        [sample_for(path, *n) for n in ((3, 9), (2, 4), (1, 1))],
    )
    forms = [exported(module, *samples), onnxrnn.freeze(module)]
    assert "onnxrnn." not in forms[1].code.replace("onnxrnn.models", "")
    for form in forms + ([scripted(module, *samples)] if HAS_TORCHSCRIPT else []):
        assert_agrees(path, form, *samples)


LOOP = """(float[T, N, 3] x, bool[T, N, 1] flags, float[N, 4] h0, float[N, 4] c0) => (ys, h, c, end) {{
    sizes = Shape(x) steps = Gather(sizes, zero) {limit} starts = Less(zero, T)
    h, c, end, ys = Loop<body = step(int64 i, bool go, float[N, 4] a, float[N, 4] b, int64 t)
        => (bool on, float[N, 4] a1, float[N, 4] b1, int64 t1, float[N, 4] y) {{
        t1 = Add(t, one) on = Less(t1, T) item = Gather(x, {index}) flag = Gather(flags, t)
        p = MatMul(item, W) q = MatMul(a, R) s = Add(q, p) g0, g1, g2, g3 = Split<axis = 1, num_outputs = 4>(s)
        fresh = Tanh(g0) o = Sigmoid(g1) in = Sigmoid(g2) {bias} f = {forget}(sum)
        kept = Mul(b, f) added = Mul(fresh, in) cell = Add(added, kept) squashed = Tanh(cell)
        new = Mul(squashed, o) {ending} }}>("", starts, h0, c0, zero) }}"""  # noqa: E501
MASKED = "a1 = Where(flag, a, new) b1 = Where(flag, b, cell) y = Where(flag, h0, new)"


@pytest.mark.parametrize(
    ("changes", "fuses"),
    [
        ({}, True),
        ({"ending": "a1 = Identity(new) b1 = Identity(cell) y = Identity(new)"}, True),
        ({"ending": MASKED.replace("Where(flag, b, cell)", "Identity(cell)")}, False),
        ({"ending": MASKED.replace("h0, new", "h0, cell")}, False),
        ({"ending": "big = Min(new, six) " + MASKED.replace("h0, new", "h0, big")}, False),
        ({"ending": "big = Min(b, six) " + MASKED.replace("b, cell", "big, cell")}, False),
        ({"bias": "size = Cast<to = 1>(T) sum = Div(g3, size)"}, False),
        ({"limit": "T = Sub(steps, four)"}, True),
        ({"forget": "Tanh"}, False),
        ({"index": "zero"}, False),
    ],
)
@pytest.mark.parametrize("form", ["eager", "exported"])
@pytest.mark.quick("eager-*")
def test_another_gate_order_and_near_misses(changes, fuses, form):
    usual = {"bias": "sum = Add(g3, unit)", "limit": "T = Identity(steps)"}
    text = LOOP.format(**{"index": "t", "forget": "Sigmoid", "ending": MASKED} | usual | changes)
    numbers = {"zero": 0, "one": 1, "four": 4, "unit": np.float32(1), "six": np.float32(6)}
    model = parse(text, W=floats(3, 16), R=floats(4, 16), **numbers)
    module = onnxrnn.convert(model)
    assert (not list(module.children())) == fuses
    samples = [
        [floats(T, N, 3), floats(T, N, 1) > 0, floats(N, 4), floats(N, 4, seed=1)]
        for T, N in ((8, 3), (6, 2))
    ]
    # As the loop only counts, it exports too.
    assert_agrees(model, exported(module, *samples) if form == "exported" else module, *samples)
    h0 = torch.rand(2, 4)
    assert torch.equal(module(torch.rand(0, 2, 3), torch.rand(0, 2, 1) > 0, h0, h0)[1], h0)


@pytest.mark.parametrize("kind", ["resets", "mask"])
@pytest.mark.slow
def test_constant_flags_keep_their_role_through_onnx(kind, tmp_path):
    class Late(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = onnxrnn.nn.LSTM(3, 4)
            self.register_buffer("flags", (torch.arange(24).view(12, 2) == 17) ^ (kind == "mask"))

        def forward(self, x):
            return self.layer(x, **{kind: self.flags})[0]

    model, x = Late(), torch.rand(12, 2, 3)
    onnxrnn.to_onnx(model, (x,), tmp_path / "late.onnx")
    assert_same(onnxrnn.convert(tmp_path / "late.onnx")(x), model(x))
