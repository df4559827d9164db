"""Times whole models: stock onnx2fx, our three forms and ONNX Runtime, on one thread.

Each form's outputs are compared with ONNX Runtime's before it is timed. AOTInductor packages take
minutes to compile, so they are kept in --cache.
"""

import argparse
import hashlib
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnx2fx
import torch

import onnxrnn
from onnxrnn._cli.bench import measure
from onnxrnn.models._read.signature import Signature
from onnxrnn.models._verify.reference import Reference
from onnxrnn.models._verify.traits import Traits

REPOSITORY = Path(__file__).resolve().parents[1]

# For each model: the work of one call, and the shapes of the inputs that the model leaves free.
WORKLOADS = {
    "silero_vad": ("32 ms of audio", {"input": (1, 576), "state": (2, 1, 128)}),
    "dtln_1": ("one frame", {}),
    "gtcrn": ("one frame", {}),
    "plc_nsnetv2": ("100 frames", {"input": (100, 1, 805), "h01": (1, 1, 134), "h02": (1, 1, 100)}),
    "ppocr_en_rec": ("a 32 x 320 image", {"x": (1, 3, 32, 320)}),
    "cntk_rnn": ("100 steps", {"Input8931": (100, 1, 2)}),
}
CONSTANTS = {"silero_vad": {"sr": 16000}}
STOCK, RUNTIME = "Stock onnx2fx", "ONNX Runtime"
OURS = ("Eager", "TorchScript", "AOTInductor")


def compile_ahead_of_time(module, inputs, path, cache):
    identity = path.read_bytes() + f"{torch.__version__}{module.code}".encode()
    package = cache / f"{path.stem}-{hashlib.sha256(identity).hexdigest()[:16]}.pt2"
    if not package.exists():
        print(f"Compiling {path.stem} with AOTInductor...", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        draft = package.with_suffix(".draft.pt2")
        with torch.no_grad():
            torch._inductor.aoti_compile_and_package(
                torch.export.export(module, inputs),
                package_path=str(draft),
                inductor_configs={"freezing": True},
            )
        draft.replace(package)
    return torch._inductor.aoti_load_package(str(package), run_single_threaded=True)


def calls_for(path, options):
    """A call without arguments for each way to run the model."""
    constants, shapes = CONSTANTS.get(path.stem), WORKLOADS[path.stem][1]
    signature = Signature.read(onnx.load(path).graph, constants, shapes)
    torch.manual_seed(0)
    named = {port.name: torch.rand(port.shape) for port in signature.inputs}
    inputs = tuple(named.values())

    module = onnxrnn.convert(path, constants=constants, input_shapes=shapes)
    stock = onnx2fx.convert(str(path))
    forms = {STOCK: lambda *given: stock(*given, *signature.constants.values()), "Eager": module}
    if hasattr(torch.jit, "script"):
        forms["TorchScript"] = torch.jit.freeze(onnxrnn.to_torchscript(module, inputs))
    if not options.no_aoti:
        forms["AOTInductor"] = compile_ahead_of_time(module, inputs, path, options.cache)
    for name in forms.keys() - {STOCK}:
        report = onnxrnn.verify(path, forms[name], inputs, constants=constants)
        if not report:
            sys.exit(f"{path.stem}, {name}: {report}")

    reference = Reference(
        path, signature, Traits.read(onnx.load(path).graph), threads=1, as_shipped=True
    )
    calls = {name: partial(form, *inputs) for name, form in forms.items()}
    return calls | {RUNTIME: reference.in_this_process(named)}


def as_table(times):
    forms = [STOCK, *OURS, RUNTIME]
    header = ["Model", "One call", *forms, "Stock / our best", "Our best / ONNX Runtime"]
    rows, ratios = [header, ["---"] * 2 + ["---:"] * (len(header) - 2)], []
    for model, seconds in times.items():
        best = min(seconds[form] for form in OURS if form in seconds)
        ratios.append((seconds[STOCK] / best, best / seconds[RUNTIME]))
        cells = [f"{seconds[form] * 1e6:,.0f}" if form in seconds else "" for form in forms]
        rows.append([model, WORKLOADS[model][0], *cells, *as_ratios(*ratios[-1])])
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    rows.append(["Geometric mean", *[""] * (1 + len(forms)), *as_ratios(*means)])
    return "Microseconds for one call.\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def as_ratios(gain, gap):
    return f"{gain:.1f}x", f"{gap:.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--models", type=Path, default=REPOSITORY.parent / "shared" / "models")
    parser.add_argument("--cache", type=Path, default=REPOSITORY / "build" / "aoti")
    parser.add_argument("--no-aoti", action="store_true", help="leave out AOTInductor")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache, time nothing")
    parser.add_argument("--output", type=Path, help="also write the Markdown table here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown models: {sorted(unknown)}")
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)

    times = {}
    for name in options.names or WORKLOADS:
        print(f"{name}...", file=sys.stderr)
        calls = calls_for(options.models / f"{name}.onnx", options)
        if not options.compile_only:
            times[name] = measure(calls)
    if times:
        print(table := as_table(times), end="")
        if options.output:
            options.output.write_text(table)


if __name__ == "__main__":
    main()
