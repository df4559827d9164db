"""Runs a module beside the reference, and measures how far apart they are."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._packed import storage_types_of
from ..._torch import pytree
from .._read.tensors import from_numpy
from .quantised import flat, judge
from .reference import Reference
from .report import Comparison
from .samples import Inputs
from .traits import Traits

_TOLERANCE = 1e-4
_HALF_TOLERANCES: dict[Any, float] = {torch.float16: 1e-2, torch.bfloat16: 5e-2}

# Some models amplify float32's rounding beyond the tolerance in a few elements, in any runtime.
_NUDGES = 8
_SPREADS = 4
_MOST_ROUNDING = 10  # tolerances
_LEAST_CHAOS = 1e-2
_ENOUGH_DRAWS = 16
_INT8_STEP = 1e-2
_MANY_ELEMENTS = 256
_TIPS = (1, -1, 2, -2, 5, -5, 10, -10)  # few elements need more tries to show that they can move


def compare(
    reference: Reference,
    module: Callable[..., Any],
    samples: list[Inputs],
    least_tolerance: float = 0.0,
) -> list[Comparison]:
    traits = reference.traits
    storage = storage_types_of(module)
    comparisons = []
    for inputs in samples:
        expected = reference(inputs)
        shapes = {name: tuple(value.shape) for name, value in inputs.items()}
        try:
            results = _match(_run(module, inputs, traits), list(expected.values()))
        except Exception as error:
            problem = f"the module failed: {type(error).__name__}: {_gist(error)}"
            comparisons += [Comparison(name, shapes, math.inf, 0, problem) for name in expected]
            continue
        nudged = functools.cache(functools.partial(_listed_runs, reference, inputs))
        truth = reference.in_float(inputs)
        for (name, theirs), ours in zip(expected.items(), results, strict=True):
            halves = traits.half_types.get(name, set())
            runs = functools.partial(nudged, max((torch.finfo(x).eps for x in halves), default=0))
            if name in traits.random_outputs:
                comparisons.append(_compare_random(name, shapes, ours, theirs, runs))
                continue
            largest, tolerance, problem = _measure(ours, theirs)
            narrow = storage | halves
            if tolerance:
                tolerance = max(
                    tolerance, least_tolerance, *(_HALF_TOLERANCES.get(x, 0) for x in narrow)
                )
            each = Comparison(name, shapes, largest, tolerance, problem)
            if truth:
                shaken = (run[name] for run in _nudged_runs(reference, inputs, _INT8_STEP))
                redrawn = (
                    (reference(other)[name], (reference.in_float(other) or {})[name])
                    for other in _nudged_inputs(inputs, _INT8_STEP)
                )
                each = judge(each, ours, theirs, truth[name], shaken, redrawn)
            elif not problem and not each and torch.int8 in storage:
                each = judge(each, ours, theirs, None)
            elif each.tolerance < each.error < math.inf:
                if traits.rounds_to_steps and _are_ties(each, ours, theirs, reference, inputs):
                    each = replace(each, is_tie=True)
                else:
                    each = _allow_for_rounding(each, ours, theirs, [run[name] for run in runs()])
            comparisons.append(each)
    return comparisons


def _match(results: Any, expected: list[Any]) -> list[Any]:
    """One result for each output. The ONNX exporter flattens nested ones, and drops None."""
    if len(expected) == 1 and isinstance(expected[0], list):
        return [results]
    if not any(isinstance(each, list) for each in expected):
        results = [leaf for leaf in pytree.tree_leaves(results) if leaf is not None]
    if len(results) != len(expected):
        raise ValueError(f"expected {len(expected)} outputs, got {len(results)}")
    return list(results)


def _compare_random(name: str, shapes: Any, ours: Any, theirs: Any, nudged: Any) -> Comparison:
    problem = _measure(ours, theirs)[2]
    if problem and any(_measure(_as_tensors(run[name]), theirs)[2] for run in nudged()):
        problem = ""  # the shape is random too
    if not problem and _is_finite(_as_tensors(theirs)) and not _is_finite(ours):
        problem = "expected finite values"
    if not _measure(ours, theirs)[2] and len(errors := _errors(ours, theirs)) >= _ENOUGH_DRAWS:
        spread = max(
            (each.norm() for each in _spreads(theirs, [run[name] for run in nudged()])), default=0
        )
        if 0 < _SPREADS * spread < (errors - _TOLERANCE).clamp(min=0).norm():
            problem = problem or "it is random, but much further off than ONNX Runtime's own runs"
    return Comparison(name, shapes, math.inf if problem else 0, 0, problem, is_random=True)


def _are_ties(each: Comparison, ours: Any, theirs: Any, reference: Reference, inputs: Any) -> bool:
    """Whether we are off no more often and no further than ONNX Runtime when near ties tip over."""

    def measures(result: Any) -> Tensor:
        is_off = _errors(result, theirs) > each.tolerance
        gaps = (flat(result) - flat(theirs)).abs().where(is_off, 0)
        gaps = (
            is_off.double() if pytree.tree_leaves(ours)[0].dtype == torch.int64 else gaps
        )  # labels
        return torch.stack([is_off.sum(), gaps.norm(), gaps.max()])

    own, most = measures(ours), torch.zeros(3, dtype=torch.float64, device="cpu")
    for tip in _TIPS[: 2 if len(flat(ours)) >= _MANY_ELEMENTS else None]:
        share = tip * max(_TOLERANCE, each.tolerance / 10)  # half types move values further
        run = _as_tensors(reference.tipped(inputs, share)[each.output])
        if not _measure(run, theirs)[2]:
            most = most.fmax(measures(run))
        if (own <= 2 * most).all():
            return True
    return False


def _allow_for_rounding(each: Comparison, ours: Any, theirs: Any, nudged: list[Any]) -> Comparison:
    if not (spreads := _spreads(theirs, nudged)):
        return each
    errors, spread = _errors(ours, theirs), torch.stack(spreads)
    if each.error <= _MOST_ROUNDING * each.tolerance:
        allowed = each.tolerance + _SPREADS * spread.amax(0)
        if (errors <= allowed).all():
            return replace(each, is_rounding=True)
    is_chaotic = _LEAST_CHAOS <= spread.max() < math.inf
    return replace(
        each, is_chaotic=bool(is_chaotic and errors.norm() <= 2 * spread.norm(dim=1).max())
    )


def _spreads(theirs: Any, others: list[Any]) -> list[Tensor]:
    return [
        _errors(run, theirs) for run in map(_as_tensors, others) if not _measure(run, theirs)[2]
    ]


def _as_tensors(result: Any) -> Any:
    return [*map(from_numpy, result)] if isinstance(result, list) else from_numpy(result)


def _is_finite(result: Any) -> bool:
    return all(x.isfinite().all() for x in pytree.tree_leaves(result))


def _gist(error: Exception) -> str:
    """TorchScript puts its traceback before the message."""
    return (str(error).strip().splitlines() or [""])[-1]


def _members(module: Any) -> list[Tensor]:
    return list(module.state_dict().values()) if isinstance(module, torch.nn.Module) else []


def _run(module: Callable[..., Any], inputs: Inputs, traits: Traits) -> Any:
    """Calls the module on its own device, and in its own dtype if it was moved to another."""
    members = _members(module)
    floats = {member.dtype for member in members if member.is_floating_point()}
    arguments = [value.to(members[0].device if members else "cpu") for value in inputs.values()]
    floats -= traits.all_half_types  # the model casts to these itself
    if len(floats) == 1 and len({x.dtype for x in arguments if x.is_floating_point()}) == 1:
        moved = [x.to(next(iter(floats))) if x.is_floating_point() else x for x in arguments]
    else:
        moved = arguments
    with torch.no_grad():
        return module(*moved)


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
        if not torch.equal(ours, expected):  # float64 may not tell them apart
            return max(_errors(ours, theirs).max().item(), math.ulp(0)), 0.0, ""
        tolerance = 0.0
    else:
        tolerance = max(_HALF_TOLERANCES.get(x.dtype, _TOLERANCE) for x in (ours, expected))
    errors = _errors(ours, theirs)
    return (errors.max().item() if errors.numel() else 0.0), tolerance, ""


def _errors(ours: Any, theirs: Any) -> Tensor:
    """For each element of a tensor, or of a sequence of them, in one row."""
    ours, expected = (
        torch.cat([x.cpu().double().flatten() for x in pytree.tree_leaves(each)])
        for each in (ours, _as_tensors(theirs))
    )
    errors = ((ours - expected).abs() / expected.abs().clamp(min=1)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((ours == expected) | (ours.isnan() & expected.isnan()), 0)


def _listed_runs(reference: Reference, inputs: Inputs, least_step: float) -> list[dict[str, Any]]:
    return list(_nudged_runs(reference, inputs, least_step))


def _nudged_runs(
    reference: Reference, inputs: Inputs, least_step: float
) -> Iterator[dict[str, Any]]:
    """ONNX Runtime's results when the inputs change in their last bit, or by `least_step`."""
    return map(reference, _nudged_inputs(inputs, least_step))


def _nudged_inputs(inputs: Inputs, least_step: float) -> Iterator[Inputs]:
    generator = torch.Generator().manual_seed(0)

    def nudge(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        step = max(torch.finfo(x.dtype).eps, least_step)
        return x * (1 + step * torch.randn(x.shape, generator=generator).to(x))

    for _ in range(_NUDGES):
        yield {name: nudge(x) for name, x in inputs.items()}
