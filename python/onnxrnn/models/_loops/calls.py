"""One call of a loop, with what is known of the values in its body."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .._graph import dependence
from .._graph.dependence import Depends
from .._graph.moves import RESHAPES, is_call_of
from .._graph.values import Value, constant_of, dtype_of, initial_of, shape_of

NO_STEP_LIMIT = 2**63 - 1
_COUNTING_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


@dataclass(frozen=True)
class Facts:
    """What translation knew of a value that goes into a loop."""

    dtype: torch.dtype | None
    shape: list[int | None] | None
    initial: Tensor | None
    number: float | None  # if it is a constant without axes

    @classmethod
    def of(cls, value: Value) -> "Facts":
        constant, sizes = value if type(value) is Tensor else constant_of(value), shape_of(value)
        shape = None if sizes is None else [n if type(n) is int else None for n in sizes]
        number = constant.item() if constant is not None and constant.dim() == 0 else None
        initial = initial_of(value)
        return cls(dtype_of(value), shape, None if initial is None else initial.detach(), number)


class LoopCall:
    """The body reads a list: the step, the carried values, this step's items, and the operands."""

    def __init__(self, node: Any, loop: Any) -> None:
        self.node, self.loop, self.body = node, loop, loop.body.graph
        self.facts: list[Facts] = vars(loop).pop("facts")  # for each place in that list
        self.carried = range(1, 1 + len(node.args[3]))
        self.scanned = range(self.carried.stop, self.carried.stop + len(node.args[7]))
        self.results = self.body.output_node().args[0]  # a carried value's is at its own place
        self.places = {
            read: read.args[1] for read in self.body.find_nodes(op="placeholder")[0].users
        }
        self.changing = {0, *self.scanned}
        self.changing.update(i for i in self.carried if self.places.get(self.results[i]) != i)
        unchanging = [read for read, place in self.places.items() if place not in self.changing]
        self._depends = dependence.of_nodes(self.body, dict.fromkeys(unchanging, Depends.WEIGHTS))
        self._hoisted: dict[fx.Node, fx.Node] = {}
        self.used_numbers: set[float] = set()  # the constants that `number` has given

    @property
    def outer(self) -> list[Any]:
        args = self.node.args
        return [args[2], *args[3], *args[7], *args[4]]

    def is_invariant(self, node: Any) -> bool:
        return self._depends.get(node) != Depends.INPUTS

    def hoisted(self, node: Any) -> Any:
        """The same value outside the loop, where it is computed once."""
        if node in self.places:
            return self.outer[self.places[node]]
        if node not in self._hoisted:
            self._hoisted[node] = self.node.graph.node_copy(node, self.hoisted)
        return self._hoisted[node]

    def uncast(self, node: Any) -> Any:
        """For a single count, which these calls leave as it is. So does float32, up to 2^24."""
        while is_call_of(node, RESHAPES) or self._cast_type(node) in _COUNTING_TYPES:
            node = node.args[0]
        return node

    def _cast_type(self, node: Any) -> torch.dtype | None:
        if not is_call_of(node, frozenset(["to"])) or len(node.args) != 2:
            return None
        if not isinstance(like := node.args[1], fx.Node):
            return like
        return self.facts[self.places[like]].dtype if like in self.places else dtype_of(like)

    def number(self, node: Any) -> float | None:
        if not isinstance(node, fx.Node):
            return node
        if is_call_of(node, RESHAPES):
            return self.number(node.args[0])
        if dtype := self._cast_type(node):
            inner = self.number(node.args[0])
            return (
                None if inner is None else torch.tensor(inner, dtype=torch.float64).to(dtype).item()
            )
        is_read = node in self.places and self.is_invariant(node)
        return self._start_of(self.places[node]) if is_read else None

    def _start_of(self, place: int) -> float | None:
        if (number := self.facts[place].number) is not None:
            self.used_numbers.add(number)
        return number

    def counter(self, node: Any) -> int | None:
        """k if the node is the step's number plus k."""
        node = self.uncast(node)
        if not isinstance(node, fx.Node):
            return None
        if (place := self.places.get(node)) is not None:
            start = self._start_of(place)
            if (
                place in self.carried
                and type(start) is int
                and self.facts[place].dtype in _COUNTING_TYPES
            ):
                following = self.results[place]
                is_sum = following.target is torch.add and node in following.args
                return start if is_sum and 1 in map(self.number, following.args) else None
            return 0 if place == 0 else None
        if node.target is torch.add:
            for first, second in (node.args, node.args[::-1]):
                if type(term := self.number(second)) is int:
                    return None if (count := self.counter(first)) is None else count + term
        if node.target is torch.where:  # which wraps a negative index
            test, _, index = node.args
            if test.target is torch.lt and test.args == (index, 0):  # type: ignore[union-attr]
                return count if (count := self.counter(index)) is not None and count >= 0 else None
        return None

    def sequence_of(self, node: Any) -> Any:
        """If the node is this step's item of a sequence: that, as a place or an invariant node."""
        if self.places.get(node) in self.scanned:
            return self.places[node]
        if node.target is torch.index_select and self.is_invariant(node.args[0]):
            return node.args[0] if node.args[1] == 0 and self.counter(node.args[2]) == 0 else None
        return None

    def read_results(self) -> list[Any]:
        return [user for user in self.node.users if user.target is operator.getitem]
