"""Time against the sequence's length, and with a state that decays into denormals."""

from dataclasses import replace
from functools import partial

import torch

import contenders
from rows import GATES, Row
from timing import Report, in_words, microseconds, parser, race

LENGTHS = (20_000, 200_000)
MODES = ("forward", "with backward")


def call(row: Row, inputs: contenders.Inputs, mode: str) -> contenders.Call:
    if mode == "forward":
        return contenders.ours(row, inputs)
    weights = {name: inputs[name].clone().requires_grad_() for name in ("W", "R")}
    return partial(_train, contenders.ours(row, inputs | weights), list(weights.values()))


def _train(forward, weights: list[torch.Tensor]) -> object:
    # From the last state alone, so that the gradient too fades on its way back.
    return torch.autograd.grad(forward()[1].sum(), weights)


def in_denormals(row: Row) -> contenders.Inputs:
    """Silence after a start from the smallest normal number, so that the state only shrinks."""
    inputs = row.inputs()
    tiny = torch.finfo(torch.float32).tiny
    changed = {name: inputs[name].sign() * tiny for name in inputs if name.startswith("initial_")}
    # Gates that keep most of the state hold it among the denormals, where it stops decaying.
    bias = torch.zeros(2, GATES[row.kind], row.H)
    if row.kind == "rnn":
        changed["R"] = 0.99 * torch.eye(row.H)[None]
    else:
        changed["R"] = inputs["R"] / 100
        bias[0, 2 if row.kind == "lstm" else 0] = 5
    return inputs | changed | {"X": torch.zeros_like(inputs["X"]), "B": bias.view(1, -1)}


def main() -> None:
    command = parser(__doc__)
    command.set_defaults(threads=[1], rounds=5)
    options = command.parse_args()
    report = Report(options.output, "scaling")
    rows = [Row(kind, 1000, 2, 32, 32) for kind in GATES]
    cases = [(row, mode) for row in rows if options.only in str(row) for mode in MODES]
    for threads in options.threads:
        torch.set_num_threads(threads)
        report.table(
            f"{in_words(threads)}, N = 2, I = H = 32, in µs for 1,000 steps.",
            ["Layer", *(f"T = {T:,}" for T in LENGTHS), "Ratio", "Ordinary", "Denormal", "Ratio"],
        )
        for row, mode in cases:
            calls = {T: call(replace(row, T=T), replace(row, T=T).inputs(), mode) for T in LENGTHS}
            by_length = [time * 1000 / T for T, time in race(calls, options.rounds).items()]
            values = {"ordinary": row.inputs(), "denormal": in_denormals(row)}
            calls = {name: call(row, inputs, mode) for name, inputs in values.items()}
            cells = [f"{row.kind.upper()}, {mode}"]
            for first, second in (by_length, race(calls, options.rounds).values()):
                cells += [microseconds(first), microseconds(second), f"{second / first:.2f}"]
            report.row(cells)


if __name__ == "__main__":
    main()
