"""`onnxrnn bench`."""

import functools
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .._process.quiet import ignoring_torchscripts_warnings
from .._torch.scripting import has_torchscript
from ..models import freeze, fuse, to_aoti, to_torchscript
from ..models._load import load
from .console import in_short, show, silence, step
from .preparation import prepare

_ROUNDS = 9
_SECONDS_PER_ROUND = 0.05
_WARM_UP_CALLS = 4  # TorchScript optimises a graph during its first calls


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    percentile_99: float


def run(options: Namespace) -> int:
    torch.set_num_threads(options.threads)
    weights, options.freeze = getattr(torch, options.freeze or "float32"), None
    prepared = prepare(options, threads=options.threads, as_shipped=True)
    named = prepared.samples.inputs[0]
    inputs = tuple(named.values())
    forms: dict[str, Any] = {"eager": prepared.module}
    notes = [] if prepared.reference else [f"Not compared: {prepared.why_no_reference}"]

    def add(name: str, activity: str, make: Callable[[torch.nn.Module], object]) -> None:
        try:
            with step(activity), silence(), ignoring_torchscripts_warnings():
                forms[name] = make(forms.get("frozen", prepared.module))
        except Exception as error:  # the other forms are still worth timing
            if options.traceback:
                raise
            notes.append(f"Not timed, {name}: {in_short(error)}")

    add("frozen", "Freezing", lambda module: freeze(module, weights=weights))
    add("fused", "Fusing", lambda module: fuse(module, inputs, weights=weights))
    if has_torchscript():
        add("TorchScript", "Compiling to TorchScript", lambda module: _scripted(module, inputs))
    if not options.no_aot:
        add("AOTInductor", "Compiling with AOTInductor", lambda module: _compiled(module, inputs))
    calls: dict[str, Callable[[], object]] = {
        f"onnxrnn, {name}": functools.partial(form, *inputs) for name, form in forms.items()
    }
    if prepared.reference is not None:
        calls["ONNX Runtime"] = prepared.reference.in_this_process(named)
    with step("Timing"):
        timings = measure(calls)

    show("Inputs: " + ", ".join(f"{name} {list(value.shape)}" for name, value in named.items()))
    threads = f"{options.threads} thread{'s' * (options.threads > 1)}"
    show(f"Median time for one call, on {threads}, and the 99th percentile:")
    peer = timings.get("ONNX Runtime")
    for name, timing in timings.items():
        ratio = f"{peer.median / timing.median:8.2f}x" if peer and timing is not peer else ""
        show(
            f"  {name:22}{timing.median * 1e3:10.3f} ms{timing.percentile_99 * 1e3:10.3f} ms{ratio}"
        )
    for note in notes:
        show(note)
    return 0


def _scripted(module: torch.nn.Module, inputs: tuple[Any, ...]) -> object:
    return torch.jit.freeze(to_torchscript(module, inputs))


def _compiled(module: torch.nn.Module, inputs: tuple[Any, ...]) -> object:
    with tempfile.TemporaryDirectory() as folder:
        to_aoti(module, inputs, path := Path(folder, "model.pt2"))
        return load(path)


@torch.inference_mode()
def measure(calls: Mapping[str, Callable[[], object]], rounds: int = _ROUNDS) -> dict[str, Timing]:
    """The calls take turns, so that a slow spell affects all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        for _ in range(_WARM_UP_CALLS):
            call()
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # to take the caches back from the last contender
            first = start = time.perf_counter()
            while start - first < _SECONDS_PER_ROUND:
                call()
                times[name].append((end := time.perf_counter()) - start)
                start = end
    return {name: Timing(*np.percentile(each, [50, 99])) for name, each in times.items()}
