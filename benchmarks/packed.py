"""Prepacked layers, and tiny ones, over the faster of ONNX Runtime and torch.nn."""

import statistics
from argparse import Namespace
from functools import partial

import torch

import contenders
import onnxrnn
import rows
from timing import Report, in_words, microseconds, parser, race

PACKED = {"float32": torch.float32, "float16": torch.float16}
TABLES = {"The 16 rows": rows.ALL, "Small batches": rows.SMALL_BATCHES, "Tiny layers": rows.TINY}


def table(report: Report, title: str, own_rows: list[rows.Row], options: Namespace) -> None:
    forms = {"onnxrnn": "Plain", **{name: f"Packed {name}" for name in PACKED}}
    report.table(title, ["T, N, I, H", "Best peer, µs", *forms.values()])
    found = []
    for row in own_rows:
        inputs = row.inputs()
        calls = contenders.checked(row, inputs)
        calls |= {name: contenders.prepacked(row, inputs, dtype) for name, dtype in PACKED.items()}
        times = race(calls, options.rounds)
        found.append([contenders.speedup(times, name) for name in forms])
        peer = microseconds(found[-1][0] * times["onnxrnn"])
        report.row([row, peer, *(f"{speedup:.2f}x" for speedup in found[-1])])
    for name, summary in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
        report.row([name, "", *(f"{summary(column):.2f}x" for column in zip(*found, strict=True))])


def cost_of_a_call(report: Report, options: Namespace) -> None:
    row = rows.Row("lstm", 1, 1, 4, 4)
    inputs = row.inputs()
    module, arguments = (
        contenders.torch_module(row, inputs),
        contenders.module_arguments(row, inputs),
    )
    calls = {
        "torch.ops.aten.add": partial(torch.ops.aten.add.Tensor, inputs["X"], inputs["X"]),
        "torch.ops": contenders.ours(row, inputs),
        "prepack": contenders.prepacked(row, inputs),
        "freeze": partial(onnxrnn.freeze(module), *arguments),
        "onnxrnn.nn": partial(onnxrnn.accelerate(module), *arguments),
    }
    report.table(f"A call with next to no arithmetic, {row}: µs.", list(calls))
    report.row(map(microseconds, race(calls, options.rounds).values()))


@torch.inference_mode()
def main() -> None:
    options = parser(__doc__).parse_args()
    report = Report(options.output, "packed")
    cost_of_a_call(report, options)
    for threads in options.threads:
        torch.set_num_threads(threads)
        for title, own_rows in TABLES.items():
            if chosen := [row for row in own_rows if options.only in f"{title} {row}"]:
                table(report, f"{title}, {in_words(threads)}: speed-ups.", chosen, options)


if __name__ == "__main__":
    main()
