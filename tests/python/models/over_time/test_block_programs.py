"""`over_time` in inference, where blocks of frames are programs, and on odd states."""

import pytest
import torch
from frame_loops import assert_near, looped, real_model

import onnxrnn
from onnxrnn.models._over_time import delays, plans
from support.forms import floats, parse

STATES = {"s": "new"}


def converted(body, ports="(float[N, 4] x, float[N, 4] s)", **options):
    numbers = {"zero": [0], "one": [1], "pads": [1, 0, -1, 0], "back": [-1], "far": [-99]}
    model = parse(f"{ports} => (y, new) {{ {body} }}", W=floats(4, 4), flat=[4, -1], **numbers)
    return onnxrnn.convert(model, **options)


def assert_equals_loop(whole, module, *inputs):
    assert_near(whole(*inputs), looped(module, module, STATES, inputs))


CELL = "p = MatMul(s, W) sum = Add(p, x) new = Tanh(sum) "


def names_run_by(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events()]


@pytest.mark.parametrize("trains", [False, True])
def test_a_cell_that_is_spelled_out_leaves_no_loop_in_python(trains):
    module = converted(CELL + "y = Neg(new)", trainable=trains)
    whole, inputs = onnxrnn.over_time(module, STATES), (torch.randn(50, 1, 4), torch.randn(1, 4))
    assert_equals_loop(whole, module, *inputs)
    names = names_run_by(lambda: whole(*inputs))
    assert "aten::tanh" not in names
    assert ("aten::neg" in names) == trains


@pytest.mark.parametrize("frames", [5, 24, 37])
def test_a_product_stays_out_of_the_cycle_that_its_bias_is_in(frames):
    module = converted("sum = Gemm(x, W, s) new = Tanh(sum) y = Neg(new)")
    whole = onnxrnn.over_time(module, STATES)
    assert_equals_loop(whole, module, torch.randn(frames, 1, 4), torch.randn(1, 4))
    assert "a loop over 2 of the calls (add, tanh)" in repr(whole)


def test_weights_that_change_without_a_trace_count():
    module = converted(CELL + "y = Neg(new)")
    whole, inputs = onnxrnn.over_time(module, STATES), (torch.randn(20, 1, 4), torch.randn(1, 4))
    for call in range(9):
        assert_equals_loop(whole, module, *inputs)
        module.W.data.mul_(0.9 if call in (0, 3) else 1)
    assert "onnxrnn::_run_program" in names_run_by(lambda: whole(*inputs))


@pytest.mark.parametrize("freezes", [False, True])
def test_one_plan_serves_any_batch(freezes, monkeypatch):
    _, module, states, _ = real_model("silero_vad")
    whole = onnxrnn.over_time(onnxrnn.freeze(module) if freezes else module, states)
    for batch in (1, 2, 5):
        inputs = 0.1 * torch.randn(18, batch, 576), 0.1 * torch.randn(2, batch, 128)
        assert_near(whole(*inputs), looped(module, module, states, inputs))
        monkeypatch.setattr(plans, "Planner", None)


@pytest.mark.parametrize(
    "mixing",
    [
        "y = Softmax<axis = 0>(new)",
        "mean = ReduceMean(new, zero) y = Sub(new, mean)",
        "y = Pad(new, pads)",
        "y = Slice(new, back, far, zero, back)",
        "y = CumSum(new, axis) axis = Squeeze(zero)",
        "r = Reshape(new, flat) y = Transpose(r)",
        "y = Concat<axis = 0>(new, x)",
        "n = Shape<end = 1>(x) f = Cast<to = 1>(n) y = Div(new, f)",
        "n = Shape(x) m = ConstantOfShape(n) c = Cos(m) k = ReduceSum(c, zero) y = Mul(new, k)",
        "t = Transpose(new) g = MatMul(new, t) y = MatMul(g, x)",
    ],
)
def test_streams_that_mix_get_a_plan_of_their_own(mixing):
    module = converted(CELL + mixing)
    whole = onnxrnn.over_time(module, STATES)
    for batch in (1, 3, 4):
        assert_equals_loop(whole, module, torch.randn(5, batch, 4), torch.randn(batch, 4))


@pytest.mark.parametrize("frames", [1, 2, 20])
def test_a_first_state_that_the_model_broadcasts(frames):
    module = converted("new = Add(s, x) y = Neg(new)", "(float[2, 4] x, float[A, B] s)")
    assert_equals_loop(
        onnxrnn.over_time(module, STATES), module, torch.randn(frames, 2, 4), torch.ones(1, 1)
    )


def test_a_state_that_indexes_itself():
    module = converted("y = Gather(s, s) new = Identity(x)", "(int64[3] x, int64[3] s)")
    frames = torch.tensor([[2, 0, 1], [1, 1, 0], [0, 2, 2]])
    assert_equals_loop(onnxrnn.over_time(module, STATES), module, frames, torch.tensor([1, 2, 0]))


def test_no_streams():
    whole = onnxrnn.over_time(converted("new = Identity(x) y = Add(x, s)"), STATES)
    y, state = torch.vmap(whole)(torch.ones(0, 5, 1, 4), torch.ones(0, 1, 4))
    assert (y.shape, state.shape) == ((0, 5, 1, 4), (0, 1, 4))


def test_a_deep_narrow_line_beside_a_shallow_wide_one(monkeypatch):
    def noting_sizes(*arguments):
        sizes.append((result := lines(*arguments))[0].size)
        return result

    sizes, lines = [], delays._lines
    monkeypatch.setattr(delays, "_lines", noting_sizes)
    text = """(float[64] x, float[164] s) => (y, new) { older = Slice(s, one, depth)
        newest = Slice(x, zero, one) new = Concat<axis = 0>(older, newest, x) y = Sin(s) }"""
    module = onnxrnn.convert(parse(text, zero=[0], one=[1], depth=[100]))
    assert_equals_loop(
        onnxrnn.over_time(module, STATES), module, torch.randn(130, 64), torch.randn(164)
    )
    assert max(sizes) <= 2 * 164


def test_integers_that_change_without_a_trace_count():
    text = "(int64[2] x, int64[2] s) => (y, new) { new = Add(s, x) y = Mul(new, K) }"
    module = onnxrnn.convert(parse(text, K=[2, 3]))
    whole, ones = onnxrnn.over_time(module, STATES), torch.ones(3, 2, dtype=torch.int64)
    for expected in ([8, 12], [12, 16]):
        assert whole(ones, ones[0])[0][-1].tolist() == expected
        module.K.data.add_(1)
