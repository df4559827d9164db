"""Walks a model's graphs."""

import graphlib
from collections.abc import Iterable, Iterator

import onnx
from onnx import GraphProto, ModelProto, NodeProto

MAX_NESTING = 16
RANDOM_OPERATORS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()  # noqa: SIM905
)


def read_opsets(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def domain_of(item: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def name_of_operator(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".lstrip(".")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def walk(nodes: Iterable[NodeProto], depth: int = 0) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    if depth > MAX_NESTING:
        raise ValueError(f"subgraphs are nested more than {MAX_NESTING} deep")
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node, depth + 1)


def nodes_in_order(graph: GraphProto) -> list[NodeProto]:
    """The nodes that the outputs need, each after those it reads. Some exporters misorder them."""
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    pending = [producers[output.name] for output in graph.output if output.name in producers]
    while pending:
        if (i := pending.pop()) not in needs:
            needs[i] = sorted(producers[name] for name in names_read(nodes[i]) if name in producers)
            pending += needs[i]
    if all(before < i for i, earlier in needs.items() for before in earlier):
        return [nodes[i] for i in sorted(needs)]
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ValueError(f"graph {graph.name!a} has a cycle") from None


def names_read(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in subgraphs(node):
        inner = {output.name for output in graph.output}.union(*map(names_read, graph.node))
        inner.difference_update(item.name for item in graph.input)
        inner.difference_update(item.name for item in graph.initializer)
        names |= inner.difference(*(child.output for child in graph.node))
    return names
