"""The fused backward's numbers, against float64 autograd."""

from itertools import combinations

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from support.cases import each_ragged, each_trainable, from_call, make_case
from support.comparison import assert_same
from support.gradients import (
    assert_identical,
    assert_near,
    expected_gradients,
    gradients,
    gradients_of,
)
from support.samples import DTYPES
from support.strategies import calls

# T, N, I, H either side of the driver's edges: 192 rows a batch, 320 rows a chunk, a depth of
# 320 in a product, and 96 units a strip.
EDGES = {
    "one-of-each": (1, 1, 1, 1),
    "one-row": (7, 1, 33, 17),
    "full-batch": (3, 192, 3, 5),
    "two-batches": (4, 193, 9, 7),
    "three-batches": (3, 389, 5, 9),
    "full-chunk": (20, 16, 7, 15),
    "several-chunks": (47, 21, 13, 19),
    "deep-input": (3, 7, 321, 23),
    "two-strips": (5, 13, 17, 97),
    "deep-state": (3, 5, 11, 323),
    "every-edge": (4, 197, 323, 101),
}
# Likewise for bfloat16 products, which need 4 rows and 32 units, and take terms in pairs.
ROUNDED_EDGES = [(1, 4, 1, 32), (47, 21, 13, 47), (3, 7, 641, 49), (3, 5, 11, 323), (4, 197, 9, 97)]


def subsets(items):
    return [chosen for size in range(len(items)) for chosen in combinations(items, size + 1)]


@settings(max_examples=200)
@given(calls(), st.sampled_from(DTYPES))
@pytest.mark.slow
def test_attribute_combinations_at_odd_sizes(call, dtype):
    assume(call.is_well_conditioned(dtype) and not call.may_round(dtype))
    case = from_call(call).rounded(dtype)
    found = gradients(case, dtype)
    assert all(gradient.dtype == dtype for gradient in found.values())
    assert_near(found, expected_gradients(case))


@each_trainable
@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.quick("*-lstm-busy", "*-gru", "*projected", "*-sru")
def test_across_the_drivers_edges(name, edge):
    ragged = make_case(name, *EDGES[edge]).smooth()
    for case in (ragged, ragged.without_lengths()):
        expected = expected_gradients(case)
        for dtype in (torch.float32, torch.float64):
            assert_near(gradients(case, dtype), expected)


@each_trainable
@pytest.mark.parametrize("sizes", ROUNDED_EDGES, ids=str)
@pytest.mark.quick("*-lstm-busy", "*-gru")
def test_bfloat16_products(name, sizes):
    """They round h and the gates' gradients, which could move a sum across a kink."""
    case = make_case(name, *sizes).smooth().rounded(torch.bfloat16)
    assert_same(gradients(case, torch.bfloat16), expected_gradients(case), torch.bfloat16)


@each_trainable
def test_one_row_over_more_steps_than_a_chunk_holds(name):
    case = make_case(name, 323, 1, 3, 9).smooth()
    assert_near(gradients(case), expected_gradients(case))


@each_trainable
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(name, dtype):
    case = make_case(name, 9, 7, 19, 21).rounded(dtype)
    assert_near(gradients(case, dtype), expected_gradients(case))


@each_trainable
def test_every_subset_of_the_outputs(name):
    case = make_case(name, 5, 4, 9, 11)
    for used in subsets([index for index, output in enumerate(case.run()) if output.numel()]):
        assert_near(gradients(case, used=used), expected_gradients(case, used))


@each_trainable
def test_every_subset_of_the_inputs(name):
    case = make_case(name, 3, 3, 5, 9)
    everything = gradients(case)
    assert_near(everything, expected_gradients(case))
    choices = subsets(case.float_names)
    if len(choices) > 600:  # two directions' tensors: few of them, or nearly all
        choices = [c for c in choices if not 2 < len(c) < len(case.float_names) - 2]
    for needed in choices:
        found = gradients(case, needed=needed)
        assert all(torch.equal(found[key], everything[key]) for key in needed), needed


@pytest.mark.parametrize("name", ["lstm-busy", "gru", "rnn"])
def test_without_sequences(name):
    case = make_case(name, 9, 4)
    states = range(1, len(case.output_axes))
    found = gradients(case.with_attributes(return_sequences=False))
    assert_near(found, expected_gradients(case, states))


@each_ragged
@pytest.mark.parametrize("filler", [float("nan"), float("inf")])
def test_padding_gets_zero_and_reaches_no_gradient(name, filler):
    case = make_case(name, 6, 5, 9, 11).with_lengths([2, 0, 5, 1, 4])
    clean = gradients(case)
    assert_near(clean, expected_gradients(case))
    assert not clean[case.x_name][case.padding()].any()

    spoilt = case.tensors()
    spoilt[case.x_name][case.padding()] = filler
    for state in set(case.float_names) - {case.x_name, *case.weight_names}:
        spoilt[state].select(case.axes[state].index("N"), 1).fill_(filler)
    for key in case.float_names:
        spoilt[key].requires_grad_()
    assert_identical(gradients_of(case.apply(spoilt), spoilt), clean)


@each_ragged
def test_nan_in_the_gradient_of_padded_outputs_reaches_nothing(name):
    case = make_case(name, 6, 4).with_lengths([2, 0, 6, 1])
    tensors = case.tensors(grad=True)
    y, leaves = case.apply(tensors)[0], [tensors[key] for key in case.float_names]
    axes = case.output_axes[0]
    seed = torch.ones_like(y)
    clean = torch.autograd.grad(y, leaves, seed, retain_graph=True)
    by_step = seed.movedim((axes.index("T"), axes.index("N")), (0, 1))
    by_step[torch.arange(6)[:, None] >= tensors[case.lengths_name]] = torch.nan
    assert_identical(torch.autograd.grad(y, leaves, seed), clean)


@each_trainable
def test_a_backward_full_of_nan_leaves_nothing_behind(name):
    spoilt = make_case(name, 12, 9, 40, 40)
    gradients(spoilt.with_inputs(**{n: spoilt.inputs[n] * torch.nan for n in spoilt.float_names}))
    case = make_case(name, 5, 3, 9, 11)
    assert_near(gradients(case), expected_gradients(case))


@each_trainable
@pytest.mark.parametrize("empty", ["T", "N", "H"])
def test_nothing_to_compute_gives_zero_gradients(name, empty):
    case = make_case(name, **{empty: 0})
    zeros = {key: torch.zeros_like(case.inputs[key]) for key in case.float_names}
    assert_identical(gradients(case, torch.float64), zeros)


@each_ragged
def test_no_input_features(name):
    case = make_case(name, I=0)
    assert_near(gradients(case), expected_gradients(case))
