"""`resets` and `mask`, against plain calls on each segment's kept steps."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxrnn
from support.comparison import assert_same, results_and_gradients
from support.samples import DIRECTIONS, KINDS, make_busy_call, make_call

STATES = ("initial_h", "initial_c")


def flags_for(T, N, seed=0, layout=0):
    draws = torch.rand(2, T, N, generator=torch.Generator().manual_seed(seed))
    return {
        "resets": (draws[0] < 0.2).transpose(0, layout),
        "mask": (draws[1] < 0.7).transpose(0, layout),
    }


def by_segments(call, resets=None, mask=None, **inputs):
    """Time-major. The plain operator takes one step of one row at a time."""
    x, direction = inputs.pop("X"), call.attributes.get("direction", "forward")
    (T, N), lengths = x.shape[:2], inputs.pop("sequence_lens", [len(x)] * x.shape[1])
    D, _, H = inputs["R"].shape
    names = STATES[: 1 + (call.kind == "lstm")]
    initial = [inputs.pop(name, x.new_zeros(D, N, H)) for name in names]
    ys, finals = x.new_zeros(T, D, N, H), [x.new_zeros(D, N, H) for _ in names]
    for d, n in itertools.product(range(D), range(N)):
        reverse, length = direction == "reverse" or d == 1, int(lengths[n])
        states = [each[:, n : n + 1] for each in initial]
        for t in reversed(range(length)) if reverse else range(length):
            if resets is not None and t + reverse < length and resets[t + reverse, n]:
                states = [0 * each for each in states]
            if mask is None or mask[t, n]:
                step = {"X": x[t : t + 1, n : n + 1], **dict(zip(names, states, strict=True))}
                states = call.apply(inputs | step)[1:]
            ys[t, d, n] = states[0][d, 0]
        for final, state in zip(finals, states, strict=True):
            final[d, n] = state[d, 0] * (length > 0)
    return ys + 0 * x.sum(), *finals


def check(call, flags, dtype=torch.float32, gradients=True):
    inputs = call.tensors(torch.float64)
    expected = results_and_gradients(lambda **x: by_segments(call, **x), inputs | flags)
    inputs = call.tensors(dtype)
    if "mask" in flags:
        inputs["X"][~flags["mask"]] = torch.nan
    if gradients:
        assert_same(
            results_and_gradients(lambda **x: call.apply(x), inputs | flags), expected, dtype
        )
    results = call.apply(inputs | flags)
    assert_same(results, expected[: len(results)], dtype)


# A batch; tiny layers, alone and in pairs; the sweep; several chunks; a single step.
SIZES = [
    (6, 5, 3, 19),
    (55, 1, 2, 9),
    (14, 3, 2, 20),
    (9, 1, 3, 150),
    (3, 130, 2, 3),
    (1, 4, 3, 70),
]


@settings(max_examples=45)
@given(st.sampled_from(KINDS), st.sampled_from(SIZES), st.sampled_from(DIRECTIONS), st.data())
def test_values_and_gradients(kind, sizes, direction, data):
    seed, optional = (
        data.draw(st.integers(0, 99)),
        data.draw(st.sampled_from([["B", *STATES], ["sequence_lens"]])),
    )
    extra = {"linear_before_reset": seed % 2 == 0} if kind == "gru" else {}
    call = make_call(kind, *sizes, direction=direction, optional=optional, seed=seed, **extra)
    flags = flags_for(*sizes[:2], seed)
    check(
        call,
        {name: flags[name] for name in data.draw(st.sampled_from([["resets"], ["mask"], flags]))},
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ["", "device"])
def test_every_attribute_on_each_route(kind, route):
    call = make_busy_call(kind, 6, 4, 3, 5, layout=0).with_inputs(sequence_lens=[6, 0, 3, 5])
    torch.ops.onnxrnn._force_route(route)
    try:
        check(call, flags_for(6, 4), torch.float64)
    finally:
        torch.ops.onnxrnn._force_route("")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [(12, 1, 8, 400), (10, 24, 8, 200)])
def test_threads_change_no_bit(kind, sizes, set_threads):
    call, runs = make_call(kind, *sizes), []
    for threads in (1, 3):
        set_threads(threads)
        runs.append(
            results_and_gradients(lambda **x: call.apply(x), call.tensors() | flags_for(*sizes[:2]))
        )
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("kind", KINDS)
def test_batch_first_and_prepacked(kind):
    call, flags = make_busy_call(kind, 6, 4, 3, 5), flags_for(6, 4, layout=1)
    inputs = call.tensors()
    y, *states = call.apply(inputs | flags)
    swapped = {
        k: x.transpose(0, 1) if k in ("X", *STATES, *flags) else x
        for k, x in (inputs | flags).items()
    }
    expected = by_segments(call.with_attributes(layout=0), **swapped)
    assert_same([y.permute(1, 2, 0, 3), *(x.transpose(0, 1) for x in states)], expected)
    weights = {name: inputs.pop(name) for name in "WRBP" if name in inputs}
    assert_same(
        onnxrnn.prepack(kind, **weights, **call.attributes)(**inputs, **flags), [y, *states]
    )


def test_wrong_flags_are_refused():
    call, flags = make_call("gru"), flags_for(4, 3)
    for wrong, message in [
        ({"mask": flags["mask"].float()}, "mask must have dtype bool, got float32"),
        (
            {"resets": flags["resets"].t()},
            r"resets must have shape \[T, N\] = \[4, 3\], got \[3, 4\]",
        ),
        ({"resets": flags["resets"][0]}, "resets must have 2 dimensions"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call.apply(call.tensors() | wrong)
    torch.library.opcheck(torch.ops.onnxrnn.gru.default, tuple(call.tensors().values()), flags)
