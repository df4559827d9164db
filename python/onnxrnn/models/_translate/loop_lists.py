"""Turns a list that a Loop fills, and that is then joined, into an output of the Loop itself.

That is how `outputs.append(y)` and `torch.stack(outputs)` are exported. Neither TorchScript's
calling convention for bodies nor torch.while_loop could carry the list.
"""

from collections import Counter

from onnx import GraphProto, NodeProto, helper

from .._read.graphs import domain_of, subgraphs, walk

# An attribute of the rewritten node. For each of its last outputs: the axis, then new_axis.
JOINS = "onnxrnn.joins"


def join_lists_in_loops(graph: GraphProto) -> GraphProto:
    """The graph, or a rewritten copy. Subgraphs are left for their own turn."""
    if not any(_is(node, "ConcatFromSequence") for node in graph.node):
        return graph
    result = GraphProto()
    result.CopyFrom(graph)
    makers, readers = _makers(result), _readers(result)
    for join in result.node:
        if _is(join, "ConcatFromSequence") and readers[join.input[0]] == 1:
            loop = makers.get(join.input[0])
            if loop is not None and _is(loop, "Loop"):
                _take_over(loop, join, makers)
    return result


def _take_over(loop: NodeProto, join: NodeProto, makers: dict[str, NodeProto]) -> None:
    body = helper.get_node_attr_value(loop, "body")
    position = list(loop.output).index(join.input[0])
    if not position + 2 < len(loop.input) == len(body.input):
        return
    before, after = body.input[position + 2].name, body.output[position + 1].name
    append, readers = _makers(body).get(after), _readers(body)
    if not (
        _is(makers.get(loop.input[position + 2]), "SequenceEmpty")
        and append is not None
        and _is(append, "SequenceInsert")
        and append.input[0] == before
        and not any(append.input[2:])
        and readers[before] == readers[after] == 1
    ):
        return
    # Pads the outputs, as a node may leave out those at the end.
    loop.output.extend([""] * (len(body.output) - 1 - len(loop.output)))
    del loop.input[position + 2], body.input[position + 2]
    del loop.output[position], body.output[position + 1]
    body.output.add(name=append.input[1])
    loop.output.append(join.output.pop())  # which leaves the join unused

    settings = {attribute.name: attribute.i for attribute in join.attribute}
    joins = [settings["axis"], settings.get("new_axis", 0)]
    if loop.attribute[-1].name == JOINS:
        loop.attribute[-1].ints.extend(joins)
    else:
        loop.attribute.append(helper.make_attribute(JOINS, joins))


def _is(node: NodeProto | None, op_type: str) -> bool:
    return node is not None and node.op_type == op_type and domain_of(node) == ""


def _makers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _readers(graph: GraphProto) -> Counter[str]:
    nodes = list(walk(graph.node))
    graphs = [graph, *(inner for node in nodes for inner in subgraphs(node))]
    returned = Counter(output.name for each in graphs for output in each.output)
    return returned + Counter(name for node in nodes for name in node.input)
