"""`onnxrnn convert`."""

import functools
import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._process.files import draft_of, write_archive
from .._process.quiet import ignoring_torchscripts_warnings
from ..models import fuse, to_aoti, to_torchscript
from ..models._load import load
from ..models._save.aoti import require_compiler
from ..models._save.program import accepts, export_most_general
from ..models._save.torchscript import require_torchscript
from ..models._verify.comparison import compare
from ..models._verify.reference import Reference
from ..models._verify.report import Report
from ..models._verify.samples import Samples
from .console import show, silence, step
from .preparation import prepare

# Normalising over one element amplifies rounding. A branch that export froze is off by far more.
_SIZE_ONE_TOLERANCE = 1e-2


def run(options: Namespace) -> int:
    output: Path = options.output
    write: Callable[[torch.nn.Module, Samples, Path], None]
    activity, write = "Exporting", _write_program
    if options.aot:
        require_compiler()
        activity, write = "Compiling with AOTInductor", _write_package
    elif output.suffix == ".onnxrnn":
        weights = getattr(torch, options.freeze or "float32")
        activity, write = "Fusing", functools.partial(_write_fused, weights)
    elif output.suffix == ".pt":
        require_torchscript()
        activity, write = "Compiling to TorchScript", _write_torchscript
    if not output.parent.is_dir():
        raise FileNotFoundError(f"the output's folder {str(output.parent)!r} does not exist")
    if output.is_dir() or output.resolve() == options.model.resolve():
        raise ValueError(f"the output {str(output)!r} must not be a folder or the model itself")
    prepared = prepare(options, wants_reference=not options.no_verify)
    samples = prepared.samples

    # The file takes its name only once it is whole, and has been read back and verified.
    with draft_of(output) as draft:
        with step(activity):
            write(prepared.module, samples, draft)
            reloaded = load(draft)
        if prepared.reference is None:
            with torch.no_grad():
                for inputs in samples.inputs:
                    reloaded(*inputs.values())
            show(f"Not verified: {prepared.why_no_reference}")
        else:
            with step("Verifying"):
                report = _verify(prepared.reference, reloaded, samples)
                if options.freeze == "int8" and not report:
                    report = _verify_before_rounding(
                        prepared.reference, prepared.unfrozen, samples, report
                    )
            for line in str(report).splitlines():
                show(line)
            if not report:
                raise ValueError(f"{output} was not written, as it differs from ONNX Runtime")
    show(f"Wrote {output}. Load it with onnxrnn.load.")
    return 0


def _verify(reference: Reference, module: Callable[..., Any], samples: Samples) -> Report:
    """Also at size 1, which torch.export may rule out. The file may refuse it, but not be wrong."""
    singles, notes = [], samples.notes()
    for axis, single in samples.singles.items():
        with silence():
            is_accepted = accepts(module, single.values())
        if is_accepted:
            singles.append(single)
        else:
            notes.append(
                f"The file refuses size 1 for axis {axis}. To use it, fix it with --shape."
            )
    usual = compare(reference, module, samples.inputs)
    return Report(usual + compare(reference, module, singles, _SIZE_ONE_TOLERANCE), notes)


def _verify_before_rounding(
    reference: Reference, unfrozen: Callable[..., Any], samples: Samples, rounded: Report
) -> Report:
    """What int8 loses depends on the inputs, and made-up ones can be far from a model's own."""
    if any(each.problem or math.isinf(each.error) for each in rounded.comparisons if not each):
        return rounded
    report, worst = (
        _verify(reference, unfrozen, samples),
        max(rounded.comparisons, key=lambda each: each.error),
    )
    warning = (
        f"That is in float32. In int8, {worst.output} is off by {worst.error:.0%} on these made-up "
        "inputs: check the file on real ones, with onnxrnn.verify."
    )
    return Report(report.comparisons, [*rounded.notes, warning])


def _write_fused(
    weights: torch.dtype, module: torch.nn.Module, samples: Samples, path: Path
) -> None:
    first, *others = samples.inputs
    free = [
        name for name, x in first.items() if any(x.shape != each[name].shape for each in others)
    ]
    if free:
        remedy = " ".join(f"--shape {x}={_pattern([y[x] for y in samples.inputs])}" for x in free)
        raise ValueError(
            f"a fused model has fixed sizes, so give those of {free!a}: add {remedy}, "
            "with a number for each N"
        )
    fuse(module, tuple(first.values()), weights=weights).save(path)


def _pattern(examples: list[torch.Tensor]) -> str:
    """Their shape, with an N for each size in which they differ."""
    axes = zip(*(x.shape for x in examples), strict=True)
    return ",".join(str(sizes[0]) if len(set(sizes)) == 1 else "N" for sizes in axes)


def _write_torchscript(module: torch.nn.Module, samples: Samples, path: Path) -> None:
    with ignoring_torchscripts_warnings():
        write_archive(torch.jit.save, to_torchscript(module, *samples.for_export()), path)


def _write_program(module: torch.nn.Module, samples: Samples, path: Path) -> None:
    groups = samples.inputs, samples.singles.values()
    trials = [[inputs.values() for inputs in group] for group in groups]
    with silence():
        program = export_most_general(module, *samples.for_export(), trials)
    write_archive(torch.export.save, program, path)


def _write_package(module: torch.nn.Module, samples: Samples, path: Path) -> None:
    example, dynamic_shapes = samples.for_export()
    with silence():
        to_aoti(module, example, path, dynamic_shapes)
