"""Writes the calls that need their own past as a loop over frames."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import fx, nn

from .._runtime import Loop
from . import lowering
from .delays import NodeOf, gathered
from .elements import Elements
from .recording import Call, Value
from .writing import Writer


def write_loop(
    w: Writer,
    body: Writer,
    count: fx.Node,
    carried: dict[fx.Node, tuple[fx.Node, fx.Node]],
    scanned: dict[fx.Node, fx.Node],
    operands: dict[fx.Node, fx.Node],
    collected: Sequence[fx.Node],
) -> list[fx.Node]:
    """The dicts map the body's arguments to the outer nodes; `carried` also to their next values.

    Returns the last carried values, then the collected ones with a time axis.
    """
    true = body.constant(torch.tensor(True, device=w.device))
    slices = [body.call("unsqueeze", each, 0) for each in collected]
    module: nn.Module = body.finish(
        [body.argument(), *carried, *scanned, *operands],
        [true, *(new for _, new in carried.values()), *slices],
    )
    results = w.call_module(
        Loop("The loop over frames", module, reads_condition=False),
        count,
        True,
        w.constant(torch.tensor(0, device=w.device)),
        [first for first, _ in carried.values()],
        list(operands.values()),
        [0] * len(slices),
        [],
        list(scanned.values()),
    )
    return [w.item(results, position) for position in range(len(carried) + len(slices))]


class Cycle:
    """`outer_of` gives a value from outside, with a time axis if it varies."""

    def __init__(self, w: Writer, elements: Elements, outer_of: NodeOf, initial_of: NodeOf) -> None:
        self._w, self._body, self._elements = w, Writer(w.device), elements
        self._outer_of, self._initial_of = outer_of, initial_of
        self._nodes: dict[Value, fx.Node] = {}
        self._carried: dict[Value, tuple[fx.Node, np.ndarray]] = {}
        self._scanned: dict[fx.Node, fx.Node] = {}
        self._operands: dict[fx.Node, fx.Node] = {}

    def write(
        self, calls: list[Call], results: list[Value], count: fx.Node
    ) -> dict[Value, fx.Node]:
        elements = self._elements
        self._fed_back = fed_back(elements, calls)
        for state, _, places in elements.by_source(numbers := self._to_carry()):
            self._carried[state] = self._body.argument(), numbers[places]
        for call in calls:
            made = lowering.write(self._body, call, lowering.run_once(call), self._node_of)
            self._nodes.update(zip(call.outputs, made, strict=True))
        carried = {
            node: (
                gathered(self._w, elements, own, self._initial_of),
                self._row_of(elements.following[own]),
            )
            for node, own in self._carried.values()
        }
        collected = [self._nodes[x] for x in results]
        made = write_loop(
            self._w, self._body, count, carried, self._scanned, self._operands, collected
        )
        return dict(zip(results, made[len(carried) :], strict=True))

    def _to_carry(self) -> np.ndarray:
        """The states' elements that the calls read, and those that later become them."""
        elements = self._elements
        needed = np.zeros(elements.count, bool)
        for numbers in map(elements.numbers, self._fed_back):
            while len(numbers := numbers[numbers < elements.count]):
                numbers = numbers[~needed[numbers]]
                needed[numbers] = True
                numbers = elements.following[numbers]
        return np.flatnonzero(needed)

    def _node_of(self, value: Value) -> fx.Node:
        if value in self._fed_back:
            return self._body.reshape(self._row_of(self._elements.numbers(value)), value.shape)
        if value not in self._nodes:
            self._nodes[value] = self._body.argument()
            kind = self._scanned if value.varies else self._operands
            kind[self._nodes[value]] = self._outer_of(value)
        return self._nodes[value]

    def _row_of(self, numbers: np.ndarray) -> fx.Node:
        parts = []
        for source, first, places in self._elements.by_source(numbers):
            if source in self._carried:
                node, own = self._carried[source]
                width, inner = len(own), np.searchsorted(own, numbers.flat[places])
            else:
                node, width = self._node_of(source), source.example.numel()
                inner = numbers.flat[places] - first
            parts.append((self._body.take(node, width, inner), places))
        return self._body.join(parts)


def fed_back(elements: Elements, calls: list[Call]) -> list[Value]:
    """The inputs that come from states, and hold results of these calls."""
    own = set(calls)
    inputs = dict.fromkeys(x for call in calls for x in call.inputs if x in elements.of_states)
    return [x for x in inputs if any(o.maker in own for o in elements.origins(elements.numbers(x)))]
