"""The same bits from any number of threads, of any kind, and no deadlock."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from operators.hardening.workload import SHARED_SIZES, digest, digest_of_every_case, results_of
from support.cases import ALL, each_case, make_case
from support.gradients import assert_identical
from support.processes import run_python

# A deadlock ends the process with a traceback, in place of hanging the test run.
PRELUDE = """
import faulthandler, sys
faulthandler.dump_traceback_later(240, exit=True)
sys.path.insert(0, "tests/python")
import torch
from operators.hardening.workload import digest_of_every_case
"""

IN_DATALOADER_WORKERS = """
def digests_from_workers():
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=2, multiprocessing_context="fork", timeout=200,
        collate_fn=lambda _: digest_of_every_case(),
    )
    print(*loader)

digests_from_workers()
torch.set_num_threads(2)
print(digest_of_every_case())
digests_from_workers()
"""

NESTED = """
import ctypes

@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def work(_):
    torch.set_num_threads(4)
    sys.stdout.write(digest_of_every_case() + "\\n")

ctypes.CDLL(sys.argv[1]).GOMP_parallel(work, None, 2, 0)
"""


@pytest.fixture(scope="module")
def expected_digest():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    result = digest_of_every_case()
    torch.set_num_threads(before)
    return result


@each_case
@pytest.mark.parametrize("shared", SHARED_SIZES)
@pytest.mark.quick("*-lstm-busy", "*-gru", "*-nn_lstm-projected", "*-sru")
def test_the_same_bits_on_any_number_of_threads(name, shared, set_threads):
    set_threads(1)
    ragged = make_case(name, *SHARED_SIZES[shared])
    cases = [ragged, ragged.without_lengths()] if ragged.lengths_name else [ragged]
    expected = [digest(results_of(case)) for case in cases]
    for threads in (2, 3, 8, 16):
        set_threads(threads)
        assert [digest(results_of(case)) for case in cases] == expected, threads


@pytest.mark.parametrize("threads", [1, 2])
def test_four_python_threads_at_once(threads, set_threads):
    set_threads(threads)
    cases = [make_case(name, 12, N, 40, 70) for name in ALL for N in (1, 9)]
    expected = [results_of(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        assert_identical(list(pool.map(results_of, cases * 3)), expected * 3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
@pytest.mark.slow
def test_forked_dataloader_workers_before_and_after_the_parent_uses_threads(expected_digest):
    assert run_python("-c", PRELUDE + IN_DATALOADER_WORKERS).split() == [expected_digest] * 5


def test_fewer_threads_than_torch_believes(expected_digest):
    script = PRELUDE + "torch.set_num_threads(8); print(digest_of_every_case())"
    assert run_python("-c", script, OMP_THREAD_LIMIT="1").split() == [expected_digest]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.slow
def test_many_threads_on_one_core(expected_digest):
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    script = pin + PRELUDE + "torch.set_num_threads(32); print(digest_of_every_case())"
    assert run_python("-c", script).split() == [expected_digest]


@pytest.mark.slow
def test_inside_a_parallel_region(expected_digest):
    maps = Path("/proc/self/maps")
    loaded = maps.read_text().split() if maps.exists() else []
    runtime = next((path for path in loaded if "libgomp" in path), None)
    if runtime is None:
        pytest.skip("torch does not use GNU's OpenMP runtime")
    assert run_python("-c", PRELUDE + NESTED, runtime).split() == [expected_digest] * 2
