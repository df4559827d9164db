"""`onnxrnn bench`."""

import functools
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Mapping

import torch

from ..models import to_torchscript
from ..models._save.torchscript import without_deprecation_warnings
from .console import show, step
from .preparation import prepare

_ROUNDS = 9
_SECONDS_PER_ROUND = 0.05
_WARM_UP_CALLS = 4  # TorchScript optimises a graph during its first calls


def run(options: Namespace) -> int:
    torch.set_num_threads(options.threads)
    prepared = prepare(options, threads=options.threads, as_shipped=True)
    inputs = prepared.samples.inputs[0]
    calls: dict[str, Callable[[], object]] = {
        "onnxrnn, eager": functools.partial(prepared.module, *inputs.values())
    }
    if hasattr(torch.jit, "script"):
        with step("Compiling to TorchScript"), without_deprecation_warnings():
            frozen = torch.jit.freeze(to_torchscript(prepared.module, tuple(inputs.values())))
        calls["onnxrnn, TorchScript"] = functools.partial(frozen, *inputs.values())
    if prepared.reference is not None:
        calls["ONNX Runtime"] = prepared.reference.in_this_process(inputs)
    with step("Timing"):
        seconds = measure(calls)

    show("Inputs: " + ", ".join(f"{name} {list(value.shape)}" for name, value in inputs.items()))
    show(f"Median time for one call, on {options.threads} thread{'s' * (options.threads > 1)}:")
    for name, each in seconds.items():
        show(f"  {name:22}{each * 1e3:10.3f} ms")
    if prepared.reference is None:
        show(f"Not compared: {prepared.why_no_reference}")
    return 0


@torch.inference_mode()
def measure(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median seconds for each call. They take turns, so that a slow spell affects all."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        for _ in range(_WARM_UP_CALLS):
            call()
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _SECONDS_PER_ROUND or not count:
                call()
                count += 1
            rounds[name].append(elapsed / count)
    return {name: statistics.median(times) for name, times in rounds.items()}
