"""Python's signal handlers run during a long call, and one that raises ends it."""

import signal
from contextlib import contextmanager

import pytest
import torch

import onnxrnn
from support.cases import route


@contextmanager
def handling_an_alarm(handler):
    previous = signal.signal(signal.SIGALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_REAL, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def press_ctrl_c():
    raise KeyboardInterrupt


def weights(H, D=1):
    return [(torch.rand(D, 4 * H, H) / H).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("N, H, D", [(1, 8, 1), (1, 600, 1), (40, 64, 2)])
def test_a_call_that_would_take_days_ends(N, H, D, threads, set_threads):
    set_threads(threads)
    x, direction = torch.ones(1, 1, H).expand(2**40, N, H), ["forward", "bidirectional"][D - 1]
    W, R = weights(H, D)
    with torch.no_grad(), pytest.raises(KeyboardInterrupt), handling_an_alarm(press_ctrl_c):
        onnxrnn.lstm(x, W, R, direction=direction, return_sequences=False)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_backward_pass_ends(threads, set_threads):
    set_threads(threads)
    W, R = weights(1024)
    loss = onnxrnn.lstm(torch.ones(100, 32, 1024), W, R)[1].sum()
    with pytest.raises(KeyboardInterrupt), handling_an_alarm(press_ctrl_c):
        loss.backward()
    assert W.grad is None


def test_the_portable_loop_ends():
    W, R = weights(2)
    with route("portable"), torch.no_grad(), pytest.raises(KeyboardInterrupt) as raised:
        x = torch.ones(200_000, 1, 2)
        with handling_an_alarm(press_ctrl_c):
            onnxrnn.lstm(x, W, R)
    assert any("_ops.py" in str(entry.path) for entry in raised.traceback)


def test_a_handler_that_returns_may_use_the_operators_and_changes_nothing(set_threads):
    set_threads(2)
    (W, R), x, seen = weights(256), torch.rand(2000, 16, 256), []
    with torch.no_grad():
        expected, short = onnxrnn.lstm(x, W, R), onnxrnn.lstm(x[:20], W, R)
        with handling_an_alarm(lambda: seen.extend([onnxrnn.lstm(x[:20], W, R), 1e-310 * len(x)])):
            results = onnxrnn.lstm(x, W, R)
    torch.testing.assert_close((results, seen[0]), (expected, short), rtol=0, atol=0)
    assert seen[1] > 0  # denormals are not flushed there
