"""The two operators behind `onnxrnn.nd4j` against finite differences."""

import pytest
import torch

CLIPS = {"cell_clip": 0.75, "forget_bias": 1.0, "return_gates": True}


def extended_lstm(X, W, R, B, *rest, **options):
    return torch.ops.onnxrnn.extended_lstm(X, W, R, B, torch.tensor([3, 2]), *rest, **options)


def lstm_shapes(H, Q):
    return [(3, 2, 2), (4 * H, 2), (4 * H, Q), (4 * H,), (2, Q), (2, H), (3 * H,)]


def sru_shapes(D, K):
    return [(3, 2, D * K), (D, 3 * K, D * K), (D, 2 * K), (2, D * K), (2, D * K)]


CALLS = {
    "gates": (extended_lstm, lstm_shapes(2, 2), CLIPS),
    "down": (extended_lstm, [*lstm_shapes(3, 2), (2, 3)], CLIPS | {"projection_clip": 0.25}),
    "up": (extended_lstm, [*lstm_shapes(2, 3), (3, 2)], CLIPS),
    "sru": (torch.ops.onnxrnn.sru, sru_shapes(1, 3), {}),
    "sru-bidirectional": (torch.ops.onnxrnn.sru, sru_shapes(2, 2), {"bidirectional": True}),
}


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(name):
    op, shapes, options = CALLS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*tensors):
        return op(*tensors, **options)

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
