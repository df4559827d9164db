"""Each activation: its values over the whole range, and its use in every position."""

import numpy as np
import pytest
import torch

import onnxrnn
from support.reference import ACTIVATIONS, DEFAULT_ACTIVATIONS
from support.samples import KINDS, make_call

each_activation = pytest.mark.parametrize("name", ACTIVATIONS)
each_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def activate(name, x, **attributes):
    """An activation of each element of x, through a one-unit RNN with an input weight of 1."""
    one = x.new_ones(1, 1, 1)
    return onnxrnn.rnn(x.view(1, -1, 1), one, 0 * one, activations=[name], **attributes)[
        0
    ].flatten()


@each_activation
@each_precision
def test_relative_accuracy_from_tiny_to_huge_arguments(name, dtype):
    sizes = np.concatenate([np.logspace(-25, 25, 501), np.linspace(0, 20, 801)])
    x = torch.tensor(np.concatenate([sizes, -sizes]), dtype=dtype)
    function, defaults = ACTIVATIONS[name]
    with np.errstate(all="ignore"):
        expected = function(x.double().numpy(), *(0.5, 0.25)[: len(defaults)])
    actual = activate(name, x, activation_alpha=[0.5], activation_beta=[0.25])
    limits = torch.finfo(dtype)
    np.testing.assert_allclose(actual, expected, rtol=8 * limits.eps, atol=limits.tiny / limits.eps)


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("Sigmoid", [0, 1]),
        ("Tanh", [-1, 1]),
        ("HardSigmoid", [0, 1]),
        ("Relu", [0, np.inf]),
        ("Elu", [-1, np.inf]),
        ("Softplus", [0, np.inf]),
    ],
)
@each_precision
def test_infinite_arguments_give_the_limits(name, limits, dtype):
    actual = activate(name, torch.tensor([-np.inf, np.inf], dtype=dtype))
    np.testing.assert_allclose(actual, limits, rtol=torch.finfo(dtype).eps, atol=1e-30)


@each_activation
@each_precision
@pytest.mark.parametrize("clip", [None, 1.0])
def test_nan_passes_through(name, dtype, clip):
    x = torch.tensor([0.5, np.nan, -0.5], dtype=dtype)
    actual = activate(name, x, activation_alpha=[0.5], activation_beta=[0.25], clip=clip)
    assert actual.isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LeakyRelu", [-0.02, 0.5, 2]),
        ("ThresholdedRelu", [0, 0, 2]),
        ("Elu", [np.exp(-2) - 1, 0.5, 2]),
        ("HardSigmoid", [0.1, 0.6, 0.9]),
        ("Affine", [-2, 0.5, 2]),
    ],
)
def test_default_alpha_and_beta(name, expected):
    x = torch.tensor([-2, 0.5, 2], dtype=torch.float64)
    np.testing.assert_allclose(activate(name, x), expected, rtol=1e-14)


@each_precision
def test_thresholded_relu_passes_alpha_itself(dtype):
    x = torch.tensor([0.499, 0.5, 0.501], dtype=dtype)
    actual = activate("ThresholdedRelu", x, activation_alpha=[0.5])
    assert actual.tolist() == [0, 0.5, x[2].item()]


@each_precision
def test_softplus_is_finite_for_large_arguments(dtype):
    x = torch.tensor([100, 1000, 1e30], dtype=dtype)
    assert torch.equal(activate("Softplus", x), x)


@each_activation
@pytest.mark.parametrize("kind", KINDS)
def test_in_each_position_of_each_direction(kind, name):
    defaults = DEFAULT_ACTIVATIONS[kind] * 2
    for position in range(len(defaults)):
        make_call(
            kind,
            *(3, 2, 5, 19),
            direction="bidirectional",
            activations=[*defaults[:position], name, *defaults[position + 1 :]],
            activation_alpha=[0.375],
            activation_beta=[0.625],
        ).check()
