"""What a model's graph says about how closely two right runtimes can agree."""

from dataclasses import dataclass

import torch
from onnx import GraphProto, NodeProto

from .._read.graphs import RANDOM_OPERATORS, names_read, nodes_in_order, walk
from .._read.tensors import TORCH_DTYPES


@dataclass(frozen=True)
class Traits:
    random_outputs: frozenset[str]
    half_types: frozenset[torch.dtype]  # that it computes in, whatever its outputs' types
    has_int8_products: bool

    @classmethod
    def read(cls, graph: GraphProto) -> "Traits":
        random: set[str] = set()
        for node in nodes_in_order(graph):
            if any(map(_is_random, walk([node]))) or not random.isdisjoint(names_read(node)):
                random.update(filter(None, node.output))
        # Arithmetic in a half type begins with a Cast to it, or with an input that has it.
        codes = {info.type.tensor_type.elem_type for info in graph.input}
        codes.update(a.i for node in walk(graph.node) for a in node.attribute if a.name == "to")
        halves = {TORCH_DTYPES.get(code) for code in codes} & {torch.float16, torch.bfloat16}
        return cls(
            frozenset(random),
            frozenset(filter(None, halves)),
            any(map(_multiplies_int8, walk(graph.node))),
        )


def _is_random(node: NodeProto) -> bool:
    return node.op_type in RANDOM_OPERATORS


def _multiplies_int8(node: NodeProto) -> bool:
    is_product = any(
        word in node.op_type for word in ("MatMul", "Conv", "Gemm", "LSTM", "Attention")
    )
    return is_product and (node.op_type.startswith(("Q", "DynamicQ")) or "Integer" in node.op_type)
