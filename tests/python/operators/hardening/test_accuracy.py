"""The accuracy that the fast kernels promise."""

import numpy as np
import pytest
import torch

from support.cases import make_case, route
from support.samples import make_call


@pytest.mark.parametrize("N", [1, 8])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("lstm", {}), ("gru", {}), ("gru", {"linear_before_reset": True}), ("rnn", {})],
)
def test_a_thousand_steps_against_numpy(kind, attributes, N):
    call = make_call(kind, 1000, N, 128, 128, optional=["B", "initial_h"], **attributes)
    for output, expected in zip(call.run(), call.expected(), strict=True):
        assert np.abs(output.numpy() - expected).max() <= 2e-6


@pytest.mark.parametrize("name", ["nn_lstm", "nn_gru", "nn_rnn", "extended_lstm", "sru"])
def test_a_thousand_steps_of_the_other_layers(name, set_threads):
    set_threads(1)
    case = make_case(name, 1000, 2, 128, 128).smooth().without_lengths()
    with route("portable"):
        expected = case.run(torch.float64)
    torch.testing.assert_close(case.run(), expected, rtol=0, atol=2e-6, check_dtype=False)


def test_tanh_near_zero():
    magnitudes = torch.logspace(-30, 0, 20_000)
    x = torch.cat([magnitudes, -magnitudes]).view(1, -1, 1)
    one = torch.ones(1, 1, 1)
    _, h = torch.ops.onnxrnn.rnn(x, one, one)
    np.testing.assert_allclose(h.numpy(), np.tanh(x.double().numpy()), rtol=1e-6, atol=0)
