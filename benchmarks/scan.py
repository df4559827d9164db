"""Times `scan` beside the eager loop, JAX and the built-in LSTM, on one core."""

# ruff: noqa: E402

import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX has no other switch for its threads
sys.path.append(str(Path(__file__).resolve().parents[2] / "shared"))

import cells
import torch

import jax_cells
import more_cells
import onnxrnn
from timing import Report, microseconds, parser, race

SIZES = [(500, 1, 64), (100, 16, 128)]  # T, N and I = H
CELLS = cells.CELLS | more_cells.CELLS
scan = partial(onnxrnn.scan, strict=True)


def calls_for(run, step, xs, state, leaves):
    """For inference, and for the gradients of the sum of the ys."""

    def infer():
        with torch.no_grad():
            return run(step, xs, state)[0]

    def train():
        ys = run(step, xs, state)[0]
        total = sum(y.sum() for y in ys) if isinstance(ys, tuple) else ys.sum()
        return torch.autograd.grad(
            total, leaves, retain_graph=not isinstance(step, torch.nn.Module)
        )

    return infer, train


def built_in(step, xs, state):
    layer = onnxrnn.nn.LSTM(step.input_size, step.hidden_size)
    layer.load_state_dict({f"{name}_l0": x for name, x in step.state_dict().items()})
    first = tuple(x[None] for x in state)
    return calls_for(lambda _, *both: layer(*both), layer, xs, first, [xs, *layer.parameters()])


def row_for(name, sizes, rounds):
    """The loop's seconds and two speed-ups, the first call's seconds, and any peer's speed-ups."""
    torch.manual_seed(0)
    step, xs, state, _ = case = CELLS[name](*sizes, sizes[-1])
    pairs = {"loop": calls_for(cells.loop, *case), "scan": calls_for(scan, *case)}
    start = time.perf_counter()
    pairs["scan"][1]()
    first = time.perf_counter() - start
    if name in jax_cells.STEPS:
        pairs["JAX"] = tuple(jax_cells.calls_for(name, step, xs, state))
    if name == "plain_lstm":
        pairs["built-in"] = built_in(step, xs, state)
    for peer in pairs.keys() - {"loop"}:  # a chaotic cell drifts apart later
        ours, theirs = (pairs[key][0]() for key in (peer, "loop"))
        ours, theirs = (x[-1] if isinstance(x, tuple) else x for x in (ours, theirs))
        torch.testing.assert_close(torch.from_dlpack(ours)[:9], theirs[:9], rtol=1e-3, atol=1e-3)
    times = [race({key: pair[i] for key, pair in pairs.items()}, rounds) for i in (0, 1)]
    speedups = {key: [each["loop"] / each[key] for each in times] for key in list(pairs)[1:]}
    return times[0]["loop"], speedups.pop("scan"), first, speedups


def overhead_of(name, rounds):
    """A call of three steps, which is nearly all outside the program."""
    infer, _ = calls_for(scan, *CELLS[name](3, *SIZES[0][1:], SIZES[0][-1]))
    return race({"scan": infer}, rounds)["scan"]


def main():
    options = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    report, rounds = Report(options.output, "scan"), max(options.rounds // 3, 1)
    names = [name for name in CELLS if options.only in name]
    columns = ["Cell", "Loop", "Inference", "Training", "First call", "3 steps", "Peer"]
    for sizes in SIZES:
        report.table(f"`scan` over the eager loop at T, N, H = {sizes}", columns)
        all_speedups = []
        for name in names:
            seconds, speedups, first, peers = row_for(name, sizes, rounds)
            all_speedups.append(speedups)
            short = microseconds(overhead_of(name, rounds)) if sizes == SIZES[0] else ""
            others = [f"{key} {a:.1f}x / {b:.1f}x" for key, (a, b) in peers.items()]
            ratios = (f"{x:.1f}x" for x in speedups)
            report.row([name, microseconds(seconds), *ratios, f"{first:.2f} s", short, *others])
        means = map(statistics.geometric_mean, zip(*all_speedups, strict=True))
        report.row(["**Geometric mean**", "", *(f"**{x:.1f}x**" for x in means)])


if __name__ == "__main__":
    main()
