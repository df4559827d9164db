"""Loop and Scan on `scan`'s operator, and the proofs behind their rewrite, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnx_ir
import pytest
import torch

import onnxrnn
from onnxrnn._scan import probing
from support.comparison import assert_same, float_leaves, gradients_of
from support.forms import assert_agrees, expected_outputs, floats, listed, parse, scripted, tensors
from support.marks import needs_torchscript


def calls_of(name, module, arrays):
    with torch.profiler.profile() as profile:
        module(*tensors(arrays))
    return sum(event.name == name for event in profile.events())


# Like tf2onnx's, it counts by itself and carries its weights.
COUNTED = """(float[T, N, 3] x, float[M, 4] first) => (ys, last) {
    sizes = Shape(x) steps = Gather(sizes, zero) starts = Less(zero, steps)
    last, end, kept, ys = Loop<body = step(int64 i, bool go, float[?, 4] h, int64 t, float[4, 4] r)
        => (bool on, float[?, 4] new, int64 next, float[4, 4] same, float[?, 4] y) {
        next = Add(t, one) on = Less(next, steps) item = Gather(x, t) same = Identity(r)
        p = MatMul(item, W) q = MatMul(h, r) s = Add(p, q) new = Sin(s) y = Mul(new, p)
    }>("", starts, first, zero, R) }"""


def counted():
    return parse(COUNTED, zero=0, one=1, W=floats(3, 4), R=floats(4, 4) / 2)


@pytest.mark.parametrize("first", [2, 1], ids=["whole", "broadcast"])
def test_a_loop_is_one_operator_for_any_length(first, monkeypatch):
    model, arrays = counted(), [floats(40, 2, 3), floats(first, 4)]
    for module in (onnxrnn.convert(model), onnxrnn.freeze(onnxrnn.convert(model))):
        assert_agrees(model, module, arrays)
        assert calls_of("aten::sin", module, arrays) == (first == 1)
        with monkeypatch.context() as patch:
            patch.setattr(probing, "Plan", None)
            assert_agrees(model, module, *([floats(n, 2, 3), arrays[1]] for n in (2, 7, 300)))


def test_it_trains_as_the_python_loop_does():
    module, found = onnxrnn.convert(counted(), trainable=True), []
    leaves = [*(x.requires_grad_() for x in tensors([floats(9, 2, 3), floats(2, 4)]))]
    seen = []
    for _ in range(2):
        results = float_leaves(module(*leaves))
        found.append(results + gradients_of(results, [*leaves, *module.parameters()]))
        next(module.children()).body.register_forward_hook(lambda *_: seen.append(0))
    assert_same(*found)
    assert len(seen) == 9


def test_sizes_that_never_recur_stop_being_planned(monkeypatch):
    module = onnxrnn.convert(model := counted())
    samples = [[floats(6, n, 3), floats(n, 4)] for n in range(11, 20)]
    assert_agrees(model, module, *samples[:4])
    with monkeypatch.context() as patch:
        patch.setattr(probing, "Plan", None)
        assert_agrees(model, module, *samples[4:])
    assert calls_of("onnxrnn::_run_loop", module, samples[-1]) == 1


STOPPING = """(float[8] x, float limit) => (total, all) {{
    total, all = Loop<body = step(int64 i, bool go, float[] sum)
        => (bool on, float[] new, float[] y) {{
        {piece} size = ReduceSum<keepdims = 0>(piece) new = Add(sum, size) on = Less(new, limit)
        y = Sin(new) }}>({most}, yes, none) }}"""
_SLICED = """at = Mod(i, seven) start = Unsqueeze(at, axes) end = Add(start, {})
    piece = Slice(x, start, end)"""
PIECES = {
    "plain": "piece = Abs(x)",
    "moving slice": _SLICED.format("two"),
    "slice that shrinks": _SLICED.format("four"),
    "branch": """late = Greater(i, four) piece = If(late) <
        then_branch = a() => (float[8] up) { up = Add(x, x) },
        else_branch = b() => (float[8] same) { same = Mul(x, x) }>""",
    "branch of another shape": """late = Greater(i, four) piece = If(late) <
        then_branch = a() => (float[] up) { up = Add(limit, none) },
        else_branch = b() => (float[] same) { same = Mul(x, x) }>""",
}


def stopping(piece, most='""'):
    numbers = {"two": 2, "four": 4, "seven": 7, "many": 50, "axes": [0], "yes": True}
    return parse(STOPPING.format(piece=PIECES[piece], most=most), none=np.float32(0), **numbers)


@pytest.mark.parametrize("piece", PIECES)
@pytest.mark.parametrize("most", ['""', "many"], ids=["endless", "bounded"])
def test_a_loop_that_stops_on_its_data(piece, most):
    module = onnxrnn.convert(model := stopping(piece, most))
    samples = [
        [np.arange(1, 9, dtype="f") / 8, np.array(limit, "f")] for limit in (0, 5, 10, 90, 6000)
    ]
    assert_agrees(model, module, *samples[: 4 + (piece == "plain")])
    if piece in ("plain", "moving slice", "branch"):
        assert calls_of("aten::sin", module, samples[3]) <= 2


REPEATING = """(float[3] x, int64[?] sizes, int64 growth) => (last, all) {{
    last, all = Loop<body = step(int64 i, bool go, float[3] h)
        => (bool on, float[3] new, float y) {{
        late = Div(i, five) extra = Mul(late, growth) own = Add(sizes, extra)
        many = {}(h, own) y = ReduceSum<keepdims = 0>(many) s = Add(h, y) new = Sin(s)
        on = Identity(go) }}>(steps, yes, x) }}"""


@pytest.mark.parametrize("operator", ["Expand", "Tile"])
def test_a_repeat_by_sizes_that_are_data(operator):
    model = parse(REPEATING.format(operator), five=5, steps=8, yes=True)
    module, rest = onnxrnn.convert(model), [1] * (operator == "Expand")
    x, none = floats(3) / 9, np.array(0)
    assert_agrees(model, module, [x, np.array([2, *rest]), none])
    assert calls_of("aten::sin", module, [x, np.array([2, *rest]), none]) == 0
    assert_agrees(model, module, [x, np.array([1, *rest]), none])
    if operator == "Tile":  # Expand's last size must stay 1
        assert_agrees(model, onnxrnn.convert(model), [x, np.array([1]), np.array(1)])


def test_a_loop_that_stops_has_gradients():
    x = torch.ones(8, requires_grad=True)
    total, _ = onnxrnn.convert(stopping("plain"))(x, torch.tensor(50.0))
    assert torch.autograd.grad(total, x)[0].tolist() == [7] * 8


CELL = """(float[T, N, 3] x, bool[T, N, 1] flags, float[{rows}, 4] h0, float[N, 4] y0)
    => (h, last, ys) {{
    sizes = Shape(x) steps = Gather(sizes, zero)
    h, last, ys = Loop<body = step(int64 i, bool go, float[?, 4] a, float[N, 4] shown)
        => (bool on, float[?, 4] next, float[N, 4] y, float[N, 4] out) {{
        on = Identity(go) item = Gather(x, i) flag = Gather(flags, i) real = {real}
        old = {old} p = MatMul(item, W) q = MatMul(old, R) sum = Add(p, q) scaled = {scaled}
        new = Tanh(scaled) next = {next} y = {y} out = Identity(y) }}>(steps, , h0, y0) }}"""
USUAL = {"rows": "N", "real": "Identity(flag)", "old": "Identity(a)", "scaled": "Mul(sum, half)"}
USUAL |= {"next": "Where(real, new, a)", "y": "Where(real, new, shown)"}
RESET = {"old": "Where(real, a, none)", "next": "Identity(new)", "y": "Identity(new)"}


def cell(**changes):
    numbers = {"zero": 0, "axes": [0], "half": np.float32(0.5), "none": np.float32(0), "two": 2}
    weights = {"W": floats(3, 4), "R": floats(4, 4), "row": floats(4), "narrow": floats(1)}
    return parse(CELL.format(**USUAL | changes), counts=[1, 3, 5, 7], **numbers, **weights)


def samples_for_cell(rows="N"):
    for batch, share in itertools.product((1, 4), (-1, 0, 1)):  # every step is real, some, or none
        flags = floats(7, batch, 1) > share
        yield [
            floats(7, batch, 3),
            flags,
            floats(batch if rows == "N" else 1, 4),
            floats(batch, 4, seed=1),
        ]


@pytest.mark.parametrize(
    ("changes", "is_proved"),
    [
        ({}, True),
        ({"real": "Not(flag)"}, True),
        ({"rows": "M"}, True),
        ({"y": "Where(real, new, none)"}, True),
        ({"y": "Where(real, new, row)"}, True),
        ({"y": "Where(real, new, y0)"}, True),
        (RESET, True),
        (RESET | {"old": "Where(real, a, h0)"}, False),
        ({"next": "Where(real, new, shown)"}, False),
        ({"y": "Where(real, new, p)"}, False),
        ({"scaled": "Add(sum, narrow)"}, False),
        ({"real": "Greater(any, half) any = ReduceMax(n) n = Cast<to = 1>(flag)"}, False),
        ({"scaled": "Add(sum, bias) whole = Div(counts, two) bias = Cast<to = 1>(whole)"}, True),
        ({"scaled": "Cast<to = 1>(whole) whole = Cast<to = 7>(sum)"}, False),
    ],
)
def test_a_rewrite_needs_a_proof(changes, is_proved):
    (unordered := onnx_ir.from_proto(cell(**changes))).graph.sort()
    model = onnx_ir.to_proto(unordered)
    module = onnxrnn.convert(model)
    assert ("onnxrnn.rnn" in module.code) == is_proved
    assert_agrees(model, module, *samples_for_cell(changes.get("rows", "N")))


def test_a_scalar_of_the_state_dict_takes_effect():
    module, other = onnxrnn.convert(cell()), cell()
    next(x for x in other.graph.initializer if x.name == "half").raw_data = np.float32(3).tobytes()
    frozen = onnxrnn.freeze(module)
    module.load_state_dict(module.state_dict())
    assert "onnxrnn.rnn" in module.code
    module.load_state_dict(onnxrnn.convert(other).state_dict())
    assert_agrees(other, module, *samples_for_cell())
    with pytest.raises(RuntimeError, match="changes 'half_2'"):
        frozen.load_state_dict(frozen.state_dict() | {"half_2": torch.tensor(3.0)})


def _layer(n, source):
    return f"""last{n}, y{n} = Scan<num_scan_inputs = 1, body = f(float[1, 4] h, float[1, 4] item)
        => (float[1, 4] new, float[1, 4] y) {{ p = MatMul(item, W) q = MatMul(h, R) s = Add(p, q)
        new = Tanh(s) y = Identity(new) }}>(first, {source})"""


def test_each_scan_of_a_stack_is_one_call():
    text = f"(float[9, 1, 4] x, float[1, 4] first) => (y2) {{ {_layer(1, 'x')} {_layer(2, 'y1')} }}"
    model = parse(text, W=floats(4, 4), R=floats(4, 4, seed=1))
    module, arrays = onnxrnn.convert(model), [floats(9, 1, 4), floats(1, 4)]
    assert module.code.count("onnxrnn.rnn") == 2
    frozen = onnxrnn.freeze(module)
    assert "self._loop_1(" in frozen.code  # as in version 0.2.0, whose state dicts must fit
    for each in (module, frozen):
        assert_agrees(model, each, arrays)


@pytest.mark.parametrize("cast", [2, 9], ids=["uint8", "bool"])
def test_a_cast_that_changes_the_counter(cast):
    model = parse(
        f"""(float[1] x) => (y) {{
        y = Loop(most, yes, x) <body = b(int64 i, bool c, float[1] s) => (bool on, float[1] new) {{
            narrow = Cast<to = {cast}>(i) wide = Cast<to = 7>(narrow) on = Less(wide, limit)
            new = Add(s, x) }}> }}""",
        most=300,
        yes=True,
        limit=256,
    )
    assert_agrees(model, onnxrnn.convert(model), [np.ones(1, "f")])


def test_no_steps_give_the_declared_shape():
    model = parse(
        """(float[4, 3] x, int64 steps) => (all) {
        last, all = Loop(steps, , x) <body = b(int64 i, bool c, float[4, 3] s)
            => (bool on, float[4, 3] new, float[4, 3] y) { on = Identity(c) new = Add(s, s)
            y = Mul(s, s) }> }"""
    )
    assert_agrees(model, onnxrnn.convert(model), *([floats(4, 3), np.array(n)] for n in (0, 2)))


SUM = """(float[3] h, float[A, 3] a, float[B, 3] b) => (y) {{
    y = Scan(h, a, b) <num_scan_inputs = 2, body = f(float[3] s, float[3] u, float[3] v{more})
        => (float[3] new) {{ t = Mul(u, v) w = Mul(t, weight) new = Add(s, w) }}> }}"""


@pytest.mark.parametrize("lengths", [(4, 6), (6, 4), (0, 1)])
def test_unequal_lengths_are_refused(lengths):
    module = onnxrnn.convert(parse(SUM.format(more=""), weight=floats(3)))
    with pytest.raises(ValueError, match="one length, got {} and {}".format(*lengths)):
        module(torch.zeros(3), *(torch.ones(n, 3) for n in lengths))


def test_an_old_body_lists_its_weights():
    model = parse(SUM.format(more=", float[3] weight"), 9)
    model.ir_version = 3
    body = onnx.helper.get_node_attr_value(model.graph.node[0], "body")
    body.initializer.append(onnx.numpy_helper.from_array(floats(3), "weight"))
    assert_agrees(model, onnxrnn.convert(model), [floats(3), floats(5, 3), floats(5, 3, seed=1)])


@needs_torchscript
def test_a_placeholder_among_the_carried_values_compiles():
    model = parse(
        """(float[2, 3] x) => (y) {
        unused, y = Loop<body = step(int64 n, bool go, float[] scratch, float[2, 3] total)
            => (bool on, float[] written, float[2, 3] new) {
            sizes = Shape(total) wide = Expand(row, sizes) ones = Div(sizes, sizes)
            written = Tile(wide, ones) new = Add(total, written)
            all = ReduceSum<keepdims = 0>(new) on = Less(all, limit) }>(most, yes, none, x) }""",
        most=20,
        yes=True,
        none=np.float32(0),
        row=np.float32([1, 2, 3]),
        limit=np.float32(99),
    )
    module, arrays = onnxrnn.convert(model), [floats(2, 3)]
    for form in (module, scripted(module, arrays)):
        assert_same(listed(form(*tensors(arrays))), list(expected_outputs(model, arrays)))
