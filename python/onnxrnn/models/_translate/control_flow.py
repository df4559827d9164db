"""If, Loop and Scan. Their subgraphs become submodules, and their weights stay in the root."""

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from onnx import GraphProto, ValueInfoProto
from torch import Tensor, fx, nn

from .. import _runtime
from .._assemble import assemble_subgraphs
from .._graph.builder import Builder
from .._graph.helpers import positive_axes, with_size
from .._graph.operation import Operation
from .._graph.values import OTHER_TYPE, Scope, Size, Sizes, Value, dtype_of, known_shape, shape_of
from .._loops.calls import NO_STEP_LIMIT, Facts
from .._passes import run_passes
from .._read.names import describe
from .gradients import mend_batch_norms
from .loop_lists import JOINS

# Takes the body's builder, step number and carried values; returns [condition, *carried, *slices].
_Body = Callable[[Builder, fx.Node, list[fx.Node]], list[Value]]


class Translator(Protocol):
    """What these handlers need of the translator that calls them."""

    rank_changing_loops: set[bytes]

    def translate(
        self, b: Builder, graph: GraphProto, inputs: dict[str, Value], outer: Scope
    ) -> list[Value]: ...


def _if(translator: Translator, b: Builder, op: Operation, scope: Scope) -> list[Value]:
    graphs = op.attribute("then_branch"), op.attribute("else_branch")
    condition = _flag(b, op.inputs[0])
    if isinstance(condition, bool):
        return translator.translate(b, graphs[0 if condition else 1], {}, scope)

    builders = [Builder(b), Builder(b)]
    outputs = [
        translator.translate(*pair, {}, scope) for pair in zip(builders, graphs, strict=True)
    ]
    pairs = list(zip(*outputs, strict=True))
    shapes = [_common_shape(b, *pair) for pair in pairs]
    branches, operands = _finish(builders, outputs, arguments=[])
    alike = all(shape is not None for shape in shapes)
    module = _runtime.If(describe(op.node), branches[0], branches[1], alike)
    results = b.unpack(b.call_module("if", module, condition, operands), len(pairs))
    return [_typed_like(b, *each) for each in zip(results, pairs, shapes, strict=True)]


def _loop(translator: Translator, b: Builder, op: Operation, scope: Scope) -> list[Value]:
    graph: GraphProto = op.attribute("body")
    limit, condition, *initial = op.inputs

    def body(inner: Builder, step: fx.Node, carried: list[fx.Node]) -> list[Value]:
        # The body runs only while the condition holds. Without the input, its output is ignored.
        proceed = inner.scalar(True, torch.bool)
        counters = [_as_declared(inner, *each) for each in zip((step, proceed), graph.input)]  # noqa: B905
        outputs = translator.translate(inner, graph, _bound(graph, [*counters, *carried]), scope)
        return outputs if condition is not None else [proceed, *outputs[1:]]

    steps = NO_STEP_LIMIT if limit is None else b.one_int(limit)
    proceed = True if condition is None else _flag(b, condition)
    return _repeat(translator, b, op, body, steps, proceed, initial)


def _as_declared(b: Builder, scalar: Any, info: ValueInfoProto) -> Value:
    """A body may take its step number and its condition with shape [1]."""
    return b.reshape(scalar, [1]) if len(info.type.tensor_type.shape.dim) == 1 else scalar


def _scan(translator: Translator, b: Builder, op: Operation, scope: Scope) -> list[Value]:
    if op.opset < 9:
        raise NotImplementedError(f"Scan needs opset 9 or later, got {op.opset}")
    graph: GraphProto = op.attribute("body")
    states = len(op.inputs) - op.attribute("num_scan_inputs")

    def arranged(side: str, tensors: list[Value]) -> Any:
        axes = op.attribute(f"scan_{side}_axes") or [0] * len(tensors)
        backward = op.attribute(f"scan_{side}_directions") or [0] * len(tensors)
        return zip(tensors, axes, backward, strict=True)

    sequences = []
    for tensor, axis, backward in arranged("input", op.inputs[states:]):
        flipped = b.call(torch.flip, tensor, [axis]) if backward else tensor
        sequences.append((b.typed(flipped, dtype_of(tensor), shape_of(tensor)), axis))

    def body(inner: Builder, step: fx.Node, carried: list[fx.Node]) -> list[Value]:
        items = []
        for tensor, axis in sequences:
            if isinstance(tensor, fx.Node):
                item = inner.at_step(tensor, axis)
            else:
                picked = inner.emit(torch.index_select, tensor, axis, step)
                item = inner.emit("squeeze", picked, axis)
            if (shape := shape_of(tensor)) is not None:
                shape = tuple(size for i, size in enumerate(shape) if i != axis % len(shape))
            items.append(inner.typed(item, dtype_of(tensor), shape))
        outputs = translator.translate(inner, graph, _bound(graph, [*carried, *items]), scope)
        return [inner.scalar(True, torch.bool), *outputs]

    steps, *others = dict.fromkeys(b.axis_size(*each) for each in sequences)
    for other in others:
        steps = b.size(_runtime.common_length, steps, other)
    results = _repeat(translator, b, op, body, steps, True, op.inputs[:states])
    for i, (tensor, axis, backward) in enumerate(arranged("output", results[states:]), states):
        moved = b.call(torch.flip, tensor, [0]) if backward else tensor
        moved = b.call(torch.movedim, moved, 0, axis) if axis else moved
        shape = shape_of(tensor)
        results[i] = b.typed(moved, dtype_of(tensor), shape and [None] * len(shape))
    return results


def _repeat(
    translator: Translator,
    b: Builder,
    op: Operation,
    body: _Body,
    steps: Size,
    proceed: Any,
    initial: list[Value],
) -> list[Value]:
    """A carried value may change size between steps. Its rank is assumed fixed, then checked."""
    key = op.node.SerializeToString()
    keeps_ranks = key not in translator.rank_changing_loops
    inner = Builder(b)
    step, *carried = arguments = [inner.argument() for _ in range(1 + len(initial))]
    inner.step = inner.typed(step, torch.int64, [])
    for argument, value in zip(carried, initial, strict=True):
        shape = shape_of(value) if keeps_ranks else None
        _typed_like(inner, argument, [value], shape and [None] * len(shape))
    outputs = body(inner, step, carried)
    condition, finals, slices = outputs[0], outputs[1 : len(arguments)], outputs[len(arguments) :]

    pairs = list(zip(carried, finals, strict=True))
    shapes = [_common_shape(b, *pair) for pair in pairs]
    if any(shape_of(x) is not None and y is None for x, y in zip(carried, shapes, strict=True)):
        translator.rank_changing_loops.add(key)
        return _repeat(translator, b, op, body, steps, proceed, initial)

    given = op.attribute(JOINS, [])
    joins = [(0, 1)] * (len(slices) - len(given) // 2) + [
        *zip(given[::2], given[1::2], strict=True)
    ]
    slices = [_piece(inner, value, *join) for value, join in zip(slices, joins, strict=True)]
    axes = [axis for axis, _ in joins]
    empties: list[Tensor | fx.Node] = []
    declared = [*op.attribute("body").output][::-1][: len(slices)][::-1]
    for value, (axis, new_axis), info in zip(slices, joins, declared, strict=True):
        sizes = [size if isinstance(size, int) else None for size in shape_of(value) or ()]
        shapes.append(with_size(sizes, axis, None) if sizes else None)
        empty: list[Any] = [size or 0 for size in shapes[-1] or [0]]
        empties.append(torch.empty(empty, dtype=dtype_of(value) or torch.float32))
        # The constant keeps its shape, which state dicts hold.
        stated = [0, *(max(dim.dim_value, 0) for dim in info.type.tensor_type.shape.dim)]
        if (
            (axis, new_axis) == (0, 1)
            and len(stated) > 1
            and (not sizes or len(stated) == len(sizes))
        ):
            whole = [a or size for a, size in itertools.zip_longest(empty, stated, fillvalue=0)]
            empties[-1] = empties[-1] if whole == empty else b.emit("reshape", empties[-1], whole)
    sources = [*pairs, *([value] for value in slices)]

    reads_condition = not (isinstance(condition, Tensor) and bool(condition))
    arguments += inner.scanned.values()
    scanned = [b.emit(torch.movedim, x, axis, 0) if axis else x for x, axis in inner.scanned]
    (module,), operands = _finish([inner], [[condition, *finals, *slices]], arguments)
    loop = _runtime.Loop(describe(op.node), module, reads_condition)
    moved = (_moved(Facts.of(x), axis) for x, axis in inner.scanned)
    vars(loop)["facts"] = [
        *map(Facts.of, [b.like(torch.int64), *initial]),
        *moved,
        *map(Facts.of, operands),
    ]
    results = b.call_module(
        "loop", loop, steps, proceed, b.like(torch.int64), initial, operands, axes, empties, scanned
    )
    unpacked = b.unpack(results, len(shapes))
    return [_typed_like(b, *each) for each in zip(unpacked, sources, shapes, strict=True)]


def _moved(facts: Facts, axis: int) -> Facts:
    shape = facts.shape and list(facts.shape)
    return Facts(facts.dtype, shape and [shape.pop(axis), *shape], None, None)


def _finish(
    builders: list[Builder], outputs: list[list[Value]], arguments: list[fx.Node]
) -> tuple[list[nn.Module], list[Value]]:
    for b, results in zip(builders, outputs, strict=True):
        b.graph.output(b.localize(results))
        run_passes(b)
        mend_batch_norms(b)
    return assemble_subgraphs(builders, arguments)


def _piece(b: Builder, value: Value, axis: int, new_axis: int) -> Value:
    """One step's part of a result that is joined along the axis."""
    if not new_axis:
        return value
    sizes = None
    if (shape := shape_of(value)) is not None:
        sizes = list(shape)
        sizes.insert(positive_axes([axis], len(shape) + 1)[0], 1)
    return b.typed(b.emit("unsqueeze", value, axis), dtype_of(value), sizes)


def _flag(b: Builder, condition: Value) -> Any:
    if isinstance(condition, Tensor):
        return bool(condition)
    if isinstance(condition, Sizes):
        return condition.items.item()
    return b.emit(_runtime.read_flag, condition)


def _bound(graph: GraphProto, values: list[Any]) -> dict[str, Value]:
    """Up to IR version 3, a graph lists its weights among its inputs."""
    names = [info.name for info in graph.input]
    if len(names) > len(values):
        weights = {tensor.name for tensor in graph.initializer}
        names = [name for name in names if name not in weights]
    if len(names) != len(values):
        raise ValueError(f"the body must have {len(values)} inputs, got {len(graph.input)}")
    return dict(zip(names, values, strict=True))


def _common_shape(b: Builder, x: Value, y: Value) -> list[Size | None] | None:
    """What holds for both values, in terms of sizes from outside the subgraphs."""
    if shape_of(x) is None or shape_of(y) is None or len(known_shape(x)) != len(known_shape(y)):
        return None
    return [
        p if p == q and (isinstance(p, int) or p.graph is b.graph) else None
        for p, q in zip(known_shape(x), known_shape(y), strict=True)
    ]


def _typed_like(b: Builder, node: fx.Node, sources: Any, shape: Any) -> fx.Node:
    for source in sources:
        if isinstance(source, fx.Node) and OTHER_TYPE in source.meta:
            node.meta[OTHER_TYPE] = other = type(source.meta[OTHER_TYPE])()
            other.CopyFrom(source.meta[OTHER_TYPE])
            if other.sequence_type.elem_type.HasField("tensor_type"):
                other.sequence_type.elem_type.tensor_type.ClearField("shape")
            return node
    return b.typed(node, next(filter(None, map(dtype_of, sources)), None), shape)


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan}
