"""What a model's graph says about how closely two right runtimes can agree."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from onnx import GraphProto, NodeProto

from .._read.graphs import RANDOM_OPERATORS, names_read, nodes_in_order, walk
from .._read.quantised import is_dynamically_quantised, operators_of
from .._read.tensors import TORCH_DTYPES


@dataclass(frozen=True)
class Traits:
    random_outputs: frozenset[str]
    half_types: dict[str, set[torch.dtype]]  # by value, those that it was computed in on the way
    has_int8_products: bool
    is_dynamically_quantised: bool
    rounds_to_steps: bool  # as a statically quantised model does

    @classmethod
    def read(cls, graph: GraphProto) -> "Traits":
        random: set[str] = set()
        stored = {tensor.name: _halves([tensor.data_type]) for tensor in graph.initializer}
        halves = {info.name: _halves([info.type.tensor_type.elem_type]) for info in graph.input}
        for node in nodes_in_order(graph):
            read, inner = names_read(node), list(walk([node]))
            if any(map(_is_random, inner)) or not random.isdisjoint(read):
                random.update(filter(None, node.output))
            attributes = [attribute for each in inner for attribute in each.attribute]
            own = _halves(a.i if a.name == "to" else a.t.data_type for a in attributes)
            if node.op_type == "Constant":
                stored[node.output[0]] = own
                continue
            # A weight that is only stored in a half type, and cast before use, rounds nothing.
            sources = [halves] if node.op_type == "Cast" else [halves, stored]
            own = own.union(*(table.get(name, ()) for table in sources for name in read))
            halves.update(dict.fromkeys(filter(None, node.output), own))
        has_int8_products = any(map(_multiplies_int8, walk(graph.node)))
        quantised = is_dynamically_quantised(graph), "QuantizeLinear" in operators_of(graph)
        return cls(frozenset(random), halves, has_int8_products, *quantised)

    @property
    def all_half_types(self) -> set[torch.dtype]:
        return set().union(*self.half_types.values())


def _halves(codes: Iterable[int]) -> set[torch.dtype]:
    return {torch.float16, torch.bfloat16}.intersection(map(TORCH_DTYPES.get, codes))


def _is_random(node: NodeProto) -> bool:
    return node.op_type in RANDOM_OPERATORS


def _multiplies_int8(node: NodeProto) -> bool:
    is_product = any(
        word in node.op_type for word in ("MatMul", "Conv", "Gemm", "LSTM", "Attention")
    )
    return is_product and (node.op_type.startswith(("Q", "DynamicQ")) or "Integer" in node.op_type)
