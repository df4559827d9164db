"""The operators beside ONNX Runtime, torch.nn, OpenVINO and stock onnx2fx."""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import contenders
import onnxrnn
import rows
from limits import Limits
from timing import Report, microseconds, parser, race

OTHERS = {"OpenVINO": contenders.open_vino, "onnx2fx": contenders.stock_onnx2fx}


def draw(speedups: dict[int, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(speedups)
    for index, (threads, by_row) in enumerate(speedups.items()):
        positions = [row + index * height for row in range(len(by_row))]
        bars = axes.barh(positions, by_row.values(), height, label=f"{threads} thread(s)")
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
    report.line(str(onnxrnn.build_info()))
    speedups: dict[int, dict[str, float]] = {}
    for threads in options.threads:
        torch.set_num_threads(threads)
        limits = Limits(threads)
        peak = f"{2 * limits.multiply_adds_per_second / 1e9:.0f} GFLOP/s"
        reads = [f"{limits.bytes_per_second(k << 10) / 1e9:.0f} GB/s at {k} KiB" for k in (256, 4096)]
        names = ["onnxrnn", "ONNX Runtime", "torch.nn", *options.others]
        report.table(
            f"{threads} thread(s), in µs. FMA peak {peak}; reads {', '.join(reads)}.",
            ["T, N, I, H", *names, "Speed-up", "Of peak", "Of limit"],
        )
        speedups[threads] = {}
        for row in (row for row in rows.ALL if options.only in str(row)):
            inputs = row.inputs()
            calls = contenders.checked(row, inputs)
            calls |= {name: OTHERS[name](row, inputs) for name in options.others}
            times = race(calls, options.rounds)
            speedup = speedups[threads][str(row)] = contenders.speedup(times)
            bounds = (limits.compute_seconds(row), limits.least_seconds(row))
            shares = [f"{bound / times['onnxrnn']:.0%}" for bound in bounds]
            report.row([row, *map(microseconds, times.values()), f"{speedup:.2f}x", *shares])
        report.summary(list(speedups[threads].values()))
    draw(speedups, options.output / "inference.png")


if __name__ == "__main__":
    main()
