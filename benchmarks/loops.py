"""What replaces a loop: `resets` and `mask` beside the plain call, and cells beside torch's."""

import copy
from functools import partial

import torch

import contenders
import onnxrnn
from rows import Row
from timing import Report, in_words, parser, race

ROWS = [
    Row("lstm", 128, 8, 64, 128),
    Row("gru", 50, 32, 256, 256),
    Row("lstm", 100, 1, 256, 256),
    Row("lstm", 1000, 1, 4, 20),
    Row("gru", 500, 2, 8, 32, bidirectional=True),
    Row("rnn", 100, 64, 16, 16),
]
CELLS = [
    (1, 32),
    (1, 128),
    (1, 320),
    (1, 512),
    (8, 128),
    (16, 512),
    (64, 128),
    (64, 320),
    (512, 256),
]


def breaks(report: Report, rounds: int) -> None:
    title = "Time over the plain call's, with 5% of the steps reset, or 20% skipped."
    report.table(
        title, ["T, N, I, H", "resets", "mask", "resets, with backward", "mask, with backward"]
    )
    for row in ROWS:
        inputs, draws, ratios = row.inputs(), torch.rand(row.T, row.N), []
        flags = {"plain": {}, "resets": {"resets": draws < 0.05}, "mask": {"mask": draws > 0.2}}
        calls = {name: partial(contenders.ours(row, inputs), **own) for name, own in flags.items()}
        for trains in (False, True):
            if trains:
                leaves = [inputs[name].requires_grad_() for name in ("X", *contenders.WEIGHTS)]
                calls = {
                    name: contenders.with_backward(call, leaves) for name, call in calls.items()
                }
            times = race(calls, rounds)
            ratios += [f"{times[name] / times['plain']:.2f}" for name in ("resets", "mask")]
        report.row([row, *ratios])


def step_with_backward(cell, x, state):
    result = cell(x, state)
    y = result[0] if isinstance(result, tuple) else result
    return torch.autograd.grad(y, [x, *cell.parameters()], torch.ones_like(y))


def cells(report: Report, rounds: int) -> None:
    report.table(
        "Speed-up over torch's cell.", ["Cell, N, H", "Inference", "Frozen", "With backward"]
    )
    for kind in (torch.nn.LSTMCell, torch.nn.GRUCell, torch.nn.RNNCell):
        for N, H in CELLS:
            stock, x, h = kind(H, H), torch.randn(N, H, requires_grad=True), torch.randn(N, H)
            state = (h, h) if kind is torch.nn.LSTMCell else h
            forms = [stock, onnxrnn.accelerate(copy.deepcopy(stock)), onnxrnn.freeze(stock)]
            with torch.no_grad():
                times = race({i: partial(form, x, state) for i, form in enumerate(forms)}, rounds)
            both = race(
                {i: partial(step_with_backward, forms[i], x, state) for i in (0, 1)}, rounds
            )
            ratios = times[0] / times[1], times[0] / times[2], both[0] / both[1]
            report.row([f"{kind.__name__} {N},{H}", *(f"{ratio:.2f}x" for ratio in ratios)])


def main() -> None:
    command = parser(__doc__)
    command.set_defaults(threads=[1])
    options = command.parse_args()
    report = Report(options.output, "loops")
    for threads in options.threads:
        torch.set_num_threads(threads)
        report.line(f"\nOn {in_words(threads)}.")
        for table in (breaks, cells):
            if options.only in table.__name__:
                table(report, options.rounds)


if __name__ == "__main__":
    main()
