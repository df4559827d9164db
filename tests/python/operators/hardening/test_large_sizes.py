"""Sizes beyond 32 bits work, and sizes beyond the machine raise."""

import os

import pytest
import torch

from operators.hardening.oversize import EVERY_OP, stretched, widened, with_rows
from support.cases import make_case
from support.gradients import assert_near, gradients, seed_for

each_op = pytest.mark.parametrize("name", EVERY_OP)
TOO_LARGE = r"(?i)allocate|overflow|too large"
on_request = pytest.mark.skipif(
    os.environ.get("ONNXRNN_LARGE_TESTS") != "1", reason="needs 15 GiB: set ONNXRNN_LARGE_TESTS=1"
)


@each_op
@pytest.mark.parametrize("count", [2**48, 2**57])
def test_too_many_steps_or_rows(name, count):
    case = make_case(name, 1, 1, 9, 9)
    for tensors in (stretched(case, count), stretched(case, count, True), with_rows(case, count)):
        with pytest.raises(RuntimeError, match=TOO_LARGE):
            case.apply(tensors)


@each_op
def test_weights_too_large_to_pack(name):
    case = make_case(name, 1, 2, 9, 9)
    with pytest.raises(RuntimeError, match=TOO_LARGE):
        case.apply(widened(case, 2**21))


def test_records_too_large_to_keep():
    case = make_case("lstm", 1, 1, 9, 9).with_attributes(return_sequences=False)
    with pytest.raises(RuntimeError, match=TOO_LARGE):
        case.apply(stretched(case, 2**57, grad=True))


@pytest.mark.parametrize("size", [2**40, 2**62])
def test_empty_tensors_with_enormous_sizes(size):
    nothing = torch.empty(1, 0, 0)
    with pytest.raises(RuntimeError, match=r"\bR\b"):
        torch.ops.onnxrnn.lstm(torch.empty(1, 1, 0), nothing, torch.empty(1, 0, size))
    weights = torch.zeros(1, 4, 1)
    y, _, _ = torch.ops.onnxrnn.lstm(torch.empty(size, 0, 1), weights, weights)
    assert y.shape == (size, 1, 0, 1)


@on_request
@each_op
def test_strides_beyond_32_bits(name):
    case = make_case(name, 3, 3, 19, 21).smooth()
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16)  # few of its pages are touched
    tensors = case.tensors(torch.bfloat16)
    for key in case.float_names:
        for axis, size in enumerate(tensors[key].shape):
            strides = list(tensors[key].stride())
            strides[axis] = 2**32 // max(size - 1, 1) + 1
            far = memory.as_strided(tensors[key].shape, strides).copy_(tensors[key])
            torch.testing.assert_close(case.apply(tensors | {key: far}), case.apply(tensors))


@on_request
@pytest.mark.parametrize("name", ["lstm", "rnn", "sru"])
def test_sequences_of_more_than_2_31_elements(name):
    rows, steps = 2**14, 2**13 + 1
    case = make_case(name, steps, 1, 16, 16).without_lengths()
    tensors = case.tensors(torch.bfloat16)
    many = {
        key: tensor.expand([rows if axis == "N" else -1 for axis in case.axes[key]]).contiguous()
        for key, tensor in tensors.items()
    }
    assert many[case.x_name].numel() > 2**31
    outputs = case.apply(many)
    for output, alone, axes in zip(outputs, case.apply(tensors), case.output_axes, strict=True):
        for row in (0, rows - 1):
            torch.testing.assert_close(output.narrow(axes.index("N"), row, 1), alone)


@on_request
def test_records_of_more_than_2_31_elements():
    rows, steps = 2**14, 2**13 + 1
    case = make_case("rnn", steps, 1, 1, 16).without_lengths()
    case = case.with_attributes(return_sequences=False)
    tensors = with_rows(case, rows)
    x = tensors["X"].contiguous().requires_grad_()
    _, h = case.apply(tensors | {"X": x})
    (found,) = torch.autograd.grad(h, x, seed_for(h[:, :1]).expand_as(h))
    expected = gradients(case, torch.float64, needed=["X"])["X"]
    assert expected.any()
    assert_near([found[:, :1], found[:, -1:]], [expected] * 2)
