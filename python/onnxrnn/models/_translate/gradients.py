"""Keeps gradients right, and finds the weights that none can reach."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F

from .. import _runtime
from .._graph.builder import Builder
from .._graph.operation import Operation
from .._graph.values import Value, dtype_of
from .._read.graphs import RANDOM_OPERATORS, name_of_operator, subgraphs

# Operators that may give floats, with the only inputs along which those have a slope.
_SLOPES = {
    **dict.fromkeys(
        [*RANDOM_OPERATORS, "Ceil", "EyeLike", "Floor", "Hardmax", "Round", "Sign"], ()
    ),
    "CastLike": (0,),
    "OneHot": (2,),
    "Range": (0, 2),
}


def mend_batch_norms(b: Builder) -> None:
    """For those that the passes have not folded away."""
    for node in b.graph.find_nodes(op="call_function", target=F.batch_norm):
        with b.inserting_before(node):
            node.replace_all_uses_with(b.emit(_runtime.batch_norm, *node.args, **node.kwargs))
        b.graph.erase_node(node)


class GradientPaths:
    """By ONNX names. Values of two subgraphs that share a name count as one, which adds paths."""

    def __init__(self) -> None:
        self._sources: dict[str, set[str]] = defaultdict(set)

    def note(self, op: Operation, results: list[Any]) -> None:
        name, inputs, outputs = name_of_operator(op.node), op.node.input, op.node.output
        if name in ("If", "Loop", "Scan"):
            self._note_subgraphs(op)
            return
        sources = [x for i, x in enumerate(inputs) if name not in _SLOPES or i in _SLOPES[name]]
        for output, result in zip(outputs, results, strict=False):
            if output and _may_be_float(result):
                self._sources[output].update(sources)

    def _note_subgraphs(self, op: Operation) -> None:
        for graph in subgraphs(op.node):
            taken, given = ([info.name for info in side] for side in (graph.input, graph.output))
            if op.type == "Loop":  # past the step number and the condition
                passed, taken, given = op.node.input[2:], taken[2:], given[1:]
            else:
                passed = op.node.input
            carried = taken[: len(taken) - op.attribute("num_scan_inputs", 0)]
            outputs = op.node.output
            for pairs in ((taken, passed), (carried, given), (outputs, given), (outputs, carried)):
                for target, source in zip(*pairs, strict=False):
                    self._sources[target].add(source)

    def reached_from(self, outputs: Iterable[str]) -> set[str]:
        reached, pending = {""}, list(outputs)  # a blank is no value
        while pending:
            if (name := pending.pop()) not in reached:
                reached.add(name)
                pending += self._sources[name]
        return reached


def _may_be_float(value: Any) -> bool:
    """A user's handler may give anything."""
    dtype = dtype_of(value) if isinstance(value, Value) else None
    return dtype is None or dtype.is_floating_point
