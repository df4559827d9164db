"""int8 layers over the faster of ONNX Runtime's and torch's dynamic int8."""

import logging
import warnings

import torch

import contenders
import rows
from limits import Limits
from timing import Report, in_words, microseconds, parser, race

TABLES = {
    "The rows with H of 128 or more": [r for r in rows.ALL if r.kind != "rnn" and r.H >= 128],
    "Small batches": rows.SMALL_BATCHES,
    "Small layers": [rows.Row("lstm", 100, N, H, H) for N in (1, 16) for H in (32, 64)],
}
PEERS = {"ONNX Runtime": contenders.onnx_runtime_int8, "torch": contenders.torch_int8}
TYPES = ("int8", "float32", "float16")


def error_of(result, truth):
    return f"{(torch.as_tensor(result) - truth).norm() / truth.norm():.2%}"


def table(report, title, own_rows, limits, rounds):
    columns = ["int8", *PEERS, "Speed-up", "Over float32", "Over float16", "Of peak", "Error"]
    report.table(title, ["T, N, I, H", *columns, "ONNX Runtime's"])
    speedups = []
    for row in own_rows:
        inputs = row.inputs()
        calls = {name: contenders.prepacked(row, inputs, getattr(torch, name)) for name in TYPES}
        calls |= {name: make(row, inputs) for name, make in PEERS.items()}
        errors = [error_of(calls[n]()[0], calls["float32"]()[0]) for n in ("int8", "ONNX Runtime")]
        times = race(calls | {"peak": limits.int8_probe()}, rounds)
        speedups.append(min(map(times.get, PEERS)) / times["int8"])
        ratios = [speedups[-1], *(times[name] / times["int8"] for name in TYPES[1:])]
        share = limits.share_of_int8_peak(row, times["int8"], times["peak"])
        spans = (microseconds(times[name]) for name in ("int8", *PEERS))
        report.row([row, *spans, *(f"{ratio:.2f}x" for ratio in ratios), f"{share:.0%}", *errors])
    report.summary(speedups)


@torch.inference_mode()
def main() -> None:
    options = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    report = Report(options.output, "int8")
    for threads in options.threads:
        torch.set_num_threads(threads)
        for title, own_rows in TABLES.items():
            if chosen := [row for row in own_rows if options.only in f"{title} {row}"]:
                table(
                    report,
                    f"{title}, {in_words(threads)}.",
                    chosen,
                    Limits(threads),
                    options.rounds,
                )


if __name__ == "__main__":
    main()
