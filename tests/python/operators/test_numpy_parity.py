"""The operators against the float64 NumPy model, at sizes either side of every kernel boundary."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings

from support.samples import DIRECTIONS, DTYPES, KINDS, assert_matches, make_busy_call, make_call
from support.strategies import calls

CELLS = {
    "lstm": ("lstm", {"input_forget": False}),
    "coupled_lstm": ("lstm", {"input_forget": True}),
    "gru": ("gru", {"linear_before_reset": False}),
    "linear_gru": ("gru", {"linear_before_reset": True}),
    "rnn": ("rnn", {}),
}
each_cell = pytest.mark.parametrize(("kind", "flags"), CELLS.values(), ids=CELLS)

# T, N, I, H. Few rows of T x N run on unpacked weights and many on packed tiles. Products are
# blocked at a depth of 320 and at 192 batch rows, and inputs are projected 192 rows at a time.
BOUNDARY_SIZES = [
    (1, 1, 128, 128),
    (1, 1, 257, 259),
    (2, 1, 515, 3),
    (1, 17, 33, 70),
    (3, 2, 255, 256),
    (13, 3, 256, 255),
    (11, 5, 257, 257),
    (7, 7, 3, 515),
    (5, 9, 530, 19),
    (70, 1, 65, 129),
    (431, 1, 5, 9),
    (67, 7, 9, 20),
    (5, 97, 6, 17),
    (3, 193, 4, 9),
    (3, 211, 17, 33),
    (2, 419, 7, 5),
    (2, 205, 260, 261),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_random_calls(kind, dtype):
    @settings(max_examples=100 if dtype == torch.float32 else 30)
    @given(calls([kind]))
    def check(call):
        assume(call.is_well_conditioned(dtype))
        call.check(dtype)

    check()


@each_cell
@pytest.mark.parametrize("sizes", BOUNDARY_SIZES, ids=str)
def test_sizes_across_block_boundaries(kind, flags, sizes):
    make_call(kind, *sizes, optional=["B"], **flags).check()
    make_busy_call(kind, *sizes, **flags).check()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@each_cell
@pytest.mark.parametrize("sizes", [(1, 2, 259, 261), (9, 5, 259, 261), (3, 211, 9, 11)], ids=str)
def test_other_dtypes_across_block_boundaries(kind, flags, sizes, dtype):
    make_call(kind, *sizes, direction="reverse", **flags).check(dtype)


@each_cell
@pytest.mark.parametrize("steps", [1, 12], ids=["unpacked", "packed"])
def test_every_small_hidden_size_and_batch(kind, flags, steps):
    for H in range(1, 68):
        make_call(kind, steps, 1 + H % 13, 68 - H, H, seed=H, **flags).check()


@each_cell
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("sizes", [(1, 1, 300, 300), (24, 1, 40, 300), (9, 37, 70, 90)], ids=str)
def test_any_thread_count(kind, flags, direction, sizes, set_threads):
    call = make_call(kind, *sizes, direction=direction, **flags)
    expected = call.expected()
    for threads in (1, 2, 3):
        set_threads(threads)
        assert_matches(call.run(), expected)


@each_cell
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_sequence_that_reads_r_once_for_two_steps(kind, flags, dtype):
    # Each H ends in a part of a vector and of a block. The sweep may end on either parity.
    for H, length in [(145, 9), (163, 10), (221, 11)]:
        call = make_call(kind, 11, 1, 5, H, direction="bidirectional", **flags)
        call.with_inputs(sequence_lens=[length]).check(dtype)


@each_cell
def test_a_ragged_batch_that_shrinks_to_one_row(kind, flags):
    lengths = np.random.default_rng(0).integers(0, 6, 230)
    lengths[[7, 150]] = 60, 31
    call = make_call(kind, 64, 230, 5, 19, direction="bidirectional", **flags)
    call.with_inputs(sequence_lens=lengths).check()


@each_cell
def test_the_path_that_records_gradients_gives_the_same_outputs(kind, flags):
    for call in (make_call(kind, **flags), make_busy_call(kind, **flags)):
        call = call.with_inputs(sequence_lens=[2, 0, 4])
        tensors = call.tensors()
        tensors["W"].requires_grad_()
        assert_matches(call.apply(tensors), call.expected())
