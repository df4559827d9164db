"""An FX graph as plain data for pickle. Saved modules hold this format, so it cannot change."""

import operator
from typing import Any

import torch
from torch import fx

from ..._torch.operators import Operator

# name, op, target, args, kwargs, type. In args and kwargs, a set of one name stands for that node.
Record = tuple[str, str, Any, tuple[Any, ...], dict[str, Any], Any]


def write(graph: fx.Graph) -> list[Record]:
    records = []
    for node in graph.nodes:
        target = node.target
        if isinstance(target, Operator):
            target = str(target)  # operators cannot be pickled
        args, kwargs = _map((node.args, node.kwargs), fx.Node, lambda arg: {arg.name})
        records.append((node.name, node.op, target, args, kwargs, node.type))
    return records


def read(records: list[Record]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, args, kwargs, annotation in records:
        if op == "call_function" and isinstance(target, str):
            target = operator.attrgetter(target)(torch.ops)
        args, kwargs = _map((args, kwargs), set, lambda names: nodes[min(names)])
        nodes[name] = graph.create_node(op, target, args, kwargs, name, annotation)
    return graph


def _map(value: Any, kind: type, convert: Any) -> Any:
    return fx.node.map_aggregate(value, lambda x: convert(x) if isinstance(x, kind) else x)
