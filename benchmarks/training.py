"""Forward plus backward beside torch.nn: time, and peak memory."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import contenders
import rows
from timing import Contenders, Report, in_words, parser


def forwards(row: rows.Row) -> dict[str, tuple[contenders.Call, list[torch.Tensor]]]:
    """Each contender's call, and the tensors that get gradients: X and every weight."""
    inputs = row.inputs()
    leaves = [inputs[name].requires_grad_() for name in ("X", *contenders.WEIGHTS)]
    module = contenders.torch_module(row, inputs)
    x, state = contenders.module_arguments(row, inputs)
    return {
        "onnxrnn": (contenders.ours(row, inputs), leaves),
        "torch.nn": (lambda: module(x, state), [x.data if row.ragged else x, *module.parameters()]),
    }


def checked(row: rows.Row) -> Contenders:
    calls = {name: contenders.with_backward(*forward) for name, forward in forwards(row).items()}
    # The two order their gates, and a ragged batch its rows, differently; the norms must agree.
    ours, theirs = (call() for call in calls.values())
    for part in (slice(0, 1), slice(1, None)):
        norms = [sum(g.double().square().sum() for g in side[part]) for side in (ours, theirs)]
        torch.testing.assert_close(*norms, rtol=1e-4, atol=0)
    return calls


def _resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _peak_growth(row: rows.Row, name: str) -> int:
    """Runs in a new process, after a tiny call has loaded the code."""
    torch.set_num_threads(1)
    contenders.with_backward(*forwards(rows.Row(row.kind, 2, 2, 4, 4))[name])()
    forward, leaves = forwards(row)[name]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident_bytes("VmRSS")
    contenders.with_backward(forward, leaves)()
    return _resident_bytes("VmHWM") - before


def report_memory(report: Report, chosen: list[rows.Row]) -> None:
    names = ["onnxrnn", "torch.nn"]
    report.table("Growth of peak resident memory in one pass, in MiB.", ["Layer", *names])
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders"])
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for row in chosen:
            peaks = [pool.submit(_peak_growth, row, name).result() for name in names]
            report.row([row, *(f"{peak / 2**20:.1f}" for peak in peaks)])


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--no-memory", action="store_true")
    options = command.parse_args()
    report = Report(options.output, "training")
    chosen = [row for row in rows.UTTERANCES + rows.BATCHES if options.only in str(row)]
    for threads in options.threads:
        torch.set_num_threads(threads)
        title = f"Forward plus backward, {in_words(threads)}, in µs."
        report.duels(title, ((row, checked(row)) for row in chosen), options.rounds)
    if not options.no_memory and Path("/proc/self/clear_refs").exists():
        report_memory(report, chosen)


if __name__ == "__main__":
    main()
