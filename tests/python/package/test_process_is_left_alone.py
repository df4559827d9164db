"""No tool changes what the rest of the process, or another thread, relies on."""

import io
import logging
import os
import pickle
import sys
import threading
import warnings
from collections import Counter

import pytest
import torch
from onnx import parser
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import onnxrnn
from onnxrnn._process.quiet import quietly
from onnxrnn._torch.rehearsal import Rehearsal
from support.marks import needs_torchscript
from support.processes import run_python
from support.shared_data import REPOSITORY

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
NOISY_FRAME = """g (float[N] x, float[N] s) => (y, n) {
    noise = RandomNormalLike(x)  n = Add(x, noise)  y = Add(n, s) }"""
BRANCH_ON_DATA = """g (float[N] x, int64[1] k) => (y) {
    zero = Constant<value_ints = [0]>()  part = Slice(x, zero, k)  y = Add(part, x) }"""


def converted(graph):
    return onnxrnn.convert(parser.parse_model(HEADER + graph))


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = onnxrnn.nn.GRU(2, 2)

    def forward(self, x):
        return self.layer(x + torch.randn_like(x))[0]


def plan(_):
    whole = onnxrnn.over_time(converted(NOISY_FRAME), {"s": "n"})
    return lambda: [repr(whole(torch.ones(0, n), torch.ones(n))) for n in range(1, 6)]


def fuse_a_loop(_):
    return lambda: onnxrnn.convert(REPOSITORY / "tests/python/models/keras/k3_gru_mask.onnx")


def freeze(_):
    graph = torch.fx.Graph()
    weight = graph.call_function(torch.rand, (64, 64))
    graph.output(graph.call_function(torch.matmul, (graph.placeholder("x"), weight)))
    return lambda: onnxrnn.freeze(torch.fx.GraphModule({}, graph))


def export(folder):
    module = converted(NOISY_FRAME)
    return lambda: onnxrnn.to_onnx(module, (torch.ones(3), torch.ones(3)), folder / "out.onnx")


def script(_):
    module = Noisy().eval()
    return lambda: onnxrnn.to_torchscript(module, (torch.ones(3, 1, 2),))


def settings():
    return {
        "warnings": list(warnings.filters),
        "logging": logging.root.manager.disable,
        "environment": dict(os.environ),
        "stderr": sys.stderr,
        "threads": torch.get_num_threads(),
        "dispatch mode": is_in_torch_dispatch_mode(),
    }


@pytest.fixture
def logging_is_disabled():
    logging.disable(logging.INFO)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.usefixtures("logging_is_disabled")
@pytest.mark.parametrize(
    "make", [plan, fuse_a_loop, freeze, export, pytest.param(script, marks=needs_torchscript)]
)
def test_another_thread_keeps_its_random_numbers_warnings_and_logs(make, tmp_path):
    work, failures, drawn = make(tmp_path), [], []
    log, logger = io.StringIO(), logging.getLogger(f"application.{make.__name__}")
    logger.addHandler(logging.StreamHandler(log))
    work()  # the packages that it imports change settings of their own

    def guarded():
        try:
            work()
        except Exception as error:
            failures.append(error)

    with warnings.catch_warnings(record=True, action="always") as caught:
        before, worker = settings(), threading.Thread(target=guarded)
        worker.start()
        while worker.is_alive() or not drawn:
            drawn.append(int(torch.randint(2**62, ())))
            warnings.warn("from the application", stacklevel=1)
            logger.error("from the application")
            assert sys.stderr is before["stderr"]
            worker.join(0.002)
        assert settings() == before
    assert failures == []
    if make is not export:  # in which torch itself puts the generator back
        assert len(set(drawn)) == len(drawn)
    assert log.getvalue().count("from the application") == len(drawn)
    assert Counter(str(each.message) for each in caught)["from the application"] == len(drawn)


@pytest.mark.parametrize("make", [fuse_a_loop, freeze, export])
def test_the_next_random_number_is_the_one_that_was_due(make, tmp_path):
    work, before = make(tmp_path), torch.get_rng_state()
    work()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("context", [quietly, Rehearsal])
def test_two_threads_may_leave_in_the_order_in_which_they_entered(context):
    before, turns = settings(), threading.Barrier(2)

    def second():
        turns.wait()
        with context():
            turns.wait()
            turns.wait()

    other = threading.Thread(target=second)
    other.start()
    with context():
        turns.wait()
        turns.wait()
    turns.wait()
    other.join()
    assert settings() == before


def test_only_the_quiet_thread_is_quiet():
    logger, handler = logging.getLogger("torch.a_test"), logging.StreamHandler(io.StringIO())
    logger.addHandler(handler)

    def speak(word):
        warnings.warn(word, stacklevel=1)
        logger.error(word)

    with warnings.catch_warnings(record=True, action="always") as caught:
        with quietly():
            speak("hushed")
            assert pickle.loads(pickle.dumps(warnings.filters))[0][1].match("any") is None
            other = threading.Thread(target=speak, args=["other"])
            other.start()
            other.join()
        speak("later")
    logger.removeHandler(handler)
    assert [str(each.message) for each in caught] == ["other", "later"]
    assert handler.stream.getvalue().split() == ["other", "later"]


def test_a_failed_attempt_at_free_axes_prints_nothing(tmp_path, capfd):
    with warnings.catch_warnings(action="ignore"):
        inputs = torch.ones(3), torch.tensor([3])
        onnxrnn.to_onnx(converted(BRANCH_ON_DATA), inputs, tmp_path / "out.onnx")
    assert "def forward" not in capfd.readouterr().err


AFTER_MAIN = f"""
import threading, onnx, torch, onnxrnn

def resident_mib():
    return int(open("/proc/self/statm").read().split()[1]) / 256

def serve():
    threading.main_thread().join()
    print(whole(torch.ones(3, 2), torch.ones(2))[0].shape)
    before = resident_mib()
    blocks, last = [torch.ones(2**21) for _ in range(20)], torch.ones(2**21)  # 8 MiB each
    del blocks
    print(resident_mib() - before < 40)

model = onnx.parser.parse_model({HEADER + NOISY_FRAME!r})
whole = onnxrnn.over_time(onnxrnn.convert(model), {{"s": "n"}})
threading.Thread(target=serve).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_planning_works_after_the_main_thread_and_leaves_freed_memory_to_the_system():
    assert run_python("-c", AFTER_MAIN).splitlines() == ["torch.Size([3, 2])", "True"]
