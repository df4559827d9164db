"""Runs as many of a Loop's steps as it can on `scan`'s operator. The caller takes any others."""

import operator
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ..._program.code import NotHeld
from ..._scan import may_fuse
from ..._scan.fused import run_plan
from ..._scan.plain import PlainLoop
from ..._scan.planning import Plan
from ..._scan.probing import DataNotHeld, StateChanges, find_plan
from ..._torch.modules import has_forward_hooks
from ..._torch.operators import writes_to
from .guesses import with_guesses

_FEWEST_STEPS = 4
_BLOCK_STEPS = 2**20
_FIRST_BLOCK = 1024  # of a loop that may stop, for whose results room is made beforehand
_FREE_PLANS = 4  # after these, sizes have to recur, or the loop has to be long
_LONG = 256
_MOST_SIZES = 256
_MOST_PLANS = 16


@dataclass
class _Notes:
    """What is known of a body, as long as its code stays the same."""

    code: str
    guessing: fx.GraphModule | None
    is_ours: bool  # whether it has no handler of the user's
    unchanged: set[int]  # the places of the values that it only passes on
    sizes: dict[Any, None] = field(default_factory=dict)
    plans: dict[Any, tuple[Plan, list[int]]] = field(default_factory=dict)
    has_failed: bool = False  # on its data


_notes: weakref.WeakKeyDictionary[Any, _Notes] = weakref.WeakKeyDictionary()


def _notes_on(body: fx.GraphModule) -> _Notes:
    notes = _notes.get(body)
    if notes is None or notes.code != body.code:
        graph = body.graph
        reads = graph.find_nodes(op="placeholder")[0].users
        results: Any = graph.output_node().args[0]
        unchanged = {
            place
            for place, result in enumerate(results)
            if result in reads and result.target is operator.getitem and result.args[1] == place
        }
        is_ours = all(type(each).__name__ != "ImportedNode" for each in body.modules())
        notes = _notes[body] = _Notes(body.code, with_guesses(body), is_ours, unchanged)
    return notes


def run_ahead(
    loop: Any, steps: int, values: list[Tensor], counts: tuple[int, int], axes: list[int]
) -> tuple[list[list[Tensor]], list[Tensor], int, bool]:
    """`values` are the body's, with whole sequences. `counts` are of the carried ones and of those.

    Returns the slices of some first steps, the carried values, the number of steps, and whether the
    condition still holds.
    """
    carried, scanned = (slice(a, a + n) for a, n in zip((1, 1 + counts[0]), counts, strict=True))
    steps = min([steps, *map(len, values[scanned])])
    slices: list[list[Tensor]] = []
    if steps < _FEWEST_STEPS or not _is_worth_it(loop, steps, values, scanned):
        return slices, values[carried], 0, True
    notes, values = _notes_on(loop.body), list(values)
    body = notes.guessing or loop.body
    places = [i for i in range(carried.start, carried.stop) if i not in notes.unchanged]
    others = list(values)
    shared = [values[i] for i in sorted(notes.unchanged) if i > 0] + values[scanned.stop :]

    def step(x: list[Tensor], state: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = list(others)
        given[0], given[scanned] = x[0], x[1:]
        for place, value in zip(places, state, strict=True):
            given[place] = value
        results = body(given)
        condition = [results[0].reshape([]).bool()] if loop.reads_condition else []
        return condition + results[carried.stop :], [results[place] for place in places]

    done, changes, goes_on, is_held = 0, 0, True, True
    while is_held and goes_on and done < steps:
        most = min(_FIRST_BLOCK + done, _BLOCK_STEPS) if loop.reads_condition else _BLOCK_STEPS
        end = min(steps, done + most)
        xs = [torch.arange(done, end, device="cpu"), *(x[done:end] for x in values[scanned])]
        plain = PlainLoop(step, xs, [values[i] for i in places], False, loop.reads_condition)
        if not may_fuse(plain):
            break
        try:
            ys, state = _run(plain, notes, [*shared, *body.buffers()])
            rows = [
                [_joined(y, axis) for y, axis in zip(ys[loop.reads_condition :], axes, strict=True)]
            ]
            count = len(ys[0]) if loop.reads_condition else plain.steps
            goes_on = not loop.reads_condition or bool(ys[0].all())
            is_held = count == end - done  # or it ended before a step at which a guess failed
        except NotHeld as reason:
            rows = [list(y.values())[loop.reads_condition :] for y in plain.ys]
            state, count, goes_on = list(plain.state.values()), len(rows), not plain.has_stopped()
            notes.has_failed |= isinstance(reason, DataNotHeld) and notes.guessing is not None
            changes += 1  # a first state may be a placeholder, or be broadcast
            is_held = isinstance(reason, StateChanges) and changes <= 2
        slices += rows
        done += count
        for place, value in zip(places, state, strict=True):
            values[place] = value
    return slices, values[carried], done, goes_on


def _run(plain: PlainLoop, notes: _Notes, shared: list[Tensor]) -> tuple[Any, Any]:
    """On tensors of the same forms a graph runs the same operators, so it is probed only once."""
    inputs, firsts = plain.tensors(), dict[int, int]()
    forms = [(x.shape[1:], x.dtype, x.requires_grad) for x in plain.sequences.values()]
    forms += [(x.shape, x.dtype, x.requires_grad) for x in (*plain.state.values(), *shared)]
    key = (
        *forms,
        *(firsts.setdefault(id(x), i) for i, x in enumerate(shared)),
        *((id(x), writes_to(x)) for x in shared if x.dtype == torch.uint8),  # packed weights
        torch.is_grad_enabled(),
    )
    if known := notes.plans.get(key):
        return run_plan(known[0], plain, inputs + [shared[i] for i in known[1]])
    if (found := find_plan(plain)) is None:
        plain.steps = len(plain.ys)
        return plain.results()
    plan, outside = found
    are_apart = len({x.untyped_storage().data_ptr() for x in outside}) == len(outside)
    if (
        notes.is_ours
        and are_apart
        and not plan.reads_values
        and firsts.keys() >= {*map(id, outside)}
    ):
        newest = key, (plan, [firsts[id(x)] for x in outside])
        notes.plans = dict([*notes.plans.items(), newest][-_MOST_PLANS:])
    return run_plan(plan, plain, inputs + outside)


def _is_worth_it(loop: Any, steps: int, values: list[Tensor], scanned: slice) -> bool:
    """A model whose sizes never repeat must not plan in every call."""
    if not all(isinstance(x, Tensor) and x.is_cpu for x in values):
        return False
    if (
        any(map(has_forward_hooks, loop.body.modules()))
        or (notes := _notes_on(loop.body)).has_failed
    ):
        return False
    sequences = range(scanned.start, scanned.stop)
    sizes = tuple(x.shape[i in sequences :] for i, x in enumerate(values))
    is_known, is_early = sizes in notes.sizes, len(notes.sizes) < _FREE_PLANS
    if not is_known:
        notes.sizes = dict.fromkeys([*notes.sizes, sizes][-_MOST_SIZES:])
    return is_known or is_early or (steps >= _LONG and not loop.reads_condition)


def _joined(stack: Tensor, axis: int) -> Tensor:
    axis %= stack.dim() - 1
    return stack.movedim(0, axis).flatten(axis, axis + 1)
