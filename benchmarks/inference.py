"""The operators beside ONNX Runtime, torch.nn, OpenVINO and stock onnx2fx."""

import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure

import contenders
import rows
from limits import Limits
from timing import Report, in_words, microseconds, parser, race

OTHERS = {"OpenVINO": contenders.open_vino, "onnx2fx": contenders.stock_onnx2fx}


def draw(speedups: dict[int, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(speedups)
    for index, (threads, by_row) in enumerate(speedups.items()):
        positions = [row + index * height for row in range(len(by_row))]
        bars = axes.barh(positions, by_row.values(), height, label=in_words(threads))
        axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
    axes.set_yticks([row + 0.4 - height / 2 for row in range(len(by_row))], by_row)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed-up over the faster of ONNX Runtime and torch.nn (rows: T, N, I, H)")
    axes.legend()
    figure.savefig(path, dpi=100)


@torch.inference_mode()
def main() -> None:
    command = parser(__doc__)
    command.add_argument("--others", nargs="*", choices=OTHERS, default=list(OTHERS))
    options = command.parse_args()
    report = Report(options.output, "inference")
    speedups: dict[int, dict[str, float]] = {}
    for threads in options.threads:
        torch.set_num_threads(threads)
        limits = Limits(threads)
        names = ["onnxrnn", "ONNX Runtime", "torch.nn", *options.others]
        report.table(
            f"Inference, {in_words(threads)}, in µs.",
            ["T, N, I, H", *names, "Speed-up", "Of peak", "Of limit"],
        )
        speedups[threads] = {}
        rates = []
        for row in (row for row in rows.ALL if options.only in str(row)):
            inputs = row.inputs()
            calls = contenders.checked(row, inputs)
            calls |= {name: OTHERS[name](row, inputs) for name in options.others}
            times = race(calls | limits.probes(row), options.rounds)
            speedup = speedups[threads][str(row)] = contenders.speedup(times)
            shares = [f"{share:.0%}" for share in limits.shares(row, times)]
            report.row([row, *(microseconds(times[n]) for n in names), f"{speedup:.2f}x", *shares])
            rates.append(limits.rates(times))
        report.summary(list(speedups[threads].values()))
        peaks, bandwidths = zip(*rates, strict=True)
        report.line(
            f"FMA peak {2 * statistics.median(peaks) / 1e9:.0f} GFLOP/s; cache reads "
            f"{min(bandwidths) / 1e9:.0f} to {max(bandwidths) / 1e9:.0f} GB/s, by size."
        )
    draw(speedups, report.chart_path)


if __name__ == "__main__":
    main()
