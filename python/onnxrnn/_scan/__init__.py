"""`scan`: a loop over any cell, fused. docs/architecture.md tells how."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from onnxrnn import _C

from .._program.code import NotHeld
from .._torch import capture, transforms
from .._torch.rehearsal import is_watched_by_a_library
from .._torch.scripting import is_tracing
from .captured import captured_scan
from .fused import run_fused
from .plain import PlainLoop, Step
from .probing import DataNotHeld

_HALF = (torch.float16, torch.bfloat16)


def scan(
    step: Step, xs: Any, state: Any, *, reverse: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state)` for each `x` along axis 0 of `xs`, as one operator.

    The step's Python runs for the first steps only, so it must do the same at every step.

    Args:
        step: Any callable. Gradients also reach the tensors that it reads from outside.
        xs: A tensor, or a tuple, list or dict of them, with one length on axis 0.
        state: The first state, nested in the same ways. The step must keep its structure.
        reverse: Whether to begin with the last `x`.
        strict: Whether a step that cannot be fused is an error. Otherwise it runs as the plain
            loop, with a warning that names the cause.

    Returns:
        The `y`s, stacked in the order of `xs`, and the last state.

    Raises:
        RuntimeError: With `strict`, the step cannot be fused.
        TypeError, ValueError: An argument is wrong, or a result of the step.
    """
    for name, flag in (("reverse", reverse), ("strict", strict)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
    if is_dynamo_compiling() and not capture.needs_whole_graph():
        return capture.outside_graph(_scan)(step, xs, state, reverse, strict)
    if capture.is_compiling():
        return captured_scan(step, xs, state, reverse)
    return _scan(step, xs, state, reverse, strict)


def _scan(step: Step, xs: Any, state: Any, reverse: bool, strict: bool) -> tuple[Any, Any]:
    loop = PlainLoop(step, xs, state, reverse)
    if not may_fuse(loop):
        return loop.finish()
    try:
        return run_fused(loop)
    except NotHeld as reason:
        message, is_data = f"onnxrnn.scan cannot fuse {reason}.", isinstance(reason, DataNotHeld)
    results = loop.finish() if is_data else None
    if strict:
        raise RuntimeError(message)
    warnings.warn(f"{message} It runs as a plain loop.", stacklevel=3)
    return results or loop.finish()


def may_fuse(loop: PlainLoop) -> bool:
    """In the other cases the plain loop is to be expected, and gets no warning."""
    return may_run_programs(loop.tensors()) and loop.steps > 1


def may_run_programs(tensors: Sequence[Tensor]) -> bool:
    return (
        not (is_tracing() or is_watched_by_a_library() or _C.Probe.is_watching())
        and not torch.is_autocast_enabled("cpu")
        and transforms.are_plain(tensors)
        and all(x.is_cpu and x.dtype not in _HALF and x.numel() > 0 for x in tensors)
    )
