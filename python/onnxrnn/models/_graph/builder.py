"""Writes one FX graph: the model's, or that of a branch or loop body."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._torch import pytree
from .. import _runtime
from .dependence import run_call
from .values import (
    EXTERNAL,
    INITIAL,
    IS_SIZE,
    NONNEGATIVE,
    RESHAPES,
    TYPE,
    ShapeOf,
    Size,
    Sizes,
    Unknown,
    Value,
    dtype_of,
    initial_of,
    is_nonnegative,
    is_static,
    place_of,
    shape_of,
    static_shape_of,
)

Target = Callable[..., Any] | str  # a function, or the name of a tensor method

# The right operand with which each operator changes nothing.
_NEUTRAL: dict[Target, int] = {
    operator.add: 0,
    operator.sub: 0,
    operator.mul: 1,
    operator.floordiv: 1,
}
_KEEP_NONNEGATIVE = (operator.add, operator.mul, operator.floordiv, operator.mod)
_MOST_UNSHARED = 256  # elements; a smaller constant is folded again for each use


class Builder:
    """Adds calls to a graph, and makes at once those whose arguments are all constant."""

    def __init__(self, parent: "Builder | None" = None) -> None:
        self.graph = fx.Graph()
        self.folding = True
        self.modules: dict[str, nn.Module] = {}
        self._scalars: dict[tuple[str, torch.dtype], Tensor] = parent._scalars if parent else {}
        self._folds: dict[str, tuple[Any, Any]] = parent._folds if parent else {}
        self.unsaved: dict[torch.dtype, Tensor] = parent.unsaved if parent else {}
        # In a loop's body: its step number, and the stand-in for that step of an outer node's axis.
        self.step: fx.Node | None = None
        self.scanned: dict[tuple[fx.Node, int], fx.Node] = {}
        self._externals: dict[int, fx.Node] = {}
        self._calls: dict[tuple[Target, str], fx.Node] = {}

    def folds(self, arguments: Any) -> bool:
        leaves: list[Any] = []
        fx.node.map_aggregate(arguments, leaves.append)
        return self.folding and not any(isinstance(x, fx.Node | Sizes | ShapeOf) for x in leaves)

    def call(self, target: Target, *args: Any, **kwargs: Any) -> Any:
        if self.folds((args, kwargs)):
            return self._fold(target, args, kwargs)
        return self.emit(target, *args, **kwargs)

    def _fold(self, target: Target, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Equal calls on large tensors give views of one result, which the module holds once."""
        leaves = pytree.tree_leaves((args, kwargs))
        is_large = any(isinstance(x, Tensor) and x.numel() > _MOST_UNSHARED for x in leaves)
        key = (
            repr((target, pytree.tree_map_only(Tensor, place_of, (args, kwargs))))
            if is_large
            else ""
        )
        if key in self._folds:
            return pytree.tree_map_only(Tensor, Tensor.detach, self._folds[key][0])
        result = run_call(target, args, kwargs)
        if is_large and not any(result is x for x in leaves):
            self._folds[key] = result, leaves  # which keeps the places in the key taken
        return result

    def emit(self, target: Target, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call of a pure function. Equal calls give the same node."""
        arguments = self.localize((args, kwargs))
        key = (target, repr(arguments))
        if key not in self._calls:
            self._calls[key] = self.emit_anew(target, *arguments[0], **arguments[1])
        return self._calls[key]

    def emit_anew(self, target: Target, *args: Any, **kwargs: Any) -> fx.Node:
        op = "call_method" if isinstance(target, str) else "call_function"
        return self.graph.create_node(op, target, *self.localize((args, kwargs)))

    def call_module(self, kind: str, module: nn.Module, *args: Any) -> fx.Node:
        name = f"_{kind}_{len(self.modules)}"  # no name from a model starts with an underscore
        self.modules[name] = module
        return self.graph.call_module(name, self.localize(args))

    def inserting_before(self, node: fx.Node) -> Any:
        self._calls.clear()  # an equal call may come later in the graph
        return self.graph.inserting_before(node)

    def argument(self) -> fx.Node:
        """A stand-in for an argument of a subgraph."""
        return self.graph.create_node("get_attr", "argument")

    def at_step(self, sequence: fx.Node, axis: int) -> fx.Node:
        """This step's slice of an outer node. The loop cuts all the slices at once, since each one
        that a step cut for itself would get a gradient as large as the whole."""
        if (sequence, axis) not in self.scanned:
            self.scanned[sequence, axis] = self.argument()
        return self.scanned[sequence, axis]

    def unpack(self, results: Any, count: int) -> list[Any]:
        return [self.call(operator.getitem, results, i) for i in range(count)]

    def localize(self, arguments: Any) -> Any:
        """The arguments with each value replaced by a node of this graph."""
        return fx.node.map_aggregate(arguments, self._localize)

    def scalar(self, number: float, dtype: torch.dtype) -> Tensor:
        """A constant. Unlike a dtype or device in the code, it follows the module's `.to()`."""
        key = (repr(float(number) if dtype.is_floating_point else int(number)), dtype)
        return self._scalars.setdefault(key, torch.tensor(number, dtype=dtype))

    def like(self, dtype: torch.dtype) -> Tensor:
        return self.scalar(0, dtype)

    def unsaved_like(self, dtype: torch.dtype) -> Tensor:
        """As `like`, but outside the state dict, whose keys a changed handler must not alter."""
        return self.unsaved.setdefault(dtype, torch.zeros((), dtype=dtype))

    def typed(self, value: Any, dtype: torch.dtype | None, shape: Iterable[Any] | None) -> Any:
        """Records the type of a node that has none yet. A size may be None, for unknown."""
        if isinstance(value, fx.Node) and TYPE not in value.meta:
            if shape is not None:
                shape = tuple(
                    self.size("size", value, axis) if size is None else size
                    for axis, size in enumerate(shape)
                )
            value.meta[TYPE] = (dtype, shape)
        return value

    def size(self, target: Target, *args: Any) -> Any:
        """A call that gives a Python int or bool."""
        if callable(target) and is_static(*args):
            return target(*args)
        if target in _NEUTRAL and args[1] == _NEUTRAL[target]:
            return args[0]
        if target in (operator.add, operator.mul) and args[0] == _NEUTRAL[target]:
            return args[1]
        node = self.emit(target, *args)
        node.meta[IS_SIZE] = True
        node.meta[NONNEGATIVE] = (
            isinstance(target, str)
            or (target in _KEEP_NONNEGATIVE and all(map(is_nonnegative, args)))
            or (target is _runtime.maximum and any(map(is_nonnegative, args)))
        )
        return node

    def add(self, *terms: Size) -> Size:
        return functools.reduce(functools.partial(self.size, operator.add), terms, 0)

    def subtract(self, a: Size, b: Size) -> Size:
        return self.size(operator.sub, a, b)

    def multiply(self, *factors: Size) -> Size:
        return functools.reduce(functools.partial(self.size, operator.mul), factors, 1)

    def floor_divide(self, a: Size, b: Size) -> Size:
        return self.size(operator.floordiv, a, b)

    def ceil_divide(self, a: Size, b: int) -> Size:
        return self.floor_divide(self.add(a, b - 1), b)

    def at_least_zero(self, size: Size) -> Size:
        return size if is_nonnegative(size) else self.size(_runtime.maximum, size, 0)

    def axis_size(self, value: Value, axis: int) -> Size:
        shape = shape_of(value)
        return self.size("size", self._localize(value), axis) if shape is None else shape[axis]

    def ints(self, value: Value) -> list[Size]:
        """The elements of a small integer tensor."""
        if (constant := initial_of(value)) is not None:
            return [int(item) for item in constant.reshape(-1).tolist()]
        if isinstance(value, Sizes) and value.divisor == 1:
            return list(value.items.flat)
        if (shape := static_shape_of(value)) is None:
            raise Unknown("the length of a shape or axes input")
        items = self.size(_runtime.read_ints, self._localize(value))
        return [self.size(operator.getitem, items, i) for i in range(torch.Size(shape).numel())]

    def one_int(self, value: Value) -> Size:
        if isinstance(value, fx.Node) and initial_of(value) is None:
            return self.size(operator.getitem, self.size(_runtime.read_ints, value), 0)
        (item,) = self.ints(value)
        return item

    def arange(self, count: Size, dtype: torch.dtype = torch.int64) -> Any:
        return self.call(_runtime.arange, self.like(dtype), count)

    def reshape(self, value: Any, shape: Sequence[Size], *shortcut: Any) -> Any:
        """Reshapes a value, so that a run of reshapes costs one call.

        `shortcut` is a method and its arguments that do the same, for use where there is no run.
        """
        if not isinstance(value, fx.Node):
            return self.call("reshape", value, list(shape))
        origin = value.meta.get(RESHAPES, value)
        for candidate in (origin, value):
            if shape_of(candidate) == tuple(shape):
                return candidate
        if shortcut and origin is value:
            result = self.emit(shortcut[0], value, *shortcut[1:])
        else:
            result = self.emit("reshape", origin, list(shape))
        result.meta[RESHAPES] = origin
        sizes = [size if is_nonnegative(size) else None for size in shape]
        return self.typed(result, dtype_of(value), sizes)

    def _localize(self, value: Any) -> Any:
        if isinstance(value, Sizes):
            return self._sizes_to_tensor(value)
        if isinstance(value, ShapeOf):
            return self.emit(_runtime.shape_to_tensor, self.like(torch.int64), value.tensor)
        if isinstance(value, Tensor):
            return self._external(value, value)
        if not isinstance(value, fx.Node) or value.graph is self.graph:
            return value
        if value.meta.get(IS_SIZE):  # only tensors are passed in, so sizes are computed again
            return self.size(value.target, *value.args)
        return self._external(value.meta.get(EXTERNAL, value), value)

    def _external(self, source: Tensor | fx.Node, value: Tensor | fx.Node) -> fx.Node:
        """A stand-in for what comes from outside. It gets its target when the graph is finished."""
        if id(source) not in self._externals:
            with self.graph.inserting_before(None):
                node = self._externals[id(source)] = self.graph.create_node("get_attr", "external")
            node.meta[EXTERNAL] = source
            node.meta[TYPE] = (dtype_of(value), shape_of(value))
            if isinstance(source, nn.Parameter):
                node.meta[INITIAL] = source.detach()
        return self._externals[id(source)]

    def _sizes_to_tensor(self, sizes: Sizes) -> fx.Node:
        like = self.like(sizes.dtype)
        items = [
            self.emit(_runtime.flag_to_tensor, like, item)
            if sizes.dtype == torch.bool
            else self.emit("new_full", like, [], item)
            for item in sizes.items.flat
        ]
        tensor = items[0] if len(items) == 1 else self.emit(torch.stack, items)
        if sizes.divisor != 1:
            tensor = self.emit(torch.div, tensor, sizes.divisor)
        if sizes.items.ndim > 0:
            tensor = self.emit("reshape", tensor, list(sizes.items.shape))
        return self.typed(tensor, sizes.dtype, sizes.items.shape)
