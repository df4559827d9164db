"""Follows single elements through the calls that only move data, and from frame to frame.

Each element of a value that is no mere move has a number, and the states' come first. Running a
move on those numbers shows where each of its elements comes from.
"""

from collections.abc import Iterator

import numpy as np
import torch

from ..._torch import pytree
from .._graph.moves import INDEXING, REARRANGEMENTS
from .recording import Call, Frame, Unplannable, Value


class Elements:
    def __init__(self, frame: Frame, states: dict[Value, Value]) -> None:
        """`states` maps each state to its next value."""
        self._sources: list[Value] = []
        self._starts = [0]
        self._numbers: dict[Value, np.ndarray] = {}
        self.of_states = set(states)  # and the moves that they reach
        for state in states:
            self.numbers(state)
        self.count = self._starts[-1]
        for call in frame.calls:
            self._follow(call)
        self.following = np.concatenate(
            [np.zeros(0, np.int64), *(self.numbers(x).ravel() for x in states.values())]
        )
        self._find_roots()

    def numbers(self, value: Value) -> np.ndarray:
        if value not in self._numbers:
            first = self._starts[-1]
            self._sources.append(value)
            self._starts.append(first + value.example.numel())
            self._numbers[value] = np.arange(first, self._starts[-1]).reshape(value.shape)
        return self._numbers[value]

    def _follow(self, call: Call) -> None:
        dtype = call.outputs[0].example.dtype
        data = [x for x in call.inputs if x.example.dtype == dtype]
        is_indexing = call.name in INDEXING and dtype.is_floating_point
        if call.name == "__getitem__":
            is_own_index = any(
                x is call.inputs[0] for x in pytree.tree_leaves(call.arguments[0][1])
            )
            data, is_indexing = call.inputs[:1], not is_own_index
        if (
            (call.name in REARRANGEMENTS or is_indexing)
            and any(x.varies for x in data)
            and all(x.is_fixed for x in call.inputs if x not in data)
            and not _computes(call)
        ):
            given = {x: x.example.cpu() for x in call.inputs if x not in data}
            given |= {x: torch.from_numpy(self.numbers(x)) for x in data}
            for output, numbers in zip(call.outputs, call.run(given), strict=True):
                self._numbers[output] = numbers.contiguous().numpy()
            if not self.of_states.isdisjoint(data):
                self.of_states.update(call.outputs)

    def _find_roots(self) -> None:
        """A state's element is its root's, `depth` frames ago. One that never changes is a root."""
        moves = self.following != np.arange(self.count)
        self._roots, self._depths = self.following.copy(), moves.astype(np.int64)
        for _ in range(self.count.bit_length()):
            inner = self._roots < self.count
            self._depths[inner] += self._depths[self._roots[inner]]
            self._roots[inner] = self._roots[self._roots[inner]]
        if moves[self._roots[self._roots < self.count]].any():
            raise Unplannable("the elements of a state only change places")

    def roots(self, numbers: np.ndarray) -> np.ndarray:
        result, held = numbers.copy(), numbers < self.count
        result[held] = self._roots[numbers[held]]
        return result

    def depths(self, numbers: np.ndarray) -> np.ndarray:
        result, held = np.zeros_like(numbers), numbers < self.count
        result[held] = self._depths[numbers[held]]
        return result

    def by_source(self, numbers: np.ndarray) -> Iterator[tuple[Value, int, np.ndarray]]:
        """Each value that owns some, its first number, and their places in the flat `numbers`."""
        owners = np.searchsorted(self._starts, numbers.ravel(), side="right") - 1
        for owner in np.unique(owners):
            yield self._sources[owner], self._starts[owner], np.flatnonzero(owners == owner)

    def origins(self, numbers: np.ndarray) -> list[Value]:
        return [source for source, _, _ in self.by_source(self.roots(numbers))]


def _computes(call: Call) -> bool:
    """Scatters may add, or write a number; views may change the dtype."""
    args, kwargs = call.arguments
    if call.name == "index_put":
        return any([*args[3:], *kwargs.values()])
    if call.name == "scatter":
        return len(args) != 4 or bool(kwargs) or not isinstance(args[3], Value)
    return any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
