"""Times whole frozen models in each form beside ONNX Runtime, on one thread.

Each form's outputs are compared with ONNX Runtime's before it is timed. AOTInductor packages take
minutes to compile, so they are kept in --cache.
"""

import argparse
import hashlib
import json
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import onnx
import torch

import onnxrnn
from onnxrnn._cli.bench import measure
from onnxrnn.models._read.signature import Signature
from onnxrnn.models._verify.reference import Reference
from onnxrnn.models._verify.traits import Traits
from timing import Report, microseconds

REPOSITORY = Path(__file__).resolve().parents[1]
GROUPS = {
    "One frame": (
        "silero_vad",
        "dtln_1",
        "dtln_aec_1",
        "gtcrn",
        "fastenhancer_t",
        "ulunas",
        "bsrnn_xxt",
    ),
    "Sequences": ("plc_nsnetv2", "ppocr_en_rec", "beatnet", "dfn3_enc", "pyannote_seg3"),
}
FORMS = ("Eager", "TorchScript", "AOTInductor")
RUNTIME = "ONNX Runtime"


def made_up(shape, dtype, fill):
    if fill.startswith("int:"):
        return torch.randint(*map(int, fill.split(":")[1:]), shape).to(getattr(torch, dtype))
    return torch.randn(shape) * float(fill.removeprefix("normal*"))


def workload(data, name):
    """The model's path, its entry in inputs.json, and seeded inputs of the entry's first sizes."""
    entry = json.loads((data / "zoo" / "inputs.json").read_text())[name]
    torch.manual_seed(0)
    inputs = {key: made_up(**how) for key, how in entry["runs"][0].items()}
    return next(data.glob(f"*/{name}.onnx")), entry, inputs


def onnx_runtime(path, constants, inputs):
    graph = onnx.load(path).graph
    signature = Signature.read(graph, constants, None)
    reference = Reference(path, signature, Traits.read(graph), threads=1, as_shipped=True)
    return reference.in_this_process(inputs)


def compiled(module, inputs, name, cache):
    identity = hashlib.sha256(f"{torch.__version__}{module.code}".encode())
    for tensor in module.buffers():
        identity.update(tensor.numpy())
    package = cache / f"{name}-{identity.hexdigest()[:16]}.pt2"
    if not package.exists():
        print(f"Compiling {name} with AOTInductor...", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        onnxrnn.to_aoti(module, inputs, package)
    return onnxrnn.load(package)


def calls_for(name, options):
    """A call without arguments for each way to run the model."""
    path, entry, named = workload(options.data, name)
    constants, inputs = entry.get("constants"), tuple(named.values())
    module = onnxrnn.freeze(onnxrnn.convert(path, constants=constants))
    forms = {"Eager": module}
    if hasattr(torch.jit, "script"):
        forms["TorchScript"] = torch.jit.freeze(onnxrnn.to_torchscript(module, inputs))
    if not options.no_aoti:
        forms["AOTInductor"] = compiled(module, inputs, name, options.cache)
    for form, run in forms.items():
        if not (report := onnxrnn.verify(path, run, inputs, constants=constants)):
            sys.exit(f"{name}, {form}: {report}")
    calls = {form: partial(run, *inputs) for form, run in forms.items()}
    return {RUNTIME: onnx_runtime(path, constants, named)} | calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--data", type=Path, default=REPOSITORY.parent / "shared")
    parser.add_argument("--cache", type=Path, default=REPOSITORY / "build" / "aoti")
    parser.add_argument("--no-aoti", action="store_true", help="leave out AOTInductor")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache, time nothing")
    parser.add_argument("--rounds", type=int, default=30, help="turns for each contender")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    if unknown := set(options.names).difference(*GROUPS.values()):
        parser.error(f"unknown models: {sorted(unknown)}")
    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)

    report = Report(options.output, "models")
    for group, names in GROUPS.items():
        calls = {n: calls_for(n, options) for n in names if n in (options.names or names)}
        if options.compile_only or not calls:
            continue
        forms = [form for form in FORMS if form in next(iter(calls.values()))]
        title = f"{group}: the median speed-up, and in brackets the 99th percentile's time"
        report.table(title, ["Model", RUNTIME, *forms])
        speedups = {form: [] for form in forms}
        for name, contenders in calls.items():
            timings = measure(contenders, options.rounds)
            cells = {RUNTIME: microseconds(timings[RUNTIME].median)}
            for form in forms:
                speedups[form].append(timings[RUNTIME].median / timings[form].median)
                cells[form] = f"{speedups[form][-1]:.2f}x"
            tails = {key: microseconds(timing.percentile_99) for key, timing in timings.items()}
            report.row([name, *(f"{cell} ({tails[key]})" for key, cell in cells.items())])
        means = (f"**{statistics.geometric_mean(each):.2f}x**" for each in speedups.values())
        report.row(["**Geometric mean**", "", *means])


if __name__ == "__main__":
    main()
