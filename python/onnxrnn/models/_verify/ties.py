"""A value half way between two steps of QuantizeLinear may fall either way in right runtimes."""

import uuid

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from .._read.graphs import subgraphs


def with_tipped_ties(model: ModelProto, share: float) -> ModelProto:
    """A copy that rounds each computed value as if it were larger by `share`."""
    result = ModelProto()
    result.CopyFrom(model)
    _tip(result.graph, {}, share)
    return result


def _tip(graph: GraphProto, outer: dict[str, TensorProto], share: float) -> None:
    stored = outer | {tensor.name: tensor for tensor in graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for node in graph.node:
        for inner in subgraphs(node):
            _tip(inner, stored, share)
        if node.op_type != "QuantizeLinear" or node.input[0] in stored:
            continue
        if (scale := stored.get(node.input[1])) and scale.data_type:
            steps = numpy_helper.to_array(scale)
            node.input[1] = name = uuid.uuid4().hex
            smaller = np.asarray(steps / (1 + share), steps.dtype)
            graph.initializer.append(numpy_helper.from_array(smaller, name))
