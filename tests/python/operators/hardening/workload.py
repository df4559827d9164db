"""Calls large enough to be shared between threads, and a digest of their results."""

import hashlib

from support.cases import ALL, make_case
from support.gradients import gradients

# T, N, I, H that threads share by hidden units, by rows, and by both.
SHARED_SIZES = {
    "units": (5, 1, 67, 301),
    "units-of-a-sweep": (10, 1, 7, 333),
    "units-of-a-batch": (4, 13, 45, 167),
    "rows": (23, 211, 19, 21),
    "rows-and-units": (12, 53, 70, 134),
}


def results_of(case):
    """The outputs, then the gradients if the operator has any."""
    return [*case.run(), *(() if case.op == "inference_lstm" else gradients(case).values())]


def digest(tensors):
    return hashlib.sha256(b"".join(t.contiguous().numpy().tobytes() for t in tensors)).hexdigest()


def digest_of_every_case():
    return digest([t for name in ALL for t in results_of(make_case(name, 6, 13, 45, 134))])
