"""Writes a call as plain operators: for one frame, or for any number as `torch.vmap` would run it.

vmap runs on two numbers of frames. A size that differs between the runs is linear in that number.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._torch import pytree
from ..._torch.operators import fastest_spelling
from ..._torch.rehearsal import Step, watched
from .._graph.moves import RESHAPES
from .._runtime.batched_layers import convolve
from .recording import Call, Unplannable, Value
from .writing import Writer

_COUNTS = 2, 3

Run = tuple[list[Tensor], list[Step], list[Tensor]]  # the arguments, the steps and the results


def run_once(call: Call) -> list[Run]:
    tensors = {x: x.example.contiguous() for x in call.inputs}
    results, steps = watched(call.run, tensors)
    return [(list(tensors.values()), steps, results)] * 2


def run_mapped(call: Call) -> list[Run] | None:
    """None if vmap has no rule for the call."""

    def run(count: int) -> Run:
        given = [
            (x.example.expand(count, *x.shape) if x.varies else x.example).contiguous()
            for x in call.inputs
        ]
        mapped = torch.vmap(
            lambda _, *tensors: call.run(dict(zip(call.inputs, tensors, strict=True))),
            (0, *(0 if x.varies else None for x in call.inputs)),
            randomness="different",
        )
        results, steps = watched(mapped, torch.empty(count), *given)
        return given, steps, results

    try:
        runs = list(map(run, _COUNTS))
    except RuntimeError:
        return None
    first, second = ([_outline(step) for step in steps] for _, steps, _ in runs)
    return runs if first == second else None


def _outline(step: Step) -> Any:
    leaves, structure = pytree.tree_flatten((step.args, step.kwargs))
    kept = [repr(x) for x in leaves if type(x) is not int and not isinstance(x, Tensor)]
    return step.op, structure, kept, len(step.results)


def write(
    w: Writer, call: Call, runs: list[Run], node_of: Callable[[Value], fx.Node], count: Any = None
) -> list[fx.Node]:
    """`count` is the node for the number of frames."""
    (given, steps, results), (_, other_steps, _) = runs
    nodes = {id(x): node_of(value) for x, value in zip(given, call.inputs, strict=True)}

    def merged(x: Any, other: Any) -> Any:
        if isinstance(x, Tensor):
            return nodes.get(id(x)) or w.constant(x)
        if type(x) is int and x != other:
            size = count if other - x == 1 else w.call(operator.mul, count, other - x)
            offset = x - _COUNTS[0] * (other - x)
            return w.call(operator.add, size, offset) if offset else size
        return str(x) if isinstance(x, torch.device) else x

    for step, other in zip(steps, other_steps, strict=True):
        name = step.op.overloadpacket.__name__
        if not step.results:
            continue
        if _changes_nothing(name, step) and _changes_nothing(name, other):
            result = merged(step.args[0], None)
        elif name in RESHAPES and step.results[0].dtype == step.args[0].dtype:
            sizes = _sizes(step.shapes[1], other.shapes[1], merged)
            result = w.reshape(merged(step.args[0], None), sizes)
        else:
            args, kwargs = pytree.tree_map(merged, step[1:3], other[1:3])
            if name.startswith("as_strided"):
                args, kwargs = _for_any_strides(w, step, args), {}
            result = w.call(_target_of(step.op), *args, **kwargs)
        is_single = step.shapes[1] is not None
        for position, x in enumerate(step.results):
            nodes[id(x)] = result if is_single else w.item(result, position)
    return [merged(x, None) for x in results]


def _changes_nothing(name: str, step: Step) -> bool:
    if name == "permute":
        return list(step.args[1]) == list(range(len(step.args[1])))
    is_view = name in ("alias", "expand", "lift_fresh", "slice")
    return is_view and step.shapes[0] == step.shapes[1]


def _sizes(shape: Sequence[int], other: Sequence[int], merged: Any) -> list[Any]:
    pairs = list(zip(shape, other, strict=True))
    if sum(a != b for a, b in pairs) == 1 and 0 not in shape:
        return [a if a == b else -1 for a, b in pairs]
    return [merged(a, b) for a, b in pairs]


def _for_any_strides(w: Writer, step: Step, args: Any) -> tuple[Any, ...]:
    x = step.args[0]
    offset = [*step.args[3:], *step.kwargs.values(), None][0]
    if not step.op.is_view or not x.is_contiguous() or offset not in (None, x.storage_offset()):
        raise Unplannable("an operator in it depends on strides")
    return w.call("contiguous", args[0]), *args[1:3]


def _target_of(op: Any) -> Any:
    return convolve if op is torch.ops.aten.convolution.default else fastest_spelling(op)
