"""Finds the float layers that a dynamically quantised model stands for."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnx.helper import make_node

from .graphs import name_of_operator, subgraphs, walk

# Of our own: (integers - zero point) * scale, which stays a call so that the weights stay small.
WEIGHTS = "onnxrnn.QuantisedWeights"
_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_PRODUCT = "com.microsoft.DynamicQuantizeMatMul"
_SCALED_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
RUNTIME_OPERATORS = frozenset({_LSTM, _PRODUCT, _SCALED_PRODUCT})
_MOVES = ("Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_FLOAT_FORMS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}

# Adds the nodes for a weight, from its integers, scale, zero point and kind, and returns its name.
WeightWriter = Callable[["Nodes", str, str, str, str], str]


def operators_of(graph: GraphProto) -> set[str]:
    return set(map(name_of_operator, walk(graph.node)))


def is_dynamically_quantised(graph: GraphProto) -> bool:
    return not operators_of(graph).isdisjoint({"DynamicQuantizeLinear", *RUNTIME_OPERATORS})


def for_conversion(model: ModelProto, trainable: bool) -> ModelProto:
    """ONNX's own integer operators stay exact in a model that is not recurrent.

    Saved state dicts fix which layers each of the two rewrites takes.
    """
    if not is_dynamically_quantised(model.graph):
        return model
    if trainable:
        return in_float(model, as_trained_node)
    operators = operators_of(model.graph)
    recurrent, fused = operators & {"LSTM", "GRU", "RNN"}, operators & RUNTIME_OPERATORS
    if fused or (recurrent and "ConvInteger" in operators):
        model = in_float(model, as_own_node)
    is_recurrent = recurrent or fused or operators & {"Loop", "Scan"}
    return in_float(model, as_stand_in) if is_recurrent else model


def as_own_node(nodes: "Nodes", integers: str, scale: str, zero: str, kind: str) -> str:
    return nodes.add("QuantisedWeights", integers, scale, zero, domain="onnxrnn", kind=kind)


def as_trained_node(nodes: "Nodes", integers: str, scale: str, zero: str, kind: str) -> str:
    """With this, embeddings are rewritten too, as training needs their whole table."""
    return as_own_node(nodes, integers, scale, zero, kind)


def as_stand_in(nodes: "Nodes", integers: str, scale: str, zero: str, sums: str) -> str:
    """With this, each exact layer of the main graph stays, beside a float one that replaces it."""
    return nodes.add("WeightsToPack", integers, scale, zero, sums, domain="onnxrnn")


def as_standard_nodes(nodes: "Nodes", integers: str, scale: str, zero: str, kind: str) -> str:
    def floats(name: str, is_setting: bool) -> str:
        name = nodes.add("Cast", name, to=TensorProto.FLOAT)
        if kind == "plain" or not is_setting:
            return name
        shape = TensorProto(data_type=TensorProto.INT64, dims=[3], int64_data=[0, 1, -1])
        return nodes.add("Reshape", name, nodes.add("Constant", value=shape))

    steps = floats(integers, False)
    steps = nodes.add("Sub", steps, floats(zero, True)) if zero else steps
    weights = nodes.add("Mul", steps, floats(scale, True))
    return nodes.add("Transpose", weights, perm=[0, 2, 1]) if kind == "recurrent" else weights


def in_float(model: ModelProto, write_weight: WeightWriter) -> ModelProto:
    """A copy whose layers take their inputs as they come. What it no longer needs stays, unused."""
    result = ModelProto()
    result.CopyFrom(model)
    taken = {name for node in walk(model.graph.node) for name in (*node.input, *node.output)}
    names = (name for number in itertools.count() if (name := f"float_{number}") not in taken)
    _rewrite(result.graph, ChainMap(), names, write_weight)
    return result


class Nodes(list[NodeProto]):
    def __init__(self, names: Iterator[str]) -> None:
        self._names = names

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.append(make_node(op_type, inputs, [name := next(self._names)], **attributes))
        return name


def _rewrite(graph: GraphProto, outer: Any, names: Iterator[str], write: WeightWriter) -> None:
    sources = outer.new_child(dict.fromkeys(info.name for info in graph.input))
    sources.update((tensor.name, tensor) for tensor in graph.initializer)
    sources.update((name, node) for node in graph.node for name in node.output if name)
    rewritten: list[NodeProto] = []
    for node in graph.node:
        for inner in () if write is as_stand_in else subgraphs(node):
            _rewrite(inner, sources, names, write)
        nodes = Nodes(names)
        _Layer(node, sources, nodes, write).rewrite()
        if nodes:
            nodes[-1].output[:], nodes[-1].name = node.output, node.name
        rewritten += nodes or [node]
    graph.MergeFrom(GraphProto(node=rewritten))
    del graph.node[: len(graph.node) - len(rewritten)]


class _Layer:
    """Writes the float form of the layer that a node ends, if it ends one."""

    def __init__(self, node: NodeProto, sources: Any, nodes: Nodes, write: WeightWriter) -> None:
        self._node, self._sources, self._nodes, self._write = node, sources, nodes, write

    def rewrite(self) -> None:
        name, inputs = name_of_operator(self._node), _inputs_of(self._node)
        if name == _LSTM:
            W = self._write(self._nodes, inputs[1], inputs[8], inputs[9], "recurrent")
            R = self._write(self._nodes, inputs[2], inputs[10], inputs[11], "recurrent")
            self._nodes.add("LSTM", inputs[0], W, R, *inputs[3:8])
            self._nodes[-1].attribute.extend(self._node.attribute)
        elif name == _PRODUCT:
            self._product(*inputs[:5])
        elif name == _SCALED_PRODUCT:
            self._scaled_product(*inputs[:7])
        elif name == "Mul":
            for sums, scales in itertools.permutations(inputs[:2]):
                self._integer_layer(self._source(sums, "Cast"), self._source(scales, "Mul"))
        elif name == "DequantizeLinear" and self._write is as_trained_node:
            self._embedding(*inputs[:3])

    def _source(self, name: str, *operators: str) -> NodeProto | None:
        node = self._sources.get(name)
        return node if isinstance(node, NodeProto) and name_of_operator(node) in operators else None

    def _sizes(self, name: str) -> list[int] | None:
        """Of a constant."""
        node = self._source(name, "Constant")
        tensor = node.attribute[0].t if node else self._sources.get(name)
        return list(tensor.dims) if isinstance(tensor, TensorProto) and tensor.data_type else None

    def _unquantised(self, integers: str, scale: str, zero: str) -> str | None:
        node = self._source(integers, "DynamicQuantizeLinear")
        return node.input[0] if node and node.output == [integers, scale, zero] else None

    def _product(self, x: str, integers: str, scale: str, zero: str, bias: str) -> None:
        product = self._nodes.add(
            "MatMul", x, self._write(self._nodes, integers, scale, zero, "plain")
        )
        if bias:
            self._nodes.add("Add", product, bias)

    def _scaled_product(self, a: str, b: str, a_scale: str, b_scale: str, *rest: str) -> None:
        a_zero, b_zero, bias = rest
        if x := self._unquantised(a, a_scale, a_zero):
            return self._product(x, b, b_scale, b_zero, bias)
        add = self._nodes.add
        sums = add("Cast", add("MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
        product = add("Mul", sums, add("Mul", a_scale, b_scale))
        if bias:
            add("Add", product, bias)

    def _integer_layer(self, cast: NodeProto | None, scales: NodeProto | None) -> None:
        if not (cast and scales):
            return
        if not any(a.name == "to" and a.i == TensorProto.FLOAT for a in cast.attribute):
            return
        sums, bias = self._without_bias(cast.input[0], scales)
        if not (layer := self._source(sums, *_FLOAT_FORMS)):
            return
        a, integers, a_zero, zero = _inputs_of(layer)[:4]
        is_product = layer.op_type == "MatMulInteger"
        for a_scale, scale in itertools.permutations(_inputs_of(scales)[:2]):
            x, sizes = self._unquantised(a, a_scale, a_zero), self._sizes(integers)
            # One number, or for a product one for each column.
            shapes = [[], [1], *[sizes[-1:]] * (is_product and len(sizes) > 1)] if sizes else []
            if x and all(self._sizes(name) in shapes for name in (scale, zero or scale)):
                self._float_layer(layer, x, (integers, scale, zero), bias)

    def _float_layer(
        self, layer: NodeProto, x: str, parts: tuple[str, str, str], bias: list[str]
    ) -> None:
        add, stands_in = self._nodes.add, self._write is as_stand_in
        weights = self._write(self._nodes, *parts, layer.output[0] if stands_in else "plain")
        result = add(_FLOAT_FORMS[layer.op_type], x, weights)
        self._nodes[-1].attribute.extend(layer.attribute)
        if bias:
            floats = add("Unfolded", bias[0], domain="onnxrnn") if stands_in else bias[0]
            result = add("Add", result, add("Reshape", floats, bias[1]) if bias[1:] else floats)
        if stands_in:
            add("InPlaceOf", result, add("Mul", *self._node.input), domain="onnxrnn")

    def _without_bias(self, sums: str, scales: NodeProto) -> tuple[str, list[str]]:
        """Early quantisers add a bias to the sums, in whole steps of their scale.

        Returns the plain sums, and the float bias with any shape that it is given.
        """
        add = self._source(sums, "Add")
        if not add or self._write not in (as_stand_in, as_standard_nodes):
            return sums, []
        has_one_scale = any(self._sizes(name) in ([], [1]) for name in scales.input)
        for plain, steps in itertools.permutations(add.input):
            reshape = self._source(steps, "Reshape") if has_one_scale else None
            cast = self._source(reshape.input[0] if reshape else steps, "Cast")
            whole = cast and self._source(cast.input[0], "Floor", "Round")
            ratio = whole and self._source(whole.input[0], "Div")
            divisor = ratio and self._source(ratio.input[1], "Mul")
            if ratio and divisor and sorted(divisor.input) == sorted(scales.input):
                return plain, [ratio.input[0], *(reshape.input[1:] if reshape else ())]
        return sums, []

    def _embedding(self, integers: str, scale: str, zero: str) -> None:
        moves: list[NodeProto] = []
        while (move := self._source(integers, *_MOVES)) and move not in moves:
            moves.append(move)
            integers = move.input[0]
        if moves and self._sizes(integers) and self._sizes(scale) in ([], [1]):
            floats = self._write(self._nodes, integers, scale, zero, "plain")
            for move in reversed(moves):
                floats = self._nodes.add(move.op_type, floats, *move.input[1:])
                self._nodes[-1].attribute.extend(move.attribute)


def _inputs_of(node: NodeProto) -> list[str]:
    return [*node.input, *[""] * 12]
