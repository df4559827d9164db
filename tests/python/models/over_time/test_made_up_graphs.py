"""`over_time` on small graphs, against the plain loop."""

import random
import re

import numpy as np
import pytest
import torch
from frame_loops import assert_near, looped

import onnxrnn
from support.comparison import gradients_of
from support.forms import exported, floats, parse, scripted
from support.marks import HAS_TORCHSCRIPT

WIDTH = 4


class RandomGraph:
    """Layers on rows of WIDTH values. Their states lie in a random order in one or two tensors."""

    def __init__(self, seed):
        self.random, self.seed = random.Random(seed), seed
        self.lines, self.constants, self.rows = [], {"first": [0], "second": [1]}, ["x"]
        kinds = [self.delay, self.delay, self.recurrent, self.cycle, self.held, self.mixed]
        layers = [self.random.choice(kinds) for _ in range(self.random.randint(1, 5))]
        self.free, self.next = [[], []], [{}, {}]
        for own in self.free:
            own += self.random.sample(range(20), 20) if self.random.random() < 0.5 else range(20)
        self.late = self.take_state(1) if self.random.random() < 0.3 else None
        if self.late:  # feeds the last row back to the first layer
            self.rows.append(self.node("Add", "x", self.late[0]))
        for layer in layers:
            self.rows.append(layer(self.random.choice(self.rows[-2:])))
        if self.late:
            self.late[1](self.rows[-1])

    def node(self, op, *inputs, outputs=1):
        names = [f"v{len(self.lines)}_{i}" for i in range(outputs)]
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weights(self, *shape):
        return self.constant(0.5 * floats(*shape, seed=len(self.constants) + self.seed))

    def take_state(self, count):
        """Some rows of a state, and a function that sets their next value."""
        which = self.random.randrange(2)
        places = [self.free[which].pop(0) for _ in range(count)]

        def store(value):
            for row, place in enumerate(places):
                self.next[which][place] = self.node("Gather", value, self.constant([row]))

        return self.node("Gather", f"s{which}", self.constant(places)), store

    def delay(self, row):
        count = self.random.randint(1, 3)
        past, store = self.take_state(count)
        window = self.node("Concat<axis = 0>", past, row)
        store(self.node("Slice", window, "second", self.constant([count + 1])))
        if self.random.random() < 0.3:
            return self.node("Slice", window, "first", "second")
        return self.node("Tanh", self.node("MatMul", self.weights(1, count + 1), window))

    def recurrent(self, row):
        op, gates = self.random.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
        states = [self.take_state(1) for _ in range(1 + (op == "LSTM"))]
        steps = self.node(
            "Concat<axis = 0>", *self.random.choices(self.rows, k=self.random.randint(0, 1)), row
        )
        direction = self.random.choice(["forward"] * 4 + ["reverse"])
        _, *finals = self.node(
            f'{op}<hidden_size = {WIDTH}, direction = "{direction}">',
            self.node("Unsqueeze", steps, "second"),
            *(self.weights(1, gates * WIDTH, WIDTH) for _ in "WR"),
            *['""'] * 2,
            *(self.node("Unsqueeze", state, "first") for state, _ in states),
            outputs=1 + len(states),
        )
        finals = [self.node("Squeeze", each, "first") for each in finals]
        for (_, store), final in zip(
            states, finals[:: self.random.choice([1] * 4 + [-1])], strict=True
        ):
            store(final)
        return self.random.choice([finals[0]] * 4 + [finals[-1], states[0][0], states[-1][0]])

    def cycle(self, row):
        past, store = self.take_state(2)
        new = self.node(
            "Tanh", self.node("Add", row, self.node("MatMul", self.weights(1, 2), past))
        )
        store(self.node("Concat<axis = 0>", self.node("Gather", past, "second"), new))
        return new

    def held(self, row):
        past, store = self.take_state(2)
        kept = self.random.choice([self.node("Gather", past, "second"), self.weights(1, WIDTH)])
        store(self.node("Concat<axis = 0>", self.node("Gather", past, "second"), kept))
        return self.node("Mul", row, self.node("Gather", past, "first"))

    def mixed(self, row):
        return self.node("Add", self.node("Sigmoid", row), self.random.choice(self.rows))

    def model(self):
        for which, stored in enumerate(self.next):
            rows = [
                stored.get(place) or self.node("Gather", f"s{which}", self.constant([place]))
                for place in range(20)
            ]
            self.lines.append(f"n{which} = Concat<axis = 0>({', '.join(rows)})")
        ports = (
            f"(float[20, {WIDTH}] s0, float[1, {WIDTH}] x, float[20, {WIDTH}] s1) => (n1, y, n0)"
        )
        body = "\n".join([*self.lines, f"y = Identity({self.rows[-1]})"])
        return parse(f"{ports} {{ {body} }}", **self.constants)


STATES = {"s0": "n0", "s1": "n1"}


def inputs_for(count):
    return [torch.randn(20, WIDTH), torch.randn(count, 1, WIDTH), torch.randn(20, WIDTH)]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.quick("?")
def test_random_graphs(seed, monkeypatch):
    monkeypatch.setattr("onnxrnn.models._over_time.planning._MOST_FRAMES", 4)
    torch.manual_seed(seed)
    module = onnxrnn.convert(RandomGraph(seed).model(), trainable=seed % 2 == 0)
    forms = [whole := onnxrnn.over_time(module, STATES), onnxrnn.freeze(whole)]
    samples = [[x.numpy() for x in inputs_for(count)] for count in (5, 3)]
    if seed % 6 == 0 and HAS_TORCHSCRIPT:
        forms.append(scripted(whole, *samples))
    if seed % 12 == 1:
        forms.append(exported(whole, *samples))
    assert "whole model" not in str(whole)
    for count in (1, 2, 11):
        inputs = inputs_for(count)
        expected = looped(module, module, STATES, inputs)
        for form in forms:
            assert_near(form(*inputs), expected)
    leaves = [*(x.requires_grad_() for x in inputs), *module.parameters()]
    results = whole(*inputs), looped(module, module, STATES, inputs)
    assert_near(*(gradients_of(list(each), leaves) for each in results))


BRANCH = """positive = Greater(sum, zero) new = If(positive) <
    then_branch = a() => (float[2] up) { up = Add(s, x) },
    else_branch = b() => (float[2] down) { down = Neg(s) }>"""


def small(body, ports="(float[2] x, float[2] s) => (y, new)"):
    text = f"{ports} {{ sum = ReduceSum<keepdims = 0>(x) {body} y = Mul(new, x) }}"
    return onnxrnn.convert(parse(text, zero=np.float32(0), swap=[1, 0], W=floats(2, 2)))


@pytest.mark.parametrize(
    ("body", "note"),
    [
        (BRANCH, "the whole model stays a loop: a branch.*follows from data"),
        ("new = Gather(s, swap)", "stays a loop: the elements of a state only change places"),
        (
            "p = MatMul(s, W) new = Add(p, x)",
            r"loop over 2 of the calls \(.*add\): they compute 's'",
        ),
        ("new = Identity(x)", "nothing stays a loop"),
    ],
)
def test_says_what_stayed_a_loop(body, note):
    module = small(body)
    whole = onnxrnn.over_time(module, {"s": "new"})
    assert re.search(note, str(whole))
    inputs = torch.randn(9, 2), torch.randn(2)
    for form in [whole] + ([torch.jit.script(whole)] if HAS_TORCHSCRIPT else []):
        assert_near(form(*inputs), looped(module, module, {"s": "new"}, inputs))
        assert_near(form(torch.zeros(0, 2), s=inputs[1]), [torch.zeros(0, 2), inputs[1]])


def test_each_stream_takes_its_own_branch():
    module, x, s = small(BRANCH), torch.tensor([[1.0, 1], [-1, -1]]), torch.randn(2, 2)
    assert_near(torch.vmap(module)(x, s)[1], torch.stack([s[0] + 1, -s[1]]))
    assert_near(torch.vmap(module)(x.abs(), s)[1], s + 1)


def test_each_frame_draws_its_own_random_numbers():
    whole = onnxrnn.over_time(small("new = RandomUniform<shape = [2]>()"), {"s": "new"})
    y, last = whole(torch.ones(50, 2), torch.zeros(2))
    assert len(y.unique()) > 90 and torch.equal(y[-1], last)


def test_hooks_and_later_changes_count():
    module = small("p = MatMul(s, W) new = Add(p, x)")
    whole, inputs = onnxrnn.over_time(module, {"s": "new"}), [torch.randn(3, 2), torch.randn(2)]
    whole(*inputs)
    module.load_state_dict({key: 2 * x for key, x in module.state_dict().items()})
    assert_near(whole(*inputs), looped(module, module, {"s": "new"}, inputs))
    inputs = [x.double() for x in inputs]
    assert_near(whole.double()(*inputs), looped(module, module, {"s": "new"}, inputs))
    module.register_forward_hook(lambda _, given, made: (made[0] + 1, made[1]))
    assert_near(whole(*inputs), looped(module, module, {"s": "new"}, inputs))


def test_a_stream_gets_no_nan_from_a_branch_that_it_does_not_take():
    module = small("""above = Greater(sum, zero)
        new = If(above) <then_branch = a () => (a) { a = Sqrt(x) },
                         else_branch = b () => (b) { b = Neg(x) }>""")
    x = torch.tensor([[-1.0, -4], [1, 4]], requires_grad=True)
    (gradient,) = torch.autograd.grad(torch.vmap(module)(x, x.detach())[1].sum(), x)
    assert_near(gradient, torch.tensor([[-1, -1], [0.5, 0.25]]))


@pytest.mark.parametrize("assign", [False, True])
def test_indices_that_are_loaded_later_count(assign):
    module = small("old = Gather(s, swap) new = Add(old, x)")
    whole, inputs = onnxrnn.over_time(module, {"s": "new"}), [torch.randn(3, 2), torch.randn(2)]
    whole(*inputs)
    assert any(not x.is_floating_point() for x in module.buffers())
    state = {k: x if x.is_floating_point() else x * 0 for k, x in module.state_dict().items()}
    module.load_state_dict(state, assign=assign)
    assert_near(whole(*inputs), looped(module, module, {"s": "new"}, inputs))


def test_a_scatter_that_moves_no_state():
    module = small("""rows = Constant<value = int64[2, 1] {1, 0}>()  bent = Tanh(x)
        new = ScatterND<reduction = "add">(bent, rows, x)""")
    whole, inputs = onnxrnn.over_time(module, {"s": "new"}), [torch.randn(3, 2), torch.randn(2)]
    assert_near(whole(*inputs), looped(module, module, {"s": "new"}, inputs))


def cached_convolution():
    text = """(float[1, 2, 1] x, float[1, 2, 2] s) => (y, new) {
        window = Concat<axis = 2>(s, x)
        y = Conv<pads = [1, 0]>(window, W)
        new = Slice(window, one, three, two) }"""
    return onnxrnn.convert(parse(text, W=floats(3, 2, 3), one=[1], two=[2], three=[3]))


def test_a_deep_delay_line_exports_with_a_named_number_of_frames():
    module, state = cached_convolution(), torch.randn(1, 2, 2)
    whole, axes = onnxrnn.over_time(module, {"s": "new"}), ({0: torch.export.Dim("T")}, None)
    program = torch.export.export(whole, (torch.randn(5, 1, 2, 1), state), dynamic_shapes=axes)
    for inputs in ([torch.randn(count, 1, 2, 1), state] for count in (1, 2, 9)):
        assert_near(program.module()(*inputs), looped(module, module, {"s": "new"}, inputs))


def test_autocast():
    module, inputs = cached_convolution(), [torch.randn(4, 1, 2, 1), torch.randn(1, 2, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        found = onnxrnn.over_time(module, {"s": "new"})(*inputs)
        torch.testing.assert_close(list(found), looped(module, module, {"s": "new"}, inputs))


def test_a_parametrized_module_is_refused_and_left_whole():
    module, x = cached_convolution(), (torch.randn(1, 2, 1), torch.randn(1, 2, 2))
    expected = module(*x)
    torch.nn.utils.parametrize.register_parametrization(module, "W", torch.nn.Identity())
    with pytest.raises(ValueError, match="must not be parametrized"):
        onnxrnn.over_time(module, {"s": "new"})
    assert_near(module(*x), expected)


def test_errors():
    module = small("new = Add(s, x)")
    for states, error, message in [
        ({"state": "new"}, ValueError, r"'state', expected one of the inputs \['x', 's'\]"),
        ({"s": "out"}, ValueError, r"one of the outputs \['y', 'new'\], got 'out'"),
        ({"s": "new", "x": "y"}, ValueError, "must leave an input"),
        (["s"], TypeError, "states must be a dict"),
    ]:
        with pytest.raises(error, match=message):
            onnxrnn.over_time(module, states)
    with pytest.raises(TypeError, match=r"must come from onnxrnn\.convert, got Linear"):
        onnxrnn.over_time(torch.nn.Linear(1, 1), {})
    with pytest.raises(ValueError, match=r"shape \[1\], got 'new', with shape \[2\]"):
        onnxrnn.over_time(
            small("new = Add(s, x)", "(float[2] x, float[1] s) => (y, new)"), {"s": "new"}
        )
    growing = small("new = Concat<axis = 0>(s, x)", "(float[1] x, float[N] s) => (y, new)")
    with pytest.raises(ValueError, match=r"shape \[3\].*with shape \[4\]"):
        onnxrnn.over_time(growing, {"s": "new"})(torch.ones(2, 1), torch.ones(3))
    with pytest.raises(ValueError, match=r"'x', with time first, must have shape \[-1, 2\]"):
        onnxrnn.over_time(module, {"s": "new"})(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match="one number of frames, got 3 and 4"):
        onnxrnn.over_time(module, {})(torch.ones(3, 2), torch.ones(4, 2))


def test_a_weight_of_another_shape_gets_a_new_plan():
    text = "(float[1, 4] x, float[1, 4] s) => (y, n) { n = Tanh(x) y = MatMul(s, W) }"
    module = onnxrnn.convert(parse(text, W=floats(4, 2)), trainable=True)
    whole, frames = onnxrnn.over_time(module, {"s": "n"}), torch.randn(5, 1, 4)
    whole(frames, frames[0])
    module.W = torch.nn.Parameter(torch.randn(4, 6))
    assert_near(whole(frames, frames[0])[0][1:], frames[:-1].tanh() @ module.W)
