"""What `scan` does around its programs: changes, refusals, errors and random numbers."""

import collections
import concurrent.futures
import random
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from looping import assert_equals_loop, fused, leaf, loop, with_gradients
from torch import nn
from torch.utils.checkpoint import checkpoint

import onnxrnn
from onnxrnn._scan import probing
from support.processes import run_python


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.b.weight = self.a.weight
        self.leak, self.slope, self.activation, self.runs = 0.5, 0.7, torch.tanh, 0
        self.scales, self.detaches = [1.0, 2.0, 3.0], False

    def forward(self, x, h):
        self.runs += 1
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.detaches):
            kept = self.leak * h * torch.tensor(self.scales) / (3 if self.training else 4)
        h = self.activation(self.a(x) + self.b(Surrogate.apply(h, self.slope))) + kept
        return h, h


CHANGES = {
    "weight": lambda cell: cell.a.weight.data.mul_(2),
    "untied parameter": lambda cell: setattr(cell.b, "weight", nn.Parameter(torch.randn(3, 3))),
    "number": lambda cell: setattr(cell, "leak", 0.25),
    "list": lambda cell: cell.scales.reverse(),
    "function": lambda cell: setattr(cell, "activation", torch.sin),
    "backward alone": lambda cell: setattr(cell, "slope", 0.1),
    "no_grad": lambda cell: setattr(cell, "detaches", True),
    "requires_grad": lambda cell: cell.a.bias.requires_grad_(False),
    "eval": nn.Module.eval,
    "hook": lambda cell: cell.a.register_forward_hook(lambda *all: -all[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change):
    cell, xs = Cell(), leaf(8, 2, 3)
    for _ in range(2):
        leaves = [xs, *(x for x in cell.parameters() if x.requires_grad)]
        assert_equals_loop(cell, xs, torch.zeros(2, 3), leaves)
        CHANGES[change](cell)


def test_a_new_length_or_a_new_cell_does_not_plan(monkeypatch):
    fused(Cell(), torch.randn(5, 2, 3), torch.zeros(2, 3))
    monkeypatch.setattr(probing, "Plan", None)
    for steps in (2, 3, 300):
        fused(cell := Cell(), torch.randn(steps, 2, 3), torch.zeros(2, 3))
        assert cell.runs == 2


def _counting():
    count = iter(range(1, 100))
    return lambda x, h: (h, h + x / next(count))


def _stashing():
    last = [torch.ones(2, 3)]

    def step(x, h):
        last[0] = last[0] * x
        return last[0], h

    return step


def _updating():
    mean, variance = torch.zeros(3), torch.ones(3)
    return lambda x, h: (F.batch_norm(x, mean, variance, training=True) + mean, h)


def _normalising():
    norm = nn.BatchNorm1d(3)
    return lambda x, h: (norm(x) + norm.running_var, h)


def _hooked(x, h):
    h = h * x
    h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    return h, h


def _reading_numpy(x, h):
    return h, h * float(x.detach().numpy().max())


class AddsALoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 0.1 * ctx.saved_tensors[0]


def _seeding(x, h):
    torch.manual_seed(1)
    return h, h + x * torch.rand_like(x)


def _clamping_data(limit):
    def step(x, h):
        h.data.clamp_(max=limit)
        return h, h * x.sigmoid() + 1

    return step


LOOPS = {
    "gradient of zero": lambda: lambda x, h: (h, AddsALoss.apply(h + x)),
    "torch's generator": lambda: _seeding,
    "as_strided": lambda: lambda x, h: (h, h + x.as_strided([3], [1], 0)),
    "its state in": lambda: _clamping_data(0.5),
    "its x or its state": lambda: _clamping_data(2.5),  # which changes nothing in the first steps
    "depends on an input": lambda: lambda x, h: (h, h + x if x.sum() > 0 else h - x),
    "item|runs differ": lambda: lambda x, h: (h, h * x.max().item()),
    "into Python|runs differ": lambda: _reading_numpy,
    r"changes state from float64\[2, 3\]": lambda: lambda x, h: (h.sum(0), torch.cat([h, x])),
    "runs differ": _counting,
    "runs differ. Keep": _stashing,
    "outlasts the call": _updating,
    "writes to a tensor": _normalising,
    "backward hook": lambda: _hooked,
    "in place": lambda: lambda x, h: (h.mul_(0.5).add_(x).clone(), h),
    "sort.* no instruction": lambda: lambda x, h: (h, (h + x).sort()[0]),
    "2\\^53": lambda: lambda x, h: ((h.long().abs() * 0 + 2**50) * (h.long() + 1), h + 2 + 0 * x),
}


@pytest.mark.parametrize("cause", LOOPS)
def test_it_is_the_loop(cause):
    xs = (torch.randn(12, 2, 3) + (torch.arange(12) < 3)[:, None, None] * 9).requires_grad_()
    first = torch.ones(2, 3, requires_grad=True)
    expected = with_gradients(loop(LOOPS[cause](), xs, state := first.clone()), [xs, first])
    for _ in range(2):
        with pytest.warns(UserWarning, match=cause) as caught:
            results = onnxrnn.scan(LOOPS[cause](), xs, own := first.clone())
        assert [each.filename for each in caught] == [__file__]
        torch.testing.assert_close((with_gradients(results, [xs, first]), own), (expected, state))
    with pytest.raises(RuntimeError, match=f"onnxrnn.scan cannot fuse .*({cause})"):
        fused(LOOPS[cause](), xs, first.clone())


@pytest.mark.parametrize("generator", [random, np.random], ids=["python", "numpy"])
def test_teacher_forcing_by_another_generator_is_the_loop(generator):
    def step(x, h):
        h = (x if generator.random() < 0.8 else h).cos() * 0.75 + h
        return h, h

    xs, first = torch.randn(30, 2, 3), torch.zeros(2, 3)
    for seed in range(6):
        generator.seed(seed)
        expected = loop(step, xs, first)
        generator.seed(seed)
        with pytest.warns(UserWarning, match="NumPy's random generator|runs differ"):
            torch.testing.assert_close(onnxrnn.scan(step, xs, first), expected)


def test_torchs_own_lstm_fuses_once_it_is_accelerated():
    layer, xs = nn.LSTM(3, 4).float(), torch.randn(6, 1, 2, 3).float()
    first = tuple(torch.zeros(2, 1, 2, 4).float())
    with pytest.raises(RuntimeError, match=r"Call onnxrnn\.accelerate"):
        fused(layer, xs, first)
    expected = loop(layer, xs, first)
    torch.testing.assert_close(fused(onnxrnn.accelerate(layer), xs, first), expected)


def _writing_to_twins(x, state):
    return state[0].add_(x) + state[1], state


def _returning_a_view(x, state):
    return state[0].add_(x)[0], state


@pytest.mark.parametrize("step", [_writing_to_twins, _returning_a_view])
def test_a_write_to_the_state_reaches_its_aliases(step):
    xs = torch.randn(5, 2, 3)
    with pytest.warns(UserWarning, match="in place"):
        results = onnxrnn.scan(step, xs, [torch.ones(2, 3)] * 2)
    torch.testing.assert_close(results, loop(step, xs, [torch.ones(2, 3)] * 2))


def test_a_step_that_stores_its_state_over_the_first_one():
    xs, kept = torch.ones(5, 1), torch.zeros(1)
    with pytest.warns(UserWarning, match="cannot fuse"):
        onnxrnn.scan(lambda x, h: (x, kept.copy_(h + x).clone()), xs, kept)
    assert kept == 5


def test_a_reentrant_checkpoint_in_a_step_adds_nothing_to_a_gradient():
    xs, weight, gradients = leaf(5, 3), leaf(3), []

    def step(x, h):
        return x, checkpoint(lambda h: h * weight, x + h, use_reentrant=True)

    with pytest.warns(UserWarning, match="cannot fuse"):
        for run in (onnxrnn.scan, loop):
            run(step, xs, torch.ones(3))[1].sum().backward()
            gradients.append(weight.grad)
            weight.grad = None
    torch.testing.assert_close(*gradients)


def test_a_backward_pass_that_repeats_its_dropout():
    xs = torch.ones(5, 30, requires_grad=True)
    with pytest.warns(UserWarning, match="draws random numbers"):
        ys, _ = onnxrnn.scan(lambda x, h: (checkpoint(F.dropout, x, use_reentrant=True), h), xs, ())
    ys.sum().backward()
    assert torch.equal(xs.grad, ys)


def test_training_on_xs_from_inference_mode():
    weight = leaf(3)
    with torch.inference_mode():
        xs = torch.randn(5, 3)
    assert_equals_loop(lambda x, h: (h, (x + h) * weight), xs, torch.ones(3), [weight])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_step_that_cannot_be_recorded():
    def step(x, h):
        return h, torch.func.jvp(lambda h: h @ h, (h,), (x,))[1]

    with pytest.warns(UserWarning, match="cannot fuse"):
        assert_equals_loop(step, torch.randn(5, 3, 3), torch.ones(3, 3), run=onnxrnn.scan)


def test_a_fault_in_planning_gives_the_loop(monkeypatch):
    monkeypatch.setattr(probing, "_known", collections.OrderedDict())
    monkeypatch.setattr(probing.Plan, "__init__", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert_equals_loop(_same, torch.randn(5, 3), torch.ones(3), run=onnxrnn.scan)


def test_a_wrong_index_gets_the_loops_error():
    table, words = nn.Embedding(4, 3), torch.tensor([0, 1, 2, 3, 4])
    with pytest.raises(IndexError):
        onnxrnn.scan(lambda x, h: (h, h + table(x)), words, torch.zeros(3))


def _same(x, state):
    return x, state


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (_same, (torch.ones(3), torch.ones(4)), None),
            ValueError,
            r"xs\[1\] must have 3 st.*got 4",
        ),
        ((_same, torch.ones(()), None), ValueError, "xs must have an axis 0"),
        ((_same, (), None), ValueError, "xs must hold a tensor"),
        ((_same, [1, 2], None), TypeError, r"xs\[0\] must be a tensor.*got int"),
        ((_same, torch.ones(3), 0.0), TypeError, "state must be a tensor.*got float"),
        ((None, torch.ones(3), None), TypeError, "step must be callable"),
        ((lambda x, _: x, torch.ones(3, 2), None), TypeError, r"pair \(y, state\), got a Tensor"),
        (
            (lambda x, h: (x, (h, h)), torch.ones(3), torch.ones(1)),
            ValueError,
            "structure of state",
        ),
        ((lambda x, h: (x, x), torch.ones(3), None), ValueError, "structure of state"),
        ((lambda x, h: (h, h[1:]), torch.ones(3), torch.ones(5)), ValueError, "shape of y"),
    ],
)
@pytest.mark.filterwarnings("ignore:onnxrnn.scan")
def test_a_wrong_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        onnxrnn.scan(*arguments)


def test_no_steps_leave_no_trace():
    norm, state, random = nn.BatchNorm1d(3), torch.ones(2, 3), torch.get_rng_state()
    step = lambda x, h: ((F.dropout(norm(x)).relu_(), x[0, 0] > 0), h.mul_(2))  # noqa: E731
    (ys, flags), last = fused(step, torch.ones(0, 2, 3), state)
    assert (ys.shape, flags.shape, flags.dtype) == ((0, 2, 3), (0,), torch.bool)
    assert last is state
    assert (state.sum(), norm.running_var.sum(), norm.num_batches_tracked) == (6, 3, 0)
    assert torch.equal(random, torch.get_rng_state())


def test_a_named_tuple_keeps_its_class():
    pair = collections.namedtuple("Pair", "a b")
    step = lambda x, state: (state, pair(state.b, state.a + x))  # noqa: E731
    results = fused(step, torch.ones(5), pair(torch.ones(()), torch.ones(())))
    assert [type(each) for each in results] == [pair, pair]


def _autocast(run, *arguments):
    with torch.autocast("cpu"):
        return run(*arguments)


@pytest.mark.parametrize(
    "way",
    [
        lambda run, cell, xs, h: run(cell.bfloat16(), xs.bfloat16(), h.bfloat16()),
        lambda run, cell, xs, h: _autocast(run, cell.float(), xs.float(), h.float()),
        lambda run, cell, xs, h: torch.vmap(lambda xs, h: run(cell, xs, h), (1, 0))(xs, h),
        lambda run, cell, xs, h: torch.func.grad(lambda h: run(cell, xs, h)[0].sum())(h),
        lambda run, cell, xs, h: torch.func.jvp(lambda h: run(cell, xs, h), (h,), (h,)),
        lambda run, cell, xs, h: run(cell.to("meta"), xs.to("meta"), h.to("meta"))[0].shape,
        lambda run, cell, xs, h: run(cell, xs[:, :0], h[:0]),
    ],
    ids=["half", "autocast", "vmap", "grad", "jvp", "meta", "no rows"],
)
def test_the_loop_without_a_warning(way):
    class Plain(nn.Linear):
        def forward(self, x, h):
            return (super().forward(x + h).tanh(),) * 2

    arguments = Plain(3, 3), torch.randn(5, 2, 3), torch.randn(2, 3)
    with warnings.catch_warnings(action="error", category=UserWarning):
        torch.testing.assert_close(way(fused, *arguments), way(loop, *arguments), rtol=0, atol=0)


def test_a_scan_within_a_scan():
    def outer(run):
        return lambda x, h: run(lambda item, h: (h, (h * w + item).tanh()), x, h)

    w, xs = leaf(3), leaf(6, 4, 3)
    ours, theirs = (with_gradients(run(outer(run), xs, w), [w, xs]) for run in (fused, loop))
    torch.testing.assert_close(ours, theirs)


def test_dropout_is_fresh_and_seeded_and_its_gradient_has_its_mask():
    def run():
        torch.manual_seed(1)
        step = lambda x, h: ((F.dropout(x, 0.25), F.dropout(x, 0.25)), h)  # noqa: E731
        return *fused(step, xs, None)[0], torch.rand(1)

    xs = torch.ones(400, 51, requires_grad=True)
    a, b, _ = first = run()
    torch.testing.assert_close(run(), first, rtol=0, atol=0)
    assert (a == 0).double().mean().item() == pytest.approx(0.25, abs=0.015)
    assert len(torch.cat([a, b]).unique(dim=0)) == 800
    assert torch.equal(torch.autograd.grad(a.sum(), xs)[0], a)


def test_sampling_follows_the_distribution():
    def step(logits, word):
        distribution = torch.distributions.Categorical(logits=logits.roll(1) + 0 * word)
        word = distribution.sample()
        return (
            word,
            distribution.log_prob(word),
            torch.distributions.Normal(logits, 2).rsample(),
        ), word

    chances = torch.tensor([0.2, 0.7, 0.1])
    (words, logs, noise), _ = fused(step, chances.log().expand(4000, 3), torch.tensor(0))
    torch.testing.assert_close(words.bincount().double() / 4000, chances.roll(1), rtol=0, atol=0.03)
    torch.testing.assert_close(logs, chances.roll(1).log()[words])
    torch.testing.assert_close(noise.std(0), torch.full([3], 2.0), rtol=0, atol=0.1)


def test_second_derivatives_and_batched_gradients():
    def run(xs, h, w):
        squared = w * w
        return fused(lambda x, h: ((x + h @ w + squared[0]).tanh(),) * 2, xs, h + w[1])

    arguments = leaf(4, 2), leaf(2), leaf(2, 2)
    assert torch.autograd.gradcheck(run, arguments, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, arguments)


def test_second_derivatives_after_functional_call():
    class Model(nn.Linear):
        def forward(self, run):
            return run(lambda x, h: (nn.Linear.forward(self, x + h).tanh(),) * 2, xs, xs[0])[0]

    def adapted(run):
        fast = {name: x * 2 for name, x in model.named_parameters()}
        loss = torch.func.functional_call(model, fast, run).sum()
        first = torch.autograd.grad(loss, list(fast.values()), create_graph=True)
        return with_gradients(first, list(model.parameters()))

    model, xs = Model(3, 3), torch.randn(5, 3)
    torch.testing.assert_close(adapted(fused), adapted(loop))


def test_second_derivatives_have_the_calls_random_numbers():
    xs = leaf(9, 20)
    ys, _ = fused(lambda x, h: (F.dropout(x**3), h), xs, None, reverse=True)
    (first,) = torch.autograd.grad(ys.sum(), xs, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), xs)[0], 6 * ys / xs**2)


def test_second_derivatives_of_a_step_that_has_changed():
    cell, xs = Cell(), leaf(5, 2, 3)
    ys, _ = fused(cell, xs, torch.zeros(2, 3))
    cell.eval()
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        torch.autograd.grad(ys.sum(), xs, create_graph=True)


def test_from_many_threads():
    def work(width):
        w, xs = leaf(width, width), leaf(30, width)
        assert_equals_loop(lambda x, h: ((x + h @ w / 9).tanh(),) * 2, xs, w[0], [w, xs])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, [5, 5, 6, 7, 5, 6, 7, 8]))) == 8


def test_a_signal_ends_a_long_call():
    def interrupt(*_):
        raise KeyboardInterrupt

    w, endless = torch.randn(300, 300), torch.zeros(1).expand(10**12)
    step = lambda x, h: (None, (h @ w + x).tanh())  # noqa: E731
    fused(step, endless[:3], w[0])
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            fused(step, endless, w[0])
    finally:
        signal.signal(signal.SIGALRM, before)


_PEAK = """
import resource, torch, onnxrnn
w, xs = torch.randn(64, 64), torch.zeros(64, 1).expand(64, 500_000).t()
for steps in (1000, len(xs)):
    onnxrnn.scan(lambda x, h: (None, (x @ w + h).tanh()), xs[:steps], w[0], strict=True)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_length():
    short, long = map(int, run_python("-c", _PEAK).split())
    assert long - short < 5_000  # kB, where a copy of xs has 128,000


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell])
def test_it_keeps_no_more_than_the_loop(kind):
    def kept_by(run):
        def keep(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
            return x.detach()

        storages = {}
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            run(lambda x, h: (cell(x, h),) * 2, xs, torch.zeros(4, 16))
        return sum(each.nbytes() for each in storages.values())

    cell, xs = kind(16, 16), leaf(100, 4, 16)
    assert kept_by(fused) <= 1.02 * kept_by(loop)  # it also keeps the biases and the first state
