"""Gives a model other outputs, chosen among its values."""

import difflib
from collections.abc import Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from onnx.helper import make_node

from .graphs import name_of_operator, names_read, nodes_in_order, subgraphs, walk

# Of our own: stands in a branch for a chosen value that only the other branch computes.
ABSENT = "onnxrnn.Absent"


def read_names(argument: str, names: Any) -> list[str]:
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) for x in names):
        raise TypeError(f"{argument} must be a list of strings, got {names!r:.60}")
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"{argument} must hold distinct names that are not empty, got {names!a}")
    return list(names)


def branches_of(node: NodeProto) -> list[GraphProto]:
    return list(subgraphs(node)) if name_of_operator(node) == "If" else []


def with_outputs(model: ModelProto, names: Sequence[str], for_runtime: bool = False) -> ModelProto:
    """A copy without the nodes that these do not need. A branch passes its values on to its If."""
    if not read_names("outputs", names):
        raise ValueError("outputs must name at least one value, got none")
    result = ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    for name in names:
        if not _expose(graph, name, for_runtime):
            raise _unknown(graph, name)
    declared = {info.name: info for info in model.graph.output}
    del graph.output[:]
    graph.output.extend(declared.get(name) or ValueInfoProto(name=name) for name in names)
    _prune(graph)
    return result


def _expose(graph: GraphProto, name: str, for_runtime: bool) -> bool:
    given = (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer))
    if any(x.name == name for x in given) or any(name in node.output for node in graph.node):
        return True
    for node in graph.node:
        branches = branches_of(node)
        if any(found := [_expose(branch, name, for_runtime) for branch in branches]):
            for branch, has_it in zip(branches, found, strict=True):
                branch.node.extend([] if has_it else [_stand_in(name, for_runtime)])
                branch.output.add(name=name)
            node.output.append(name)
            return True
    return False


def _stand_in(name: str, for_runtime: bool) -> NodeProto:
    if for_runtime:
        return make_node(
            "Constant", [], [name], value=TensorProto(data_type=TensorProto.FLOAT, dims=[0])
        )
    return make_node("Absent", [], [name], domain="onnxrnn")


def _unknown(graph: GraphProto, name: str) -> ValueError:
    values = [value for node in walk(graph.node) for value in node.output]
    if name in values:
        return ValueError(
            f"outputs names {name!a}, expected a value outside the bodies of Loop and Scan nodes"
        )
    nearest = difflib.get_close_matches(name, [x for x in values if isinstance(x, str)])
    return ValueError(
        f"outputs names {name!a}, expected one of the model's values"
        + f", such as {nearest!a}" * bool(nearest)
        + "; `onnxrnn inspect --values` lists them"
    )


def _prune(graph: GraphProto) -> None:
    read, kept = {info.name for info in graph.output}, []
    for node in reversed(nodes_in_order(graph)):
        if read.isdisjoint(filter(None, node.output)):
            continue
        for branch in (branches := branches_of(node)):
            for position in reversed(range(len(node.output))):
                if node.output[position] not in read:
                    del branch.output[position]
            _prune(branch)
        if branches:
            node.output[:] = [name for name in node.output if name in read]
        read |= names_read(node)
        kept.append(node)
    graph.MergeFrom(GraphProto(node=kept[::-1]))
    del graph.node[: len(graph.node) - len(kept)]
