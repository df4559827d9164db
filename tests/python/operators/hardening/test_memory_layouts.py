"""Any strides and alignment, for every operator, forward and backward."""

import pytest
import torch

from operators.test_tensors import (
    column_major,
    every_other_element,
    inside_a_larger_tensor,
    lazily_negated,
    unaligned,
)
from support.cases import each_case, each_trainable, make_case
from support.comparison import assert_same
from support.gradients import assert_near, gradients, gradients_of, seed_for


def between_elements(tensor):
    """At an address that is not a multiple of the element's size."""
    memory = bytearray(tensor.numel() * tensor.element_size() + 1)
    moved = torch.frombuffer(memory, dtype=tensor.dtype, offset=1)
    return moved.view(tensor.shape).copy_(tensor)


each_view = pytest.mark.parametrize(
    "view",
    [
        column_major,
        every_other_element,
        inside_a_larger_tensor,
        unaligned,
        between_elements,
        lazily_negated,
    ],
)
# Few rows read the weights where they lie; many pack them.
SIZES = [(1, 2, 19, 21), (9, 7, 19, 21)]


@each_case
@each_view
def test_inputs(name, view):
    for sizes in SIZES:
        case = make_case(name, *sizes)
        tensors, expected = case.tensors(), case.run(torch.float64)
        views = {key: view(tensor) for key, tensor in tensors.items()}
        assert_near(case.apply(views), expected)
        for key in tensors:
            assert_near(case.apply(tensors | {key: views[key]}), expected)


@each_trainable
@each_view
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_training(name, view, dtype):
    case = make_case(name, *SIZES[1]).rounded(dtype)
    views = {key: view(tensor) for key, tensor in case.tensors(dtype).items()}
    leaves = [views[key].requires_grad_() for key in case.float_names]
    outputs = [output for output in case.apply(views) if output.numel()]
    found = torch.autograd.grad(outputs, leaves, [view(seed_for(output)) for output in outputs])
    assert_near(found, list(gradients(case, torch.float64).values()))


@each_case
@each_view
@pytest.mark.quick("*-lstm", "*-gru")
def test_inputs_of_bfloat16_products(name, view):
    """These take terms in pairs, which a row of odd length or at an odd place splits."""
    for sizes in [(1, 5, 33, 47), (1, 4, 31, 64), (12, 5, 34, 50), (12, 5, 2, 33)]:
        case = make_case(name, *sizes).rounded(torch.bfloat16)
        tensors, expected = case.tensors(torch.bfloat16), case.run(torch.float64)
        views = {key: view(tensor) for key, tensor in tensors.items()}
        assert_same(case.apply(tensors), expected, torch.bfloat16)
        assert_same(case.apply(views), expected, torch.bfloat16)


@each_case
@pytest.mark.parametrize("axis", [0, -2, -1])
def test_expanded_inputs(name, axis):
    for sizes in SIZES:
        case = make_case(name, *sizes)
        views = {
            key: tensor.narrow(axis if tensor.ndim > 1 else 0, 0, 1).expand(tensor.shape)
            for key, tensor in case.tensors(torch.float64).items()
        }
        dense = case.with_inputs(**{key: tensor.contiguous() for key, tensor in views.items()})
        assert_near(case.apply(views), dense.run(torch.float64))
        if case.op != "inference_lstm":
            for key in case.float_names:
                views[key].requires_grad_()
            assert_near(gradients_of(case.apply(views), views), gradients(dense, torch.float64))


@each_trainable
def test_expanded_output_gradients(name):
    case = make_case(name, *SIZES[1])
    tensors = case.tensors(grad=True)
    outputs, leaves = case.apply(tensors), [tensors[key] for key in case.float_names]
    dense = torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), True)
    assert_near(torch.autograd.grad(sum(output.sum() for output in outputs), leaves), dense)
