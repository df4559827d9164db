"""Runs a module beside the reference, and measures how far apart they are."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._read.tensors import from_numpy
from .reference import Reference
from .report import Comparison, Report
from .samples import Inputs

_TOLERANCE = 1e-4
_HALF_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Some models amplify float32's rounding beyond the tolerance in a few elements, in any runtime.
_NUDGES = 8
_SPREADS = 4
_MOST_ROUNDING = 1e-3


def compare(
    reference: Reference, module: Callable[..., Any], samples: list[Inputs], notes: list[str]
) -> Report:
    comparisons = []
    for inputs in samples:
        expected = reference(inputs)
        shapes = {name: tuple(value.shape) for name, value in inputs.items()}
        try:
            results = _run(module, inputs)
            if len(results) != len(expected):
                raise ValueError(f"expected {len(expected)} outputs, got {len(results)}")
        except Exception as error:
            problem = f"the module failed: {type(error).__name__}: {_gist(error)}"
            comparisons += [Comparison(name, shapes, math.inf, 0, problem) for name in expected]
            continue
        for (name, theirs), ours in zip(expected.items(), results, strict=True):
            each = Comparison(name, shapes, *_measure(ours, theirs))
            if each.tolerance < each.error <= _MOST_ROUNDING and isinstance(ours, Tensor):
                allowed = each.tolerance + _SPREADS * _spread(reference, inputs, name, theirs)
                each = replace(each, is_rounding=bool((_errors(ours, theirs) <= allowed).all()))
            comparisons.append(each)
    return Report(comparisons, notes)


def _gist(error: Exception) -> str:
    """TorchScript puts its traceback before the message."""
    return (str(error).strip().splitlines() or [""])[-1]


def _run(module: Callable[..., Any], inputs: Inputs) -> list[Any]:
    """Calls the module on its own device, and in its own dtype if it was moved to another."""
    members = list(module.state_dict().values()) if isinstance(module, torch.nn.Module) else []
    floats = {member.dtype for member in members if member.is_floating_point()}
    arguments = [value.to(members[0].device if members else "cpu") for value in inputs.values()]
    if len(floats) == 1 and len({x.dtype for x in arguments if x.is_floating_point()}) == 1:
        moved = [x.to(*floats) if x.is_floating_point() else x for x in arguments]
    else:
        moved = arguments
    with torch.no_grad():
        results = module(*moved)
    return list(results) if isinstance(results, tuple | list) else [results]


def _measure(ours: Any, theirs: Any) -> tuple[float, float, str]:
    """The error, the tolerance, and any problem."""
    if isinstance(theirs, list):  # a sequence
        if not isinstance(ours, list | tuple) or len(ours) != len(theirs):
            return math.inf, 0, f"expected a sequence of {len(theirs)} tensors"
        measures = map(_measure, ours, theirs)
        return max(measures, key=lambda each: each[0] - each[1], default=(0, 0, ""))
    if not isinstance(ours, Tensor):
        return math.inf, 0, f"expected a tensor, got {type(ours).__name__}"
    expected, ours = from_numpy(theirs), ours.cpu()
    if ours.shape != expected.shape:
        return math.inf, 0, f"expected shape {list(expected.shape)}, got {list(ours.shape)}"
    if not (ours.is_floating_point() and expected.is_floating_point()):
        if ours.dtype != expected.dtype:
            return math.inf, 0, f"expected {expected.dtype}, got {ours.dtype}"
        tolerance = 0.0
    else:
        tolerance = max(_HALF_TOLERANCES.get(x.dtype, _TOLERANCE) for x in (ours, expected))
    errors = _errors(ours, theirs)
    return (errors.max().item() if errors.numel() else 0.0), tolerance, ""


def _errors(ours: Tensor, theirs: Any) -> Tensor:
    ours, expected = ours.cpu().double(), from_numpy(theirs).double()
    errors = ((ours - expected).abs() / expected.abs().clamp(min=1)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((ours == expected) | (ours.isnan() & expected.isnan()), 0)


def _spread(reference: Reference, inputs: Inputs, output: str, expected: Any) -> Tensor:
    """How far each element moves in ONNX Runtime when the inputs change in their last bit."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        return x * (1 + torch.finfo(x.dtype).eps * torch.randn(x.shape, generator=generator).to(x))

    spread = torch.zeros(expected.shape, dtype=torch.float64)
    for _ in range(_NUDGES):
        moved = from_numpy(reference({name: nudge(x) for name, x in inputs.items()})[output])
        if moved.shape == spread.shape:
            spread = spread.maximum(_errors(moved, expected))
    return spread
