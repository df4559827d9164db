"""Without VNNI, ONNX Runtime's sums saturate on signed weights, and are exact on unsigned ones.

Its own option for this, session.x64quantprecision, misses subgraphs and fails on shared weights.
"""

import uuid
from collections import ChainMap
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from .._read.graphs import subgraphs

# The positions of each weight and of its zero point.
_WEIGHTS = {
    "DynamicQuantizeLSTM": [(1, 9), (2, 11)],
    "DynamicQuantizeMatMul": [(1, 3)],
    "MatMulInteger": [(1, 3)],
    "MatMulIntegerToFloat": [(1, 5)],
}


def with_unsigned_weights(model: ModelProto) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model)
    _shift(result.graph, ChainMap())
    return result


def _shift(graph: GraphProto, outer: Any) -> None:
    stored = outer.new_child({tensor.name: tensor for tensor in graph.initializer})
    stored.update((n.output[0], n.attribute[0].t) for n in graph.node if n.op_type == "Constant")
    for node in graph.node:
        for inner in subgraphs(node):
            _shift(inner, stored)
        for positions in _WEIGHTS.get(node.op_type, ()):
            node.input.extend([""] * (positions[1] + 1 - len(node.input)))
            zero = numpy_helper.from_array(np.zeros((), np.int8))
            pair = [stored.get(name) if (name := node.input[i]) else zero for i in positions]
            if all(tensor and tensor.data_type == TensorProto.INT8 for tensor in pair):
                for position, tensor in zip(positions, pair, strict=True):
                    node.input[position] = name = uuid.uuid4().hex
                    shifted = np.asarray(
                        numpy_helper.to_array(tensor).view(np.uint8) ^ np.uint8(128)
                    )
                    graph.initializer.append(numpy_helper.from_array(shifted, name))
