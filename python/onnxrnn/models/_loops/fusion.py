"""Replaces a loop over a cell by one call, where the algebra shows that to give the same results.

The body is read once for each setting of its flags. In each, the new states must be what the
operators' `mask` and `resets` would make them.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..._operators.calls import STATES, RecurrentCall
from .. import _runtime
from .._passes import skip_unused_sequence
from .algebra import Atom, Reading, Sum, Weight, alone, number, only_atom
from .calls import LoopCall
from .cells import Cell, find_cells
from .samples import Sample

_MOST_FLAGS = 2

Roles = dict[fx.Node, tuple[str, bool]]  # for each flag: what it is, and its value in a plain step
Outcome = Callable[["_Writer"], Any]  # writes one of the loop's results


def fuse(call: LoopCall, sample: Sample) -> bool:
    if any(call.node.args[5]) or (match := _find_match(call, sample)) is None:
        return False
    proof, outcomes = match
    before = call.node.prev
    writer = _Writer(call, proof.cell, proof.roles, sample)
    for read in call.read_results():
        read.replace_all_uses_with(outcomes[read.args[1]](writer).node)
        read.graph.erase_node(read)
    while (before := before.next) is not call.node:
        if before.target is proof.cell.op:
            skip_unused_sequence.rewrite(None, before)  # type: ignore[arg-type]
    delattr(call.node.graph.owning_module, call.node.target)
    call.node.graph.erase_node(call.node)
    return True


def _find_match(call: LoopCall, sample: Sample) -> "tuple[_Proof, dict[int, Any]] | None":
    values = sample.run({})
    items = [node for node in call.body.nodes if call.sequence_of(node) is not None]
    flags = [node for node in items if values[node].dtype == torch.bool]
    inputs = [values[node] for node in items if node not in flags and node.users]
    # A half type rounds its states, and the operators do not.
    if (
        len(flags) > _MOST_FLAGS
        or not inputs
        or inputs[0].dtype not in (torch.float32, torch.float64)
    ):
        return None

    @functools.cache
    def reading(settings: tuple[bool, ...], zeros: tuple[int, ...] = ()) -> Reading:
        fixed = {f: torch.full_like(values[f], x) for f, x in zip(flags, settings, strict=True)}
        return Reading(call, sample.run(fixed), flags, inputs[0], sample.free_size, zeros)

    for plain in itertools.product((True, False), repeat=len(flags)):
        for cell in find_cells(call, reading(plain)):
            for kinds in itertools.permutations(("mask", "resets"), len(flags)):
                roles = dict(zip(flags, zip(kinds, plain, strict=True), strict=True))
                proof = _Proof(call, cell, roles, sample, values, reading)
                if proof.shapes_fit() and proof.states_follow():
                    outcomes = {
                        x.args[1]: proof.outcome(1 + x.args[1]) for x in call.read_results()
                    }
                    if all(outcomes.values()):
                        return proof, outcomes
    return None


@dataclass
class _Proof:
    call: LoopCall
    cell: Cell
    roles: Roles
    sample: Sample
    values: dict[fx.Node, Any]
    reading: Callable[..., Reading]

    def _sum(self, place: int, skips: bool, resets: bool, zeros: tuple[int, ...] = ()) -> Sum:
        """Of one of the body's results, with some states taken as zero."""
        pairs = self.roles.values()
        settings = tuple(plain != (skips if kind == "mask" else resets) for kind, plain in pairs)
        return self.reading(settings, zeros).sums[self.call.results[place]]

    def _cases(self, kind: str) -> tuple[bool, ...]:
        return (False, True) if any(own == kind for own, _ in self.roles.values()) else (False,)

    def _state_shape(self) -> tuple[int, ...]:
        return tuple(self.sample.outer[self.cell.states[0]].shape)

    def shapes_fit(self) -> bool:
        call, source = self.call, self.call.sequence_of(self.cell.item)
        x = self.sample.outer[source] if isinstance(source, int) else self.values[source]
        if x.dim() != 3 or self._state_shape() not in [
            (*one, x.size(1), self.cell.width) for one in ((), (1,))
        ]:
            return False
        states = (
            x
            for i in self.cell.states
            for x in (self.sample.outer[i], self.values[call.results[i]])
        )
        return all(each.shape == self._state_shape() for each in states) and all(
            self.values[flag].numel() == x.size(1) for flag in self.roles
        )

    def states_follow(self) -> bool:
        """A reset makes the old states zero, and a skipped step keeps them."""
        states = tuple(self.cell.states)
        for place, skips, resets in itertools.product(
            states, self._cases("mask"), self._cases("resets")
        ):
            if skips:
                expected = number(0) if resets else alone(Atom("state", place))
            else:
                expected = self._sum(place, False, False, states if resets else ())
            if self._sum(place, skips, resets) != expected:
                return False
        return True

    def outcome(self, place: int) -> Outcome | None:
        call = self.call
        if place not in call.carried:
            return self._sequence(place, (1, *self._state_shape()))
        if place in self.cell.states:
            return lambda writer: writer.last_state(self.cell.states.index(place))
        if place not in call.changing:
            return lambda writer: writer.outer[place]
        if any(call.counter(read) is not None for read, own in call.places.items() if own == place):
            return lambda writer: writer.outer[place] + writer.steps
        sequence = self._sequence(place, self._state_shape())
        return sequence and (lambda writer: writer.last_of(sequence(writer), place))

    def _sequence(self, place: int, shape: tuple[int, ...]) -> Outcome | None:
        """All the values that a result takes, if those are h or, at skipped steps, one filling."""
        h, cases = self.cell.states[0], self._cases("resets")

        def is_like(other: int, skips: bool) -> bool:
            return all(self._sum(place, skips, x) == self._sum(other, skips, x) for x in cases)

        if self.values[self.call.results[place]].shape != shape or not is_like(h, False):
            return None
        if not self._cases("mask")[-1] or is_like(h, True):
            return _Writer.y
        filling, *others = {self._sum(place, True, x) for x in cases}
        atom = only_atom(filling)
        if others or not filling:
            return None if others else lambda writer: writer.filled(0.0)
        if isinstance(atom, Weight) and atom.operand is None and self._is_whole(atom):
            return lambda writer: writer.filled(writer.get(atom.node).reshape([-1]))
        if not isinstance(atom, Atom) or atom.kind not in ("invariant", "state"):
            return None
        if atom.kind == "invariant":
            fits = self.values[atom.source].shape == self._state_shape()
            return (lambda writer: writer.filled(writer.get(atom.source))) if fits else None
        # The last value that was shown: h, once a step has been taken.
        shown = atom.source
        fits = self.sample.outer[shown].shape == self._state_shape() and len(cases) == 1
        if fits and is_like(shown, False) and is_like(shown, True):
            return lambda writer: writer.filled(writer.outer[shown], only_at_first=True)
        return None

    def _is_whole(self, row: Weight) -> bool:
        return (row.first, row.end) == (0, self.values[row.node].numel())


class _Writer:
    """Writes the call before the loop's node, and then its results on demand."""

    def __init__(self, call: LoopCall, cell: Cell, roles: Roles, sample: Sample) -> None:
        self._call, self._cell = call, cell
        self._tracer = fx.proxy.GraphAppendingTracer(call.node.graph)
        self.outer, self.steps = self._proxies([call.outer, call.node.args[0]])
        self._is_matrix = sample.outer[cell.states[0]].dim() == 2

        x = self._sequence(cell.item)
        states = [self.outer[place] for place in cell.states]
        flags = {flag: self._sequence(flag) for flag in roles}
        # The body broadcasts a batch of 1, and the operators do not.
        rows = x.size(1)
        for place, state in zip(cell.states, states, strict=True):
            if call.facts[place].shape[-2] != 1:  # type: ignore[index]
                rows = self._function(_runtime.broadcast, rows, state.size(-2))
        self._rows, self._flags = rows, {}
        for flag, (kind, plain) in roles.items():
            own = flags[flag].unsqueeze(-1).flatten(1).expand([-1, rows])
            self._flags[kind] = own if plain == (kind == "mask") else own.logical_not()
        tensors = {"X": x.expand([-1, rows, -1])} | cell.weights(self.get)
        for name, state in zip(STATES, states, strict=False):
            tensors[name] = state.expand([1, rows, cell.width])
        self._results = RecurrentCall(cell.op, tensors | cell.attributes | self._flags).run()

    def _proxies(self, nodes: Any) -> Any:
        return fx.map_arg(nodes, lambda node: fx.Proxy(node, self._tracer))  # type: ignore[arg-type, return-value]

    def _function(self, function: Any, *args: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, {})

    def get(self, invariant: fx.Node) -> Any:
        return self._proxies(self._call.hoisted(invariant))

    def _sequence(self, item: fx.Node) -> Any:
        source = self._call.sequence_of(item)
        whole = self.outer[source] if isinstance(source, int) else self.get(source)
        return whole.narrow(0, 0, self.steps)

    def y(self) -> Any:
        return self._results[0].squeeze(1) if self._is_matrix else self._results[0]

    def last_state(self, index: int) -> Any:
        last = self._results[1 + index].squeeze(0) if self._is_matrix else self._results[1 + index]
        if isinstance(self.steps, int) and self.steps > 0:
            return last
        # After no step the operators give zeros.
        is_empty = self._function(_runtime.maximum, 1 - self.steps, 0)
        return last + self.outer[self._cell.states[index]] * is_empty

    def filled(self, filling: Any, only_at_first: bool = False) -> Any:
        shown = self._flags["mask"].cumsum(0).gt(0) if only_at_first else self._flags["mask"]
        shown = shown.unsqueeze(-1) if self._is_matrix else shown.unsqueeze(-1).unsqueeze(1)
        return torch.where(shown, self.y(), filling)

    def last_of(self, sequence: Any, place: int) -> Any:
        shape = [1] * (1 if self._is_matrix else 2) + [self._rows, self._cell.width]
        return torch.cat([self.outer[place].expand(shape), sequence]).select(0, -1)
