"""The speed-up over the faster of ONNX Runtime and torch.nn, as H, N and T vary."""

import statistics

import torch
from matplotlib.figure import Figure

import contenders
from rows import Row
from timing import Report, in_words, parser, race

HIDDEN = [4, 8, 16, 17, 32, 48, 64, 65, 100, 128, 134, 150, 200, 256, 257, 300, 384, 512]
BATCH = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 20, 32, 64]
STEPS = [1, 2, 3, 4, 6, 8, 9, 12, 16, 24, 32, 64, 128]
# For each sweep: the size that varies, and its rows.
SWEEPS = {
    "LSTM 50,1,H,H": ("H", [Row("lstm", 50, 1, H, H) for H in HIDDEN]),
    "GRU 20,8,H,H": ("H", [Row("gru", 20, 8, H, H) for H in HIDDEN]),
    "LSTM 20,256,H,H": ("H", [Row("lstm", 20, 256, H, H) for H in HIDDEN[:7]]),
    "LSTM 30,N,150,150": ("N", [Row("lstm", 30, N, 150, 150) for N in BATCH]),
    "GRU 1,N,257,257": ("N", [Row("gru", 1, N, 257, 257) for N in BATCH]),
    "LSTM T,1,134,134": ("T", [Row("lstm", T, 1, 134, 134) for T in STEPS]),
    "LSTM T,4,256,256": ("T", [Row("lstm", T, 4, 256, 256) for T in STEPS]),
    "RNN T,2,100,100": ("T", [Row("rnn", T, 2, 100, 100) for T in STEPS]),
}


def speedup(row: Row, rounds: int) -> float:
    return contenders.speedup(race(contenders.checked(row, row.inputs()), rounds, seconds=0.01))


@torch.inference_mode()
def main() -> None:
    command = parser(__doc__)
    command.set_defaults(rounds=7)
    options = command.parse_args()
    report = Report(options.output, "sweep")
    figure = Figure(figsize=(12, 6), layout="constrained")
    figure.supylabel("Speed-up over the faster of ONNX Runtime and torch.nn")
    panels = dict(zip(SWEEPS, figure.subplots(2, len(SWEEPS) // 2).flat, strict=True))
    report.table("Sweeps.", ["T, N, I, H", "Threads", "Geometric mean", "Lowest", "At"])
    for name, (letter, rows) in SWEEPS.items():
        for threads in options.threads if options.only in name else []:
            torch.set_num_threads(threads)
            found = {getattr(row, letter): speedup(row, options.rounds) for row in rows}
            worst = min(found, key=found.get)
            mean = statistics.geometric_mean(found.values())
            report.row(
                [name, threads, f"{mean:.2f}x", f"{found[worst]:.2f}x", f"{letter} = {worst}"]
            )
            panels[name].plot(found.keys(), found.values(), marker=".", label=in_words(threads))
        panels[name].axhline(1, color="black", linewidth=0.8)
        panels[name].set_xscale("log", base=2)
        panels[name].xaxis.set_major_formatter("{x:.0f}")
        panels[name].set(title=name, xlabel=letter, ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(report.chart_path, dpi=90)


if __name__ == "__main__":
    main()
