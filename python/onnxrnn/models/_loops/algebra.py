"""What a loop's body computes, as sums of products, in which the order of its nodes is gone."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..._operators.calls import RecurrentCall
from .._graph.moves import COPIES, RESHAPES, is_call_of
from .calls import LoopCall

Sum = frozenset[tuple[frozenset[Any], float]]  # of products of atoms, each with its factor
_MOST_TERMS = 64
_MAY_CHANGE_NOTHING = RESHAPES | COPIES | {"to", "expand"}
_ON_FLAGS = frozenset("add sub mul div neg where eq ne logical_not logical_and logical_or".split())  # noqa: SIM905
_ACTIVATIONS: dict[Any, tuple[str, str | None, float]] = {
    torch.sigmoid: ("Sigmoid", None, 0),
    torch.tanh: ("Tanh", None, 0),
    F.softsign: ("Softsign", None, 0),
    F.softplus: ("Softplus", None, 0),
    F.elu: ("Elu", "alpha", 1.0),
    F.leaky_relu: ("LeakyRelu", "negative_slope", 0.01),
}


class Atom(NamedTuple):
    kind: str  # "state", "item", "invariant", "call" or "unknown"
    source: Any


class Activated(NamedTuple):
    name: str  # ONNX's, or "AtMost"
    alpha: float
    inner: Sum


class Weight(NamedTuple):
    """Some columns of operand @ node, or of a bias, which has no operand."""

    operand: Sum | None
    node: fx.Node
    transposed: bool
    first: int
    end: int


def number(value: float) -> Sum:
    return _sum([(frozenset(), value)])


def alone(*atoms: Any) -> Sum:
    return _sum([(frozenset(atoms), 1)])


def only_atom(value: Sum) -> Any:
    atoms = [atom for product, _ in value for atom in product]
    return atoms[0] if atoms and value == alone(atoms[0]) else None


def _sum(terms: Iterable[tuple[frozenset[Any], float]]) -> Sum:
    totals: Any = Counter()
    for product, factor in terms:
        totals[product] += factor
    # Such as 6 * (1 / 6) in float32.
    return frozenset((p, 1 if abs(f - 1) < 1e-7 else f) for p, f in totals.items() if f != 0)


def _number_in(value: Sum) -> float | None:
    return None if any(product for product, _ in value) else sum(factor for _, factor in value)


def add(a: Sum, b: Sum, factor: float = 1) -> Sum:
    return _sum([*a, *((product, factor * own) for product, own in b)])


def multiply(a: Sum, b: Sum) -> Sum:
    """A gate's sum stays whole, as if it had a linear activation."""
    if _number_in(a) is None and _number_in(b) is None:
        a, b = (alone(Activated("Affine", 1, x)) if _has_product(x) else x for x in (a, b))
    if len(a) * len(b) > _MOST_TERMS or any(p & q for p, _ in a for q, _ in b):
        return alone(Atom("unknown", object()))
    return _sum((p | q, f * g) for p, f in a for q, g in b)


def _has_product(value: Sum) -> bool:
    return any(isinstance(x, Weight) and x.operand for product, _ in value for x in product)


def _bounded(value: Sum, low: float | None, high: float | None) -> Sum:
    """Keras writes its hard sigmoid as one or two bounds."""
    inner = only_atom(value)
    if isinstance(inner, Activated) and inner.name == "AtMost" and high is None:
        value, high = inner.inner, inner.alpha
    elif isinstance(inner, Activated) and inner.name == "Relu" and low is None:
        value, low = inner.inner, 0
    if low == 0 and high is not None and 0 < high < torch.inf:
        unit = Activated("HardSigmoid", 1, multiply(value, number(1 / high)))
        return multiply(alone(unit), number(high))
    if low is None and high is not None:
        return alone(Activated("AtMost", high, value))
    is_relu = low == 0 and high is None
    return alone(Activated("Relu", 0, value) if is_relu else Atom("unknown", object()))


def _columns(value: Sum, first: int, end: int) -> Sum:
    def part(atom: Any) -> Any:
        if isinstance(atom, Weight):
            return atom._replace(first=atom.first + first, end=atom.first + end)
        if isinstance(atom, Activated):
            return atom._replace(inner=_columns(atom.inner, first, end))
        return Atom("unknown", (atom, first, end))

    return _sum((frozenset(map(part, product)), factor) for product, factor in value)


class Reading:
    """Reads one step, of which `values` holds a run with all rows' flags alike.

    A value that changes is read only if it has a line for each row of `item`, and its dtype. So no
    call that is read can mix the rows. `zeros` are places of states that are taken as zero.
    """

    def __init__(
        self,
        call: LoopCall,
        values: dict[fx.Node, Any],
        flags: list[fx.Node],
        item: Tensor,
        free_size: int,
        zeros: Collection[int],
    ) -> None:
        self._call, self._values, self._zeros = call, values, zeros
        self._dtype, self._rows = item.dtype, item.shape[:-1].numel()
        self.sums: dict[fx.Node, Sum] = {}
        self._flags = set(flags)  # and what follows, row by row, from them and from numbers
        self._numbers: set[fx.Node] = set()
        self._free: set[fx.Node] = set()  # sizes that may be others in another call
        for node in list(call.body.nodes)[1:-1]:
            value = values[node]
            if isinstance(value, int):
                is_free = node.target == "size" and value % free_size == 0
                is_read = node.target != "size" and not all(
                    map(self._is_size, node.all_input_nodes)
                )
                if is_free or is_read or not self._free.isdisjoint(node.all_input_nodes):
                    self._free.add(node)
            elif isinstance(value, Tensor):
                self._note_number(node)
                read = self._read(node)
                self.sums[node] = alone(Atom("unknown", node)) if read is None else read

    def width_of(self, node: fx.Node) -> int:
        return self._values[node].size(-1)

    def _is_size(self, node: fx.Node) -> bool:
        return isinstance(self._values[node], int)

    def _note_number(self, node: Any) -> None:
        """Numbers are the same everywhere, and flags everywhere in a row."""
        if node in self._call.places:
            if self._call.number(node) is not None:
                self._numbers.add(node)
            return
        only_moves = is_call_of(node, _MAY_CHANGE_NOTHING | {"repeat"})
        inputs = node.args[:1] if only_moves else node.all_input_nodes
        if not (only_moves or is_call_of(node, _ON_FLAGS)):
            return
        if self._numbers.issuperset(inputs):
            self._numbers.add(node)
        elif all(x in self._numbers or x in self._flags for x in inputs):
            value, sources = (
                self._values[node],
                [self._values[x] for x in inputs if x in self._flags],
            )
            is_column = all(x.numel() == value.numel() == self._rows for x in sources)
            if is_column or all(map(self._has_rows, [value, *sources])):
                self._flags.add(node)

    def _has_rows(self, value: Tensor) -> bool:
        is_one = value.numel() == self._rows == 1
        return is_one or (
            value.dim() > 1 and value.size(-2) == self._rows == value.shape[:-1].numel()
        )

    def _of(self, argument: Any) -> Sum:
        if isinstance(argument, fx.Node):  # a size has none
            return self.sums.get(argument, alone(Atom("unknown", argument)))
        return number(argument)

    def _read(self, node: Any) -> Sum | None:
        call, value = self._call, self._values[node]
        if node in self._numbers or (node in self._flags and self._has_rows(value)):
            return number(float(value.flatten()[0])) if value.numel() else None
        if value.dtype != self._dtype or value.dim() == 0:
            return None
        if call.is_invariant(node):
            is_row = value.numel() == value.shape[-1]
            return alone(
                Weight(None, node, False, 0, value.numel()) if is_row else Atom("invariant", node)
            )
        if not self._has_rows(value):
            return None
        if call.sequence_of(node) is not None:
            return alone(Atom("item", node))
        if (place := call.places.get(node)) is not None:
            return number(0) if place in self._zeros else alone(Atom("state", place))
        if is_call_of(node, _MAY_CHANGE_NOTHING):
            source = self._values[node.args[0]]
            is_same = source.shape[-1:] == value.shape[-1:] and source.dtype == value.dtype
            return self._of(node.args[0]) if is_same and self._has_rows(source) else None
        if node.target is operator.getitem or node.target == "narrow":
            return self._part(node)
        if node.target in (torch.matmul, F.linear):
            return self._product(node)
        return self._pointwise(node) if node.op == "call_function" else None

    def _is_as_wide(self, operand: Any, node: fx.Node) -> bool:
        """An operand that is broadcast along a line must be a number."""
        if not isinstance(operand, fx.Node) or operand in self._numbers or operand in self._flags:
            return True
        value = self._values[operand]
        return isinstance(value, Tensor) and value.shape[-1:] == self._values[node].shape[-1:]

    def _part(self, node: Any) -> Sum | None:
        source, index, *rest = fx.map_arg(node.args, self._values.__getitem__)
        whole = node.args[0]
        sizes = [*node.all_input_nodes, *whole.all_input_nodes * (whole.target is torch.split)]
        if not self._free.isdisjoint(sizes):
            return None
        if RecurrentCall.of(whole):
            is_one_step = source[1].numel() == self._values[node].numel()
            return alone(Atom("call", (whole, max(index, 1)))) if is_one_step else None  # Y is Y_h
        if whole.target is torch.split:
            first = sum(each.shape[-1] for each in source[:index])
            whole, axis = whole.args[0], whole.args[2]
        elif node.target == "narrow":
            first, axis = rest[0] % source.shape[index], index
        else:
            slices = index if isinstance(index, tuple) else (index,)
            is_last = isinstance(slices[-1], slice) and slices[-1].step in (None, 1)
            if not is_last or any(each != slice(None) for each in slices[:-1]):
                return None
            first, axis = slices[-1].indices(source.shape[-1])[0], len(slices) - 1
        if axis not in (-1, self._values[whole].dim() - 1):
            return None
        return _columns(self._of(whole), first, first + self._values[node].shape[-1])

    def _product(self, node: Any) -> Sum | None:
        x, weight, *rest = node.args
        bias = rest[0] if rest else None
        if not self._call.is_invariant(weight) or self._values[weight].dim() != 2:
            return None
        if node.kwargs or not self._is_as_wide(bias, node):
            return None
        width = self._values[node].shape[-1]
        product = alone(Weight(self._of(x), weight, node.target is F.linear, 0, width))
        return product if bias is None else add(product, self._of(bias))

    def _pointwise(self, node: Any) -> Sum | None:
        target, arguments = node.target, [*node.args, *node.kwargs.values()]
        if not all(x is None or isinstance(x, fx.Node | int | float) for x in arguments):
            return None
        if not all(self._is_as_wide(x, node) for x in arguments):
            return None
        sums: list[Any] = [None if x is None else self._of(x) for x in arguments]
        numbers = [None if x is None else _number_in(x) for x in sums]
        if target in _ACTIVATIONS:
            name, parameter, default = _ACTIVATIONS[target]
            alpha = numbers[1] if len(sums) > 1 else default
            is_plain = alpha is not None and len(sums) <= 1 + bool(parameter)
            return alone(Activated(name, alpha or 0, sums[0])) if is_plain else None
        if target in (torch.relu, F.relu):
            return _bounded(sums[0], 0, None)
        if target is torch.clamp and len(node.args) == 3:
            is_known = [x is None for x in sums[1:]] == [x is None for x in numbers[1:]]
            return _bounded(sums[0], *numbers[1:]) if is_known else None
        if target is torch.where and len(sums) == 3 and numbers[0] is not None:
            return sums[1 if numbers[0] else 2]
        if len(sums) != 2:
            return None
        if target in (torch.add, torch.sub):
            return add(sums[0], sums[1], 1 if target is torch.add else -1)
        if target is torch.mul:
            return multiply(*sums)
        if target is torch.div and numbers[1]:
            return multiply(sums[0], number(1 / numbers[1]))
        if target in (torch.minimum, torch.maximum) and numbers.count(None) == 1:
            x, bound = sums[numbers.index(None)], numbers[1 - numbers.index(None)]
            return _bounded(x, *((None, bound) if target is torch.minimum else (bound, None)))
        return None
