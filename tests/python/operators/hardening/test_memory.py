"""How much memory calls take and keep, as Linux counts it. Figures are in MiB."""

import json
import sys

import pytest

from support.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PROBE = """
import sys
sys.path.insert(0, "tests/python")
from operators.hardening import memory_probes
memory_probes.main()
"""


def measure(*probes):
    # A fixed threshold makes glibc give large blocks back, so that what is resident is in use.
    return json.loads(run_python("-c", PROBE, *probes, MALLOC_MMAP_THRESHOLD_="131072"))


@pytest.fixture(scope="module")
def measured():
    return measure()


@pytest.mark.slow
def test_100_000_streaming_calls_do_not_grow_memory():
    measured = measure("growth_while_streaming")
    # The smallest possible leak, 32 bytes a call, would be 3 MiB, or 1.2 in the shorter runs.
    assert max(measured["growth_while_streaming"].values()) < 1, measured["growth_while_streaming"]


def test_training_steps_free_their_records(measured):
    assert measured["growth_while_training"] < 1


def test_memory_beyond_inputs_and_outputs_at_200_000_steps(measured):
    assert max(measured["beyond_the_outputs"].values()) < 32, measured["beyond_the_outputs"]
    assert measured["without_sequences"] < 4  # Y would have taken 98


def test_memory_grows_linearly_with_the_length(measured):
    for name, (short, long) in measured["peaks_by_length"].items():
        assert short > 1 and 7 < long / short < 13, (name, short, long)


def test_a_thread_keeps_at_most_64_mib(measured):
    assert max(measured["kept_after_each_call"]) < 64 + 2, measured["kept_after_each_call"]


def test_under_a_memory_cap_a_call_raises_and_the_next_one_works(measured):
    for name, report in measured["errors_under_a_cap"].items():
        assert all("allocate" in error for error in report["errors"]), (name, report)
        assert report["recovered"], name
