"""Steps that `scan` fuses, against the loop."""

import random

import pytest
import torch
import torch.nn.functional as F
from looping import assert_equals_loop, fused, leaf, loop, shared_cells, with_gradients
from torch import nn

import onnxrnn

SHARED = ["layer_norm_lstm", "world_model_gru", "zoneout_lstm", "slstm", "liquid", "spiking"]
SHARED += ["entity_aware", "bucket", "attending"]


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize(("steps", "batch", "reverse"), [(140, 1, False), (50, 3, True)])
def test_a_shared_cell(name, steps, batch, reverse):
    step, xs, state, leaves = shared_cells().CELLS[name](steps, batch, 5, 12)
    assert_equals_loop(step, xs, state, leaves, reverse=reverse)
    with torch.inference_mode():
        assert_equals_loop(step, xs, state, reverse=reverse)


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_cell_in_float32_with_any_threads(name, set_threads):
    torch.set_default_dtype(torch.float32)
    step, xs, state, leaves = shared_cells().CELLS[name](9, 40, 70, 132)
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        results.append(with_gradients(fused(step, xs, state), leaves))
    torch.testing.assert_close(results[0][0], loop(step, xs, state), rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(results[0][1], with_gradients(loop(step, xs, state), leaves)[1]):  # noqa: B905
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()
    if name == "entity_aware":  # whose first layer's gradient is torch's own
        results = [(values, gradients[2:]) for values, gradients in results]
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("package", [nn, onnxrnn.nn], ids=["torch", "ours"])
@pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell", "RNNCell", "LSTM", "GRU"])
def test_a_library_cell(package, kind):
    cell, count = getattr(package, kind)(3, 5), 1 + ("LSTM" in kind)
    shape = (2,) if "Cell" in kind else (1, 2)
    xs, state = leaf(6, *shape, 3), [leaf(*shape, 5) for _ in range(count)]

    def step(x, state):
        new = cell(x, tuple(state) if count == 2 else state[0])
        new = new if "Cell" in kind else new[1]
        return (new[0], list(new)) if count == 2 else (new, [new])

    assert_equals_loop(step, xs, state, [xs, *state, *cell.parameters()])
    with torch.no_grad():
        assert_equals_loop(step, xs, state)


def test_frozen_cells_of_one_size_keep_their_own_weights():
    torch.set_default_dtype(torch.float32)
    for _ in range(2):
        cell = onnxrnn.freeze(nn.GRUCell(3, 5))
        step = lambda x, h, cell=cell: (cell(x, h),) * 2  # noqa: E731
        assert_equals_loop(step, torch.randn(6, 2, 3), torch.zeros(2, 5), tolerance=1e-5)


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.slope).clamp(-0.5, 0.5), None


def _in_place(x, h, w):
    sums = h @ w
    sums += x
    sums[:, 2] = x[:, 0]
    sums[:, :2].sigmoid_()
    return sums.mul(0.5).tanh_()


def _by_batch(x, h, w):
    return F.batch_norm(x + h @ w, None, None, w[0], w[1], training=True)


def _convolved(x, h, w):
    image = torch.stack([x, h], 1)
    wide = F.conv1d(image, w[:2].view(2, 2, 3), w[3, :2], stride=2, padding=1)
    return F.conv_transpose1d(wide, w[2].view(2, 1, 3), None, 2, 1, 1)[:, 0].tanh()


def _attention(x, h, w):
    heads = [each.view(4, 1, 2, 3) for each in (x, h @ w, h)]
    return F.scaled_dot_product_attention(*heads, is_causal=True).flatten(1)


FORMULAS = {
    "in place": _in_place,
    "rows that mix": lambda x, h, w: (x + (h - h.mean(0)) @ w).softmax(0).roll(1, 0),
    "batch norm": _by_batch,
    "group norm": lambda x, h, w: F.group_norm(x + h @ w, 2, w[0], w[1]),
    "rms norm": lambda x, h, w: F.rms_norm(x + h, [6], w[0]),
    "bare layer norm": lambda x, h, w: F.layer_norm(x + h @ w, [4, 6]),
    "convolutions": _convolved,
    "attention": _attention,
    "weights used twice": lambda x, h, w: (x @ w.t() + h @ w + w.diagonal()).tanh(),
    "normalised weights": lambda x, h, w: (x + h @ (w / w.norm(dim=0) * w[0].exp())).tanh(),
    "weight_norm": lambda x, h, w: (x + h @ torch._weight_norm(w, w[:, :1], 0)).tanh(),
    "own backward of a weight": lambda x, h, w: (x + h @ Binarised.apply(w, 0.3)).tanh(),
    "detach": lambda x, h, w: (x + h.detach() @ w + h.data * h @ w.data).tanh(),
    "joined three ways": lambda x, h, w: (torch.cat([h[:, :2], x[:, :2], w[:4, :2]], 1) @ w).sin(),
    "lookup": lambda x, h, w: x + w[h.argmax(1)] + F.embedding(h.argmin(1), w, padding_idx=2),
    "gather": lambda x, h, w: x * (h @ w).gather(1, x.argmax(1, True)).tanh(),
    "index_select": lambda x, h, w: x + (h @ w).index_select(1, x.argmax(0)).tanh(),
    "one_hot": lambda x, h, w: F.one_hot(h.argmax(1), 6) * h @ w + x,
    "maximum": lambda x, h, w: x + (h @ w).max(1, keepdim=True)[0].tanh() + h.amin(0) / 2,
    "cumsum": lambda x, h, w: (x + h @ w).cumsum(1).cos(),
    "literals": lambda x, h, w: (x * torch.tensor([1.0, 2, 3, 4, 5, 6]) + h[:, [1] * 6] @ w).sin(),
    "read from outside": lambda x, h, w: (x + h @ w * w[0, 0].item()).tanh(),
    "x alone": lambda x, h, w: x,
    "outside alone": lambda x, h, w: w[:4],
    **{
        name: lambda x, h, w, name=name: getattr(F, name)(x + h @ w / 4)
        for name in ("gelu", "elu", "softplus", "leaky_relu", "hardtanh", "mish", "hardswish")
    },
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula(name):
    xs, h, w = leaves = leaf(7, 4, 6), leaf(4, 6), leaf(6, 6)
    step = lambda x, h: (FORMULAS[name](x, h, w),) * 2  # noqa: E731
    assert_equals_loop(step, xs, h, leaves)
    with torch.no_grad():
        assert_equals_loop(step, xs, h)


def test_nests_and_other_types():
    w = leaf(3)

    def step(x, state):
        total, (count, flag) = state["total"], state["others"]
        total = torch.where(x["keep"] ^ flag, total * w + x["value"], total)
        state = {"others": (count + x["keep"].sum(), total > 0), "total": total, "none": None}
        return {"count": count, "pair": [total, flag], "none": None}, state

    xs = {"value": leaf(3, 9).t(), "keep": torch.rand(9, 3) < 0.5}
    others = torch.tensor(2, dtype=torch.int32).long(), torch.zeros(3, dtype=torch.bool)
    assert_equals_loop(step, xs, {"total": leaf(3), "others": others, "none": None}, [w])


def test_a_gradient_that_takes_steps_to_reach_a_state():
    w = leaf(2)
    step = lambda x, line: (line[3] * 2, (x * w + line[3], *line[:3]))  # noqa: E731
    assert_equals_loop(step, torch.randn(12, 2), (torch.ones(2),) * 4, [w])


def test_outside_tensors_that_follow_from_each_other_or_are_the_state():
    w = leaf(3, 3)
    w.register_hook(lambda gradient: gradient * 2)
    squared, row = w @ w, w[0]
    step = lambda x, h: ((x + h @ w + row @ squared).tanh(),) * 2  # noqa: E731
    assert_equals_loop(step, torch.randn(5, 3), row, [w])


def test_an_unused_result_gives_no_gradient_and_no_nan():
    w, other, xs = leaf(3), leaf(3), leaf(6, 3)

    def step(x, state):
        h = (x + state[0] * w).relu()
        return (h, h.sqrt() * other), (h, state[1] + h.log() * other)

    ours, theirs = (
        torch.autograd.grad(run(step, xs, (w, w))[0][0].sum(), [w, xs, other], allow_unused=True)
        for run in (fused, loop)
    )
    assert theirs[2] is None
    torch.testing.assert_close(ours, theirs)


def test_the_results_may_be_written_to():
    w, xs = leaf(3), leaf(6, 3)
    step = lambda x, h: ((x + h * w).tanh(),) * 2  # noqa: E731
    ours, theirs = (with_gradients(run(step, xs, w)[0].relu_(), [w]) for run in (fused, loop))
    torch.testing.assert_close(ours, theirs)


_UNARY = [torch.tanh, torch.sigmoid, torch.sin, F.silu, F.logsigmoid, lambda x: x.softmax(-1)]
_UNARY += [lambda x: F.layer_norm(x, x.shape[-1:]), lambda x: x.flip(-1), lambda x: x - x.mean(0)]
_BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: a / (2 + b * b), torch.logaddexp]
_BINARY += [lambda a, b: torch.where(a > b + 0.01, a, 2 * b), lambda a, b: a @ (b.t() @ b).cos()]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.quick("?")
def test_a_random_step(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    batch, width, states = choose.choice([1, 2, 5]), choose.choice([1, 3, 17]), choose.randint(1, 3)
    matrices = [leaf(width, width), leaf(2 * width, width), leaf(batch, width)]
    products = [lambda a, _: a @ matrices[0], lambda *both: torch.cat(both, 1) @ matrices[1]]
    kinds = [[lambda a, _, f=f: f(a) for f in _UNARY], _BINARY, products]
    known = 2 + states
    calls = [
        (choose.choice(choose.choice(kinds)), *choose.choices(range(known + i), k=2))
        for i in range(10)
    ]
    picked = choose.choices(range(1, known + len(calls)), k=states)

    def step(x, state):
        values = [matrices[2], x, *state]
        for function, a, b in calls:
            values.append(function(values[a], values[b]))
        return (values[-1], values[-2]), tuple(values[i].tanh() for i in picked)

    xs = leaf(choose.choice([5, 131]), batch, width)
    state = tuple(leaf(batch, width) for _ in range(states))
    leaves = [xs, *state, *matrices]
    assert_equals_loop(step, xs, state, leaves, tolerance=1e-7, reverse=seed % 2 == 1)
    short = xs[:5].detach().requires_grad_()
    run = lambda xs, *rest: fused(step, xs, rest[:states])[0]  # noqa: E731
    assert torch.autograd.gradcheck(run, [short, *leaves[1:]], fast_mode=True)
