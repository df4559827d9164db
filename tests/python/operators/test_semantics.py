"""The table in docs/reference/operators.md, row by row.

Single activations are in test_activations.py, dtypes and empty sizes in test_tensors.py, refusals
in test_errors.py and opsets in test_onnx2fx.py.
"""

import math

import numpy as np
import pytest
import torch

import onnxrnn
from support.reference import DEFAULT_ACTIVATIONS
from support.samples import DIRECTIONS, KINDS, assert_matches, make_call

each_kind = pytest.mark.parametrize("kind", KINDS)
each_direction = pytest.mark.parametrize("direction", DIRECTIONS)
# Few rows and many rows take different kernels.
each_batch = pytest.mark.parametrize("N", [3, 21])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def one_lstm_step(i, o, f, c, cell, **arguments):
    """h and c of a one-unit LSTM whose gates' biases are given, and whose weights are zero."""
    zeros = torch.zeros(1, 4, 1, dtype=torch.float64)
    B, initial_c = zeros.new_tensor([[i, o, f, c, 0, 0, 0, 0]]), zeros.new_tensor([[[cell]]])
    _, h, c = onnxrnn.lstm(zeros[:, :1], zeros, zeros, B, initial_c=initial_c, **arguments)
    return h.item(), c.item()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_clip_bounds_gates_with_their_bias_and_peephole_but_not_the_cell():
    P = torch.tensor([[9.0, -9.0, 0.0]], dtype=torch.float64)
    h, c = one_lstm_step(i=0, o=0, f=0.25, c=-7, cell=4, P=P, clip=0.5)
    cell = sigmoid(0.25) * 4 + sigmoid(0.5) * math.tanh(-0.5)
    assert cell > 0.5
    assert (h, c) == pytest.approx((sigmoid(-0.5) * math.tanh(cell), cell), rel=1e-13)


@each_kind
def test_clip_changes_the_result_and_an_infinite_one_does_not(kind):
    call = make_call(kind)
    call.with_attributes(clip=0.25).check()
    assert not torch.allclose(call.with_attributes(clip=0.25).run()[0], call.run()[0], atol=0.01)
    assert_same(call.with_attributes(clip=math.inf).run(), call.run())


def test_input_forget_replaces_the_forget_gate():
    _, c = one_lstm_step(i=1, o=0, f=-5, c=2, cell=3, input_forget=True)
    assert c == pytest.approx((1 - sigmoid(1)) * 3 + sigmoid(1) * math.tanh(2), rel=1e-13)


@each_kind
@pytest.mark.parametrize("spell", [str.lower, str.upper, str.swapcase])
def test_activation_names_in_any_letter_case(kind, spell):
    names = [*DEFAULT_ACTIVATIONS[kind][1:], "LeakyRelu"]
    respelt = make_call(kind, activations=[spell(name) for name in names])
    assert_same(respelt.run(), make_call(kind, activations=names).run())


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_a_one_direction_rnn_uses_the_first_of_two_activations(direction):
    call = make_call("rnn", direction=direction, activations=["Relu"])
    assert_same(call.with_attributes(activations=["Relu", "Tanh"]).run(), call.run())


@pytest.mark.parametrize(
    ("alphas", "betas", "g", "h"),
    [
        pytest.param([0.5, 3.0], [0.25], (0.5,), (3, 0.25), id="in order"),
        pytest.param([0.5], None, (0.5,), (1, 0), id="short"),
        pytest.param([], [], (0.01,), (1, 0), id="empty"),
        pytest.param([0.5, 3.0, 9.0], [0.25, 9.0], (0.5,), (3, 0.25), id="surplus"),
    ],
)
def test_alpha_and_beta_go_only_to_activations_that_take_them(alphas, betas, g, h):
    actual = one_lstm_step(
        *(0, 0, 0, -2),
        cell=0,
        activations=["Sigmoid", "LeakyRelu", "Affine"],
        activation_alpha=alphas,
        activation_beta=betas,
    )
    cell = 0.5 * g[0] * -2
    assert actual == pytest.approx((0.5 * (h[0] * cell + h[1]), cell), rel=1e-13)


@pytest.mark.parametrize(("alphas", "slope"), [([0.25, 0.5], 0.5), ([0.25], 0.25)])
def test_an_rnn_list_of_two_values_has_one_for_each_direction(alphas, slope):
    ones = torch.ones(2, 1, 1)
    _, h = onnxrnn.rnn(
        *(-ones[:1], ones, ones),
        direction="bidirectional",
        activations=["Relu", "LeakyRelu"],
        activation_alpha=alphas,
    )
    assert h.flatten().tolist() == [0, -slope]


@each_kind
@each_direction
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_each_row_runs_as_if_alone_for_its_length(kind, direction, dtype):
    lengths = np.array([2, 5, 1, 4], dtype)
    call = make_call(kind, T=6, N=4, direction=direction).with_inputs(sequence_lens=lengths)
    Y, *states = call.run()
    for row, length in enumerate(lengths):
        own = {k: v[:, [row]] for k, v in call.inputs.items() if k.startswith("initial")}
        alone = call.with_inputs(X=call.inputs["X"][:length, [row]], sequence_lens=None, **own)
        assert_matches([Y[:length, :, [row]], *(s[:, [row]] for s in states)], alone.expected())
        assert not Y[length:, :, row].any()


@each_kind
@each_direction
@each_batch
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_padding_is_never_read(kind, direction, N, filler):
    call = make_call(kind, T=5, N=N, direction=direction)
    call = call.with_inputs(sequence_lens=np.arange(N) * 2 % 5)
    is_padding = np.arange(5)[:, None] >= call.inputs["sequence_lens"]
    spoilt = call.with_inputs(X=np.where(is_padding[..., None], filler, call.inputs["X"]))
    assert_same(spoilt.run(), call.run())


@each_kind
@each_direction
@pytest.mark.parametrize("lengths", [[3, 0, 4], [0, 0, 0]], ids=str)
def test_a_row_of_length_zero_ends_in_zero_states(kind, direction, lengths):
    call = make_call(kind, direction=direction).with_inputs(sequence_lens=lengths)
    call.check()
    assert not any(output[..., 1, :].any() for output in call.run())


@each_kind
@each_direction
def test_layout_one_puts_the_batch_first_everywhere(kind, direction):
    call = make_call(kind, direction=direction)
    Y, *states = call.run()
    swapped = {k: v.swapaxes(0, 1) for k, v in call.inputs.items() if k[0] in "Xi"}
    actual = call.with_inputs(**swapped).with_attributes(layout=1).run()
    assert_same(actual, (Y.permute(2, 0, 1, 3), *(state.transpose(0, 1) for state in states)))


@each_kind
def test_hidden_size_is_optional(kind):
    assert_same(make_call(kind, H=7, hidden_size=7).run(), make_call(kind, H=7).run())


@each_kind
@each_batch
@pytest.mark.parametrize("clip", [None, 1.0])
def test_nan_spreads_forward_in_its_own_row_only(kind, N, clip):
    call = make_call(kind, N=N, optional=["B"], clip=clip)
    call.inputs["X"][2, 1, 0] = np.nan
    Y, *states = call.run()
    assert Y[2:, :, 1].isnan().all()
    assert all(state[:, 1].isnan().all() for state in states)
    call.check()


@each_kind
@each_batch
@pytest.mark.parametrize("name", ["W", "R", "B", "initial_h"])
def test_nan_in_any_other_input_reaches_the_outputs(kind, N, name):
    call = make_call(kind, N=N)
    call.inputs[name].flat[0] = np.nan
    assert call.run()[1].isnan().any()
    call.check()


@each_kind
@pytest.mark.parametrize("name", ["B", "initial_h"])
def test_an_absent_input_means_zeros(kind, name):
    call = make_call(kind)
    zeroed = call.with_inputs(**{name: np.zeros_like(call.inputs[name])})
    assert_matches(call.with_inputs(**{name: None}).run(), zeroed.expected())


@each_kind
@each_direction
@pytest.mark.parametrize("layout", [0, 1])
def test_without_sequences_y_has_no_steps_and_the_states_are_the_same(kind, direction, layout):
    call = make_call(kind, T=40, direction=direction, layout=layout)
    Y, *states = call.run()
    empty, *same_states = call.with_attributes(return_sequences=False).run()
    assert empty.shape == Y.narrow(layout, 0, 0).shape
    assert_same(same_states, states)


@each_kind
def test_streaming_in_pieces_equals_one_call(kind):
    call = make_call(kind, T=40, optional=["B", "initial_h", "initial_c", "P"])
    tensors, pieces = call.tensors(), []
    for piece in tensors["X"].split([1, 2, 30, 7]):
        Y, *states = call.apply(tensors | {"X": piece})
        tensors |= dict(zip(["initial_h", "initial_c"], states, strict=False))
        pieces.append(Y)
    assert_matches([torch.cat(pieces), *states], call.expected())
