"""First and second derivatives against finite differences."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

from support.cases import each_trainable, from_call, make_case
from support.reference import ACTIVATIONS
from support.samples import KINDS, make_call
from support.strategies import calls

small_calls = calls(steps=4, batch=3, sizes=st.sampled_from([1, 2, 3, 5]))


def function_and_inputs(case):
    torch.manual_seed(0)  # the checks draw random directions
    tensors = case.tensors(torch.float64, grad=True)
    return case.function_of(case.float_names, tensors), [tensors[n] for n in case.float_names]


@settings(max_examples=150)
@given(small_calls)
def test_first_derivatives_over_attribute_combinations(call):
    assume(call.is_well_conditioned())
    assert gradcheck(*function_and_inputs(from_call(call)), atol=1e-7, rtol=1e-5, fast_mode=True)


@settings(max_examples=50)
@given(small_calls)
@pytest.mark.slow
def test_second_derivatives_over_attribute_combinations(call):
    assume(call.is_well_conditioned())
    assert gradgradcheck(
        *function_and_inputs(from_call(call)),
        atol=1e-7,
        rtol=1e-5,
        fast_mode=True,
        check_undefined_grad=False,
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_in_every_role(kind, activation):
    count = {"lstm": 3, "gru": 2, "rnn": 1}[kind]
    call = make_call(
        *(kind, 3, 2, 2, 3),
        activations=[activation] * count,
        activation_alpha=[0.125] * count,
        activation_beta=[0.75] * count,
    )
    assert gradcheck(*function_and_inputs(from_call(call)), atol=1e-7, rtol=1e-5)


@each_trainable
def test_the_whole_jacobian(name):
    assert gradcheck(*function_and_inputs(make_case(name, 3, 2, 2, 3)), atol=1e-7, rtol=1e-5)


@each_trainable
@pytest.mark.quick("lstm-busy", "gru", "rnn", "sru")
def test_forward_mode_and_batched_gradients(name):
    assert gradcheck(
        *function_and_inputs(make_case(name, 3, 2, 2, 3)),
        fast_mode=True,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


@each_trainable
@pytest.mark.quick("lstm-busy", "gru", "rnn", "sru")
def test_second_derivatives_in_both_modes(name):
    assert gradgradcheck(
        *function_and_inputs(make_case(name, 3, 2, 2, 3)),
        fast_mode=True,
        check_fwd_over_rev=True,
        check_batched_grad=True,
    )
