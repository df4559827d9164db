"""int8 layers over the faster of ONNX Runtime's and torch's dynamic int8."""

import logging
import warnings
from functools import partial

import onnx
import torch

import contenders
import onnxrnn
import rows
from limits import Limits
from models import REPOSITORY, workload
from timing import Report, in_words, microseconds, parser, race

TABLES = {
    "The rows with H of 128 or more": [r for r in rows.ALL if r.kind != "rnn" and r.H >= 128],
    "Small batches": rows.SMALL_BATCHES,
    "Small layers": [rows.Row("lstm", 100, N, H, H) for N in (1, 16) for H in (32, 64)],
}
PEERS = {
    "ONNX Runtime": contenders.onnx_runtime_int8,
    "Per channel": partial(contenders.onnx_runtime_int8, per_channel=True),
    "torch": contenders.torch_int8,
}
MODELS = ["dtln_1", "fastenhancer_t", "bsrnn_xxt", "plc_nsnetv2", "beatnet", "pyannote_seg3"]
MODELS += ["gtcrn", "dfn3_enc"]
TYPES = ("int8", "float32", "float16")


def error_of(result, truth):
    return float((torch.as_tensor(result) - truth).norm() / truth.norm())


def table(report, title, own_rows, limits, rounds):
    columns = ["int8", *PEERS, "Speed-up", "Over float32", "Over float16", "Of peak", "Error"]
    report.table(title, ["T, N, I, H", *columns, "ONNX Runtime's", "Per channel"])
    speedups = []
    for row in own_rows:
        inputs = row.inputs()
        calls = {name: contenders.prepacked(row, inputs, getattr(torch, name)) for name in TYPES}
        calls |= {name: make(row, inputs) for name, make in PEERS.items()}
        compared = ("int8", "ONNX Runtime", "Per channel")
        errors = [f"{error_of(calls[n]()[0], calls['float32']()[0]):.2%}" for n in compared]
        times = race(calls | {"peak": limits.int8_probe()}, rounds)
        speedups.append(min(map(times.get, PEERS)) / times["int8"])
        ratios = [speedups[-1], *(times[name] / times["int8"] for name in TYPES[1:])]
        share = limits.share_of_int8_peak(row, times["int8"], times["peak"])
        spans = (microseconds(times[name]) for name in ("int8", *PEERS))
        report.row([row, *spans, *(f"{ratio:.2f}x" for ratio in ratios), f"{share:.0%}", *errors])
    report.summary(speedups)


def errors_of_model(name):
    """Of the worst output. Both sides quantise products and recurrent layers, not convolutions."""
    path, _, inputs = workload(REPOSITORY.parent / "shared", name)
    module = onnxrnn.convert(path)
    forms = module, onnxrnn.freeze(module, weights=torch.int8)
    outputs = (form(*inputs.values()) for form in forms)
    truth, ours = ([y] if isinstance(y, torch.Tensor) else y for y in outputs)
    results, feed = [ours], {key: x.numpy() for key, x in inputs.items()}
    for per_channel in (False, True):
        session = contenders.int8_session(
            onnx.load(path), per_channel=per_channel, op_types_to_quantize=["MatMul", "LSTM"]
        )
        results.append(session.run(None, feed))
    return [f"{max(map(error_of, result, truth)):.1%}" for result in results]


@torch.inference_mode()
def main() -> None:
    options = parser(__doc__).parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    report = Report(options.output, "int8")
    if options.only in "Errors":
        report.table("Errors on random inputs.", ["Model", "int8", "ONNX Runtime", "Per channel"])
        for name in MODELS:
            report.row([name, *errors_of_model(name)])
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
