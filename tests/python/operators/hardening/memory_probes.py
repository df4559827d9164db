"""Measurements that need a process of their own. `main` prints them as JSON."""

import json
import resource
import sys
from functools import partial
from pathlib import Path

import torch

from operators.hardening.oversize import EVERY_OP, stretched, widened
from support.cases import make_case
from support.gradients import gradients


def status(field):
    """One of the kernel's figures for this process, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_during(function):
    """By how many MiB the resident memory rises, at its highest, and the function's result."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = status("VmRSS")
    result = function()
    return status("VmHWM") - before, result


def mebibytes(tensors):
    return sum(tensor.nbytes for tensor in tensors) / 2**20


def growth_over(calls, function):
    for _ in range(calls // 50):
        function()
    before = status("VmRSS")
    for _ in range(calls):
        function()
    return status("VmRSS") - before


def growth_while_streaming():
    growth = {}
    for name in EVERY_OP:
        case = make_case(name, 1, 1, 4, 4)
        arguments, keywords = case.split_arguments(case.tensors())
        calls = 100_000 if name == "lstm-busy" else 40_000
        growth[name] = growth_over(calls, partial(case.operator, *arguments, **keywords))
    return growth


def growth_while_training():
    case = make_case("lstm-busy", 8, 4, 16, 16)
    return growth_over(2000, lambda: gradients(case))


def beyond_the_outputs():
    extra = {}
    for name in ("lstm", "gru", "rnn", "nn_lstm", "extended_lstm", "sru"):
        # The LSTM has the sizes of the documented figure; narrower layers keep the others quick.
        case = make_case(name, 1, 8, *((64, 64) if name == "lstm" else (8, 8)))
        tensors = stretched(case, 200_000)
        peak, outputs = peak_during(lambda case=case, tensors=tensors: case.apply(tensors))
        extra[name] = peak - mebibytes(outputs)
    return extra


def without_sequences():
    case = make_case("lstm", 1, 8, 16, 16).with_attributes(return_sequences=False)
    return peak_during(lambda: case.apply(stretched(case, 200_000)))[0]


def peaks_by_length():
    def run(case, steps):
        if case.op == "inference_lstm":
            return case.apply(stretched(case, steps))
        return case.apply(stretched(case, steps, case.weight_names))[0].sum().backward()

    peaks = {}
    for name in EVERY_OP:
        case = make_case(name, 1, 1, 8, 8)
        run(case, 1000)
        peaks[name] = [peak_during(lambda c=case, T=T: run(c, T))[0] for T in (20_000, 200_000)]
    return peaks


def kept_after_each_call():
    """Calls that need ever more working memory, to well beyond what a thread may keep."""
    before, kept = status("VmRSS"), []
    for size in (256, 512, 768, 1024, 1280, 2048, 256):
        x, weights = torch.zeros(12, 8, size), torch.zeros(1, 1, 1).expand(1, 4 * size, size)
        torch.ops.onnxrnn.lstm(x.requires_grad_(), weights, weights)[0].sum().backward()
        kept.append(status("VmRSS") - before)
    return kept


def errors_under_a_cap():
    def error_of(function):
        try:
            function()
        except RuntimeError as error:
            return str(error)
        return "no error"

    cases = {name: make_case(name, 1, 2, 9, 9).without_lengths() for name in EVERY_OP}
    expected = {name: case.run() for name, case in cases.items()}
    gradients(cases["rnn"])
    cap = int((status("VmSize") + 512) * 2**20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    report = {}
    for name, case in cases.items():
        errors = [
            error_of(lambda case=case: case.apply(stretched(case, 50_000_000))),
            error_of(lambda case=case: case.apply(widened(case, 2048))),
        ]
        recovered = all(map(torch.equal, case.run(), expected[name]))
        report[name] = {"errors": errors, "recovered": recovered}
    return report


PROBES = (
    *(growth_while_training, kept_after_each_call, without_sequences),
    *(beyond_the_outputs, peaks_by_length, errors_under_a_cap),
)


def main():
    torch.set_num_threads(1)
    probes = [globals()[name] for name in sys.argv[1:]] or PROBES
    json.dump({probe.__name__: probe() for probe in probes}, sys.stdout)
