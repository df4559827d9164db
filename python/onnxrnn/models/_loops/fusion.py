"""Replaces a loop over a cell by one call, once that is seen to give the loop's results.

The same code runs on sample tensors to check a match, and on proxies to write it into the graph.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ..._operators.calls import STATES, RecurrentCall
from ..._torch.rehearsal import Rehearsal
from .. import _runtime
from .._passes import skip_unused_sequence
from .algebra import Atom, Reading, Weight, only_atom
from .calls import Facts, LoopCall
from .cells import Cell, Lookup, find_cells

_MOST_FLAGS = 2
_MOST_STEPS = 5
_MOST_WIDTHS = 8
_FREE_SIZE = 6
_SHARES_OF_TRUE = (0.2, 0.4, 0.5, 0.6, 0.8, 0.5)  # of the flags, in each trial

Roles = dict[fx.Node, tuple[str, bool]]  # for each flag: what it is, and its value in a plain step


@dataclass
class _Inputs:
    outer: list[Any]  # for each place in the body's list
    get: Lookup
    steps: Any

    def sequence(self, call: LoopCall, item: fx.Node) -> Any:
        source = call.sequence_of(item)
        return self.outer[source] if isinstance(source, int) else self.get(source)


def fuse(call: LoopCall) -> bool:
    if any(node.op == "call_module" for node in call.body.nodes) or any(call.node.args[5]):
        return False
    match = None
    with suppress(Exception), Rehearsal():  # samples may not suit the body
        match = _find_match(call)
    if match is None:
        return False
    cell, roles, choices, ranks = match
    tracer = fx.proxy.GraphAppendingTracer(call.node.graph)
    proxy: Any = functools.partial(fx.Proxy, tracer=tracer)
    wrap = functools.partial(fx.map_arg, fn=proxy)
    inputs = _Inputs(
        wrap(call.outer), lambda node: wrap(call.hoisted(node)), wrap(call.node.args[0])
    )
    before = call.node.prev
    outcomes = _outcomes(call, cell, roles, inputs, ranks)
    for read in call.read_results():
        read.replace_all_uses_with(outcomes[choices[read.args[1]]]().node)
        read.graph.erase_node(read)
    while (before := before.next) is not call.node:
        if before.target is cell.op:
            skip_unused_sequence.rewrite(None, before)  # type: ignore[arg-type]
    call.node.graph.erase_node(call.node)
    return True


def _find_match(call: LoopCall) -> Any:
    if any(each.dtype is None or each.shape is None for each in call.facts):
        return None
    samples = next(_samples(call), None)
    if samples is None:
        return None
    values = _step(call, samples[0], 0, {})
    items = [node for node in call.body.nodes if call.sequence_of(node) is not None]
    flags = [node for node in items if values[node].dtype == torch.bool]
    if len(flags) > _MOST_FLAGS:
        return None
    ranks = [x.dim() for x in samples[0]]
    trials = functools.cache(lambda: [_run_loop(call, each, items) for each in samples])
    for flag in flags:
        seen = torch.cat([each.sequence(call, flag)[: each.steps] for each, _ in trials()])
        if seen.all() or not seen.any():
            return None

    @functools.cache
    def reading(settings: tuple[bool, ...]) -> Reading:
        fixed = {f: torch.full_like(values[f], x) for f, x in zip(flags, settings, strict=True)}
        return Reading(call, _step(call, samples[0], 0, fixed), flags)

    for plain in itertools.product((True, False), repeat=len(flags)):
        for cell in find_cells(call, reading(plain)):
            if values[cell.item].dtype not in (torch.float32, torch.float64):
                continue  # a half type rounds its states, and the operators do not
            for kinds in itertools.permutations(("mask", "resets"), len(flags)):
                roles = dict(zip(flags, zip(kinds, plain, strict=True), strict=True))
                skipping = tuple(x != (kind == "mask") for kind, x in roles.values())
                if not _only_chooses(call, cell, reading(plain), reading(skipping)):
                    continue
                if (choices := _choose(call, cell, roles, trials(), ranks)) is not None:
                    return cell, roles, choices, ranks
    return None


def _only_chooses(call: LoopCall, cell: Cell, plain: Reading, skipping: Reading) -> bool:
    """Whether each result is a state, old or new, or a filling. Samples cannot show that it is."""
    new = [plain.sums[call.results[place]] for place in cell.states]
    for place in {*cell.states, *(1 + read.args[1] for read in call.read_results())}:
        for reading in (plain, skipping):
            value = reading.sums[call.results[place]]
            atom = only_atom(value)
            source = atom.node if isinstance(atom, Weight) and not atom.operand else None
            source = atom.source if isinstance(atom, Atom) else source
            is_given = type(source) is int or (
                isinstance(source, fx.Node) and call.is_invariant(source)
            )
            is_counter = place in call.carried and not _is_float(call.facts[place])
            if not (value in new or is_given or is_counter or not value):
                return False
    return True


def _samples(call: LoopCall) -> Iterator[list[list[Tensor]]]:
    """For each trial. Where the widths of inputs or states are unknown, the weights' are tried."""
    generator = torch.Generator().manual_seed(0)
    matrices = [each.initial for each in call.facts if each.initial is not None]
    widths = sorted({size for x in matrices if x.dim() >= 2 for size in x.shape[-2:]}) or [1]
    for input_width, state_width in itertools.product(widths[:_MOST_WIDTHS], repeat=2):
        shapes = []
        for place, each in enumerate(call.facts):
            shapes.append([_FREE_SIZE if size is None else size for size in each.shape or ()])
            if each.shape and each.shape[-1] is None and _is_float(each):
                shapes[-1][-1] = state_width if place in call.carried else input_width
        draw = functools.partial(_draw, call, shapes, generator)
        with suppress(RuntimeError):
            _step(call, draw(0.5), 0, {})
            yield list(map(draw, _SHARES_OF_TRUE))


def _draw(call: LoopCall, shapes: Any, generator: torch.Generator, share: float) -> list[Tensor]:
    return [_sample(*pair, share, generator) for pair in zip(call.facts, shapes, strict=True)]


def _sample(facts: Any, shape: list[int], share: float, generator: torch.Generator) -> Tensor:
    """Weights are the model's own. Zeros are not kept, as they would hide what becomes of them."""
    is_weight = facts.initial is not None and facts.dtype != torch.bool and facts.initial.any()
    if is_weight or facts.number is not None:
        return facts.initial
    uniform = torch.rand(shape, generator=generator, dtype=torch.float64)
    if facts.dtype == torch.bool:
        return uniform < share
    return (2 * uniform - 1).to(facts.dtype)


def _step(call: LoopCall, outer: list[Tensor], step: int, fixed: dict[fx.Node, Tensor]) -> Any:
    """The value of each of the body's nodes."""
    listed = [x[step] if place in call.scanned else x for place, x in enumerate(outer)]
    interpreter = fx.Interpreter(call.loop.body, garbage_collect_values=False)
    interpreter.extra_traceback = False
    interpreter.run([torch.tensor(step), *listed[1:]], initial_env=dict(fixed))
    return interpreter.env


def _run_loop(
    call: LoopCall, outer: list[Tensor], items: list[fx.Node]
) -> tuple[_Inputs, list[Tensor]]:
    inputs = _Inputs(outer, _step(call, outer, 0, {}).__getitem__, _MOST_STEPS)
    inputs.steps = min(_MOST_STEPS, *(len(inputs.sequence(call, item)) for item in items))
    current, pieces = list(outer), []
    for step in range(inputs.steps):
        results = list(map(_step(call, current, step, {}).get, call.results))
        current[1 : call.carried.stop] = results[1 : call.carried.stop]
        pieces.append(results[call.carried.stop :])
    return inputs, [*current[1 : call.carried.stop], *map(torch.cat, zip(*pieces, strict=True))]


def _choose(
    call: LoopCall, cell: Cell, roles: Roles, trials: Any, ranks: list[int]
) -> dict[int, Any] | None:
    """For each result that is read, an outcome that equals it in every trial."""
    runs = [(_outcomes(call, cell, roles, inputs, ranks), expected) for inputs, expected in trials]

    def is_same(outcome: Callable[[], Tensor], expected: Tensor) -> bool:
        with suppress(RuntimeError):
            ours = outcome()
            is_alike = (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
            return is_alike and torch.allclose(
                ours, expected, 1e-4, 1e-5 * max(1, float(expected.abs().max()))
            )
        return False

    choices = {}
    for index in (read.args[1] for read in call.read_results()):
        # A state is none of the other carried values, however alike the samples make them.
        keys = [key for key in runs[0][0] if key[0] != "final" or key[1] == index + 1]
        fitting = (k for k in keys if all(is_same(own[k], wanted[index]) for own, wanted in runs))
        if (choice := next(fitting, None)) is None:
            return None
        choices[index] = choice
    return choices


def _outcomes(
    call: LoopCall, cell: Cell, roles: Roles, inputs: _Inputs, ranks: list[int]
) -> dict[Any, Callable[[], Any]]:
    """All that the loop's results might be, each made on demand."""
    steps, outer, is_matrix = inputs.steps, inputs.outer, ranks[cell.states[0]] == 2
    x = inputs.sequence(call, cell.item).narrow(0, 0, steps)
    flags = {}
    for flag, (kind, plain) in roles.items():
        own = inputs.sequence(call, flag).narrow(0, 0, steps).reshape([steps, x.size(1)])
        flags[kind] = own if plain == (kind == "mask") else own.logical_not()
    tensors = cell.weights(inputs.get)
    for name, place in zip(STATES, cell.states, strict=False):
        tensors[name] = outer[place].unsqueeze(0) if is_matrix else outer[place]
    results = RecurrentCall(cell.op, {"X": x} | tensors | cell.attributes | flags).run()

    def y() -> Any:
        return results[0].squeeze(1) if is_matrix else results[0]

    def state(index: int) -> Any:
        last = results[1 + index].squeeze(0) if is_matrix else results[1 + index]
        if isinstance(steps, int) and steps > 0:
            return last
        # After no step the operators give zeros.
        return last + outer[cell.states[index]] * _maximum(1 - steps, 0)

    def filled(place: int | None, only_at_first: bool) -> Any:
        shown = flags["mask"].cumsum(0).gt(0) if only_at_first else flags["mask"]
        shown = shown.unsqueeze(-1) if is_matrix else shown.unsqueeze(-1).unsqueeze(1)
        return torch.where(shown, y(), 0.0 if place is None else outer[place])

    def last_of(sequence: Callable[[], Any], place: int) -> Any:
        return torch.cat([outer[place].unsqueeze(0), sequence()]).select(0, -1)

    sequences: dict[Any, Callable[[], Any]] = {("y",): y}
    if "mask" in flags:
        fills = [
            None,
            *(
                p
                for p in range(1, len(outer))
                if p not in call.scanned and _is_float(call.facts[p])
            ),
        ]
        for fill, at_first in itertools.product(fills, (False, True)):
            sequences["filled", fill, at_first] = functools.partial(filled, fill, at_first)
    outcomes = dict(sequences)
    for place in call.carried:
        if place in cell.states:
            outcomes["final", place] = functools.partial(state, cell.states.index(place))
        elif place not in call.changing:
            outcomes["final", place] = functools.partial(outer.__getitem__, place)
        elif not _is_float(call.facts[place]):
            if any(call.counter(read) is not None for read in call.places if read.args[1] == place):
                outcomes["final", place] = functools.partial(operator.add, outer[place], steps)
        else:
            for key, sequence in sequences.items():
                outcomes["final", place, key] = functools.partial(last_of, sequence, place)
    return outcomes


def _is_float(facts: Facts) -> bool:
    return facts.dtype is not None and facts.dtype.is_floating_point


def _maximum(a: Any, b: int) -> Any:
    if isinstance(a, fx.Proxy):
        return a.tracer.create_proxy("call_function", _runtime.maximum, (a, b), {})
    return max(a, b)
