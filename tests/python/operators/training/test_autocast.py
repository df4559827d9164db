"""Autocast: the layers run in the lower precision, and gradients come back in the inputs' own."""

import pytest
import torch

from support.cases import DEVICES, each_trainable_op, make_case
from support.gradients import assert_near, expected_gradients, gradients_of, loss_of

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
    pytest.mark.usefixtures("exact_gpu_arithmetic"),
]


def assert_close_in(dtype, device, name, found, expected):
    if device == "cuda" and name.startswith("nn_"):  # cuDNN rounds the state at every step
        loose = 16 * torch.finfo(dtype).eps
        torch.testing.assert_close(
            found, expected, rtol=loose, atol=loose, check_device=False, check_dtype=False
        )
    else:
        assert_near(found, expected, dtype)


@each_trainable_op
def test_training(name, device, dtype):
    case = make_case(name).smooth()
    tensors = case.tensors(device=device, grad=True)
    with torch.autocast(device, dtype):
        outputs = case.apply(tensors)
    found = gradients_of(outputs, tensors)
    assert {output.dtype for output in outputs} == {dtype}
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    rounded = case.rounded(dtype)
    assert_close_in(dtype, device, name, outputs, rounded.run(torch.float64))
    assert_close_in(dtype, device, name, found, expected_gradients(rounded))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_inside_the_region(device, dtype, create_graph):
    case = make_case("gru")
    tensors = case.tensors(device=device, grad=True)
    with torch.autocast(device, dtype):
        found = gradients_of(case.apply(tensors), tensors, create_graph=create_graph)
    assert_near(found, expected_gradients(case.rounded(dtype)), dtype)


def test_inputs_of_mixed_precision(device, dtype):
    case = make_case("lstm-peepholes").rounded(dtype)
    tensors = case.tensors(device=device)
    with torch.autocast(device, dtype):
        outputs = case.apply(tensors | {"X": tensors["X"].to(dtype)})
    assert_near(outputs, case.run(torch.float64), dtype)


def test_float64_is_left_alone(device, dtype):
    case = make_case("lstm-peepholes")
    with torch.autocast(device, dtype):
        outputs = case.apply(case.tensors(torch.float64, device))
    assert_near(outputs, case.run(torch.float64), torch.float64)


def test_under_torch_func(device, dtype):
    case = make_case("lstm-peepholes")
    tensors = case.tensors(device=device)

    def loss(W):
        with torch.autocast(device, dtype):
            outputs = case.apply(tensors | {"W": W})
        assert outputs[0].dtype == dtype
        return loss_of(outputs)

    expected = expected_gradients(case.rounded(dtype))["W"]
    assert_near([torch.func.grad(loss)(tensors["W"])], [expected], dtype)
