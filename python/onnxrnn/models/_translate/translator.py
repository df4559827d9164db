"""Walks an ONNX graph, folding what is constant and writing FX nodes for the rest."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from onnx import GraphProto, NodeProto, TypeProto
from torch import Tensor, fx, nn

from .._graph.builder import Builder
from .._graph.operation import Operation
from .._graph.values import INITIAL, Scope, Unknown, Value, dtype_of, initial_of, shape_of
from .._read.graphs import RANDOM_OPERATORS, domain_of, name_of_operator, nodes_in_order, walk
from .._read.names import describe
from .._read.outputs import ABSENT
from .._read.quantised import RUNTIME_OPERATORS, WEIGHTS
from .._read.stored import Place
from .._read.tensors import from_proto, from_sparse_proto
from . import function_bodies, onnx2fx, size_arithmetic
from .control_flow import CONTROL_FLOW
from .gradients import GradientPaths
from .handlers import AFTER_USERS, HANDLERS
from .loop_lists import join_lists_in_loops
from .onnx2fx_forms import FORMS
from .type_inference import TypeInference, is_fully_known, least_bytes
from .unread import unread_attributes
from .weights import Weights

MAX_FOLDED_BYTES = 256 * 2**20  # one constant
MAX_FOLDED_BYTES_IN_ALL = 2 * 2**30
_ALWAYS_FOLDED_BYTES = 1024  # shapes and axes must fold however much has been spent

_OWN = frozenset(
    {ABSENT, "Constant", "Shape", "Size", *CONTROL_FLOW, *HANDLERS, *RUNTIME_OPERATORS}
)
# These sum or square their input on the way to a result that float16 may well hold.
_WIDENED = frozenset(
    """GlobalLpPool LpNormalization LpPool LRN Mean QuantizeLinear ReduceLogSum ReduceProd
    Sum""".split()  # noqa: SIM905
)
_DEFINITION_FIRST = frozenset(
    {"SpaceToDepth"}
)  # onnx2fx lacks the mode of the opsets that define it


def unsupported_operators(nodes: Iterable[NodeProto], opsets: dict[str, int]) -> Counter[str]:
    return Counter(name_of_operator(node) for node in nodes if not _is_supported(node, opsets))


def _is_supported(node: NodeProto, opsets: dict[str, int]) -> bool:
    return (
        name_of_operator(node) in _OWN
        or onnx2fx.has_users_handler(node, opsets)
        or onnx2fx.has_checked_handler(node, opsets)
        or function_bodies.is_defined(node, opsets[""])
    )


class _NodeError(Exception):
    """Marks an error that already names its node."""


class _InvalidNode(_NodeError, ValueError):
    pass


class _UnsupportedNode(_NodeError, NotImplementedError):
    pass


class Translator:
    def __init__(self, opsets: dict[str, int], trains: Callable[[str], bool] | None) -> None:
        """`trains` chooses among the weights by their names."""
        self.opsets = opsets
        self.values: dict[str, Value] = {}
        self.rank_changing_loops: set[bytes] = set()
        self.unread: dict[tuple[str, str], str] = {}  # the first node, by operator and attribute
        self.gradient_paths = GradientPaths()
        self._weights = Weights(lambda x: trains(self.name_of(x))) if trains else None
        self._inference = TypeInference(opsets)
        self._importer = onnx2fx.Importer(opsets)
        self._names: dict[int, tuple[str, Tensor]] = {}  # holding the tensor keeps its id its own
        self._stored: dict[int, Place | None] = {}
        self._folded_bytes = 0

    def translate_model(
        self, b: Builder, graph: GraphProto, inputs: dict[str, Value]
    ) -> list[Value]:
        """A refusal lists every missing operator. One in an untaken branch does no harm."""
        try:
            return self.translate(b, graph, inputs)
        except _UnsupportedNode as error:
            if not (missing := unsupported_operators(walk(graph.node), self.opsets)):
                raise
            message = f"{error}. The model's unsupported operators are {sorted(missing)!a}"
            if any(name.startswith("com.microsoft.nchwc.") for name in missing):
                message += (
                    ". ONNX Runtime optimised it for one processor; convert the original, or one "
                    "optimised up to ORT_ENABLE_EXTENDED"
                )
            raise NotImplementedError(message) from error.__cause__

    def translate(
        self, b: Builder, graph: GraphProto, inputs: dict[str, Value], outer: Scope | None = None
    ) -> list[Value]:
        """Adds the graph to the builder, and returns its outputs."""
        scope: Scope = ChainMap() if outer is None else outer.new_child()
        for tensor in graph.initializer:
            self._store(scope, tensor.name, from_proto(tensor), tensor)
        for sparse in graph.sparse_initializer:
            dense = from_sparse_proto(sparse, MAX_FOLDED_BYTES)
            self._store(scope, sparse.values.name, dense, sparse)
        for name, value in inputs.items():
            self._bind(scope, name, value)
        for node in nodes_in_order(join_lists_in_loops(graph)):
            try:
                self._translate_node(b, node, scope)
            except _NodeError:
                raise
            except NotImplementedError as error:
                raise _UnsupportedNode(_naming(node, error)) from error
            except Exception as error:
                raise _InvalidNode(_naming(node, error)) from error
        return [self.as_trained(b, _look_up(scope, output.name)) for output in graph.output]

    def as_trained(self, b: Builder, value: Any) -> Any:
        return self._weights.trained(b, value) if self._weights else value

    def name_of(self, tensor: Tensor) -> str:
        return self._names.get(id(self._origin(tensor)), ("constant",))[0]

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where the model stores it, unless it was computed."""
        return self._stored.get(id(self._origin(tensor)))

    def _origin(self, tensor: Tensor) -> Tensor:
        if self._weights and isinstance(tensor, nn.Parameter):
            return self._weights.origin(tensor)
        return tensor

    def quantised_weights(self) -> list[str]:
        """Those that stay integers in training."""
        return (
            [self.name_of(tensor) for tensor in self._weights.integers()] if self._weights else []
        )

    def is_stored(self, tensor: Tensor) -> bool:
        return id(tensor) in self._stored

    def _bind(self, scope: Scope, name: str, value: Value) -> None:
        scope[name] = self.values[name] = value
        if isinstance(value, Tensor):
            self._names.setdefault(id(value), (name, value))

    def _store(self, scope: Scope, name: str, tensor: Tensor, place: Place | None) -> None:
        self._bind(scope, name, tensor)
        self._stored[id(tensor)] = place
        if self._weights:
            self._weights.note_stored(tensor)

    def _translate_node(self, b: Builder, node: NodeProto, scope: Scope) -> None:
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        op = Operation(node, self.opsets[""], inputs, trainable=self._weights is not None)
        is_standard = domain_of(node) == ""
        if is_standard and op.type == "Constant":
            self._store(scope, node.output[0], *_read_constant(op))
            return
        if name_of_operator(node) == ABSENT:
            raise _InvalidNode(
                f"outputs names {node.output[0]!a}, which only one branch of an If computes: "
                "choose that branch with constants= or input_shapes="
            )
        if self._weights:
            op = replace(op, inputs=self._weights.inputs_for(b, node, inputs))
        if is_standard and op.type in CONTROL_FLOW:
            results = CONTROL_FLOW[op.type](self, b, op, scope)
        else:
            results = self._compute(b, op)
            self._track_initial_values(b, op, results)
        for name in unread_attributes(op):
            self.unread.setdefault((op.type, name), describe(node))
        if self._weights:
            self.gradient_paths.note(op, results)
        if self._weights and name_of_operator(node) == WEIGHTS and isinstance(results[0], Tensor):
            results = [floats := self._weights.dequantised(inputs[0], results[0])]
            self._store(ChainMap(), node.input[0], floats, None)  # to take that name
        for position, name in enumerate(node.output):
            if name:
                self._bind(scope, name, results[position])

    def _compute(self, b: Builder, op: Operation) -> list[Any]:
        op = replace(op, inferred=self._inference.infer(op.node, op.inputs))
        results = size_arithmetic.compute(b, op) if domain_of(op.node) == "" else None
        if results is None:
            b.folding = self._may_fold(b, op)
            results = self._handle_widened(b, op) if _overflows(op) else self._handle(b, op)
            b.folding = True
        results = results if isinstance(results, list) else [results]
        for result, inferred in zip(results, op.inferred, strict=False):
            self._inference.record(b, result, inferred)
        return results

    def _handle_widened(self, b: Builder, op: Operation) -> list[Any]:
        x = op.inputs[0]
        wide = b.typed(b.call("float", x), torch.float32, shape_of(x))
        results = self._handle(b, replace(op, inputs=[wide, *op.inputs[1:]]))
        result = results[0] if isinstance(results, list) else results
        return [result if op.type == "QuantizeLinear" else b.call("to", result, x)]

    def _handle(self, b: Builder, op: Operation) -> Any:
        name, domain = name_of_operator(op.node), domain_of(op.node)
        problem = (
            f"this operator is not supported (domain {domain!a}, opset {self.opsets.get(domain)})"
        )
        is_users = onnx2fx.has_users_handler(op.node, self.opsets)
        if name in HANDLERS and not (is_users and name in AFTER_USERS):
            try:
                return HANDLERS[name](b, op)
            except Unknown as unknown:
                problem = f"{unknown} must be known; fix it with constants= or input_shapes="
        is_defined = function_bodies.is_defined(op.node, op.opset)
        if is_users:
            return self._importer.convert(b, op)
        if onnx2fx.has_checked_handler(op.node, self.opsets) and not (
            is_defined and name in _DEFINITION_FIRST
        ):
            if (unfit := FORMS[name].problem(op)) is None:
                return self._importer.convert(b, op)
            raise NotImplementedError(problem if name in HANDLERS else unfit)
        if not is_defined:
            raise NotImplementedError(problem)
        types = [None if x is None else self._inference.type_of(x) for x in op.inputs]
        graph = function_bodies.expand(op.node, op.opset, [each or TypeProto() for each in types])
        op.read.update(function_bodies.attributes_of(op.node, op.opset))
        given = zip(graph.input, (x for x in op.inputs if x is not None), strict=True)
        b.folding = True  # decided for each node of the definition
        try:
            return op.with_blanks(self.translate(b, graph, {info.name: x for info, x in given}))
        except _NodeError as error:  # it names a node that is not in the model
            raise error.__cause__ or error from None

    def _may_fold(self, b: Builder, op: Operation) -> bool:
        if op.type in RANDOM_OPERATORS:
            return False
        wanted = [each for each, name in zip(op.inferred, op.node.output, strict=True) if name]
        size = sum(least_bytes(each) or 0 for each in wanted)
        if not b.folds(op.inputs):  # a handler may still fold its own small tables
            return size <= MAX_FOLDED_BYTES
        budget = min(MAX_FOLDED_BYTES, MAX_FOLDED_BYTES_IN_ALL - self._folded_bytes)
        if size > max(budget, _ALWAYS_FOLDED_BYTES) or not all(map(is_fully_known, wanted)):
            return False
        self._folded_bytes += size
        return True

    def _track_initial_values(self, b: Builder, op: Operation, results: list[Any]) -> None:
        """Folds a node on weights as well, for the users that must not be trained through."""
        if not self._weights or b.folds(op.inputs):
            return
        initials = [initial_of(value) for value in op.inputs]
        if all(a is None or c is not None for a, c in zip(op.inputs, initials, strict=True)):
            folded = self._compute(b, replace(op, inputs=initials))
            for result, initial in zip(results, folded, strict=False):
                if isinstance(result, fx.Node) and isinstance(initial, Tensor):
                    result.meta[INITIAL] = initial


def _overflows(op: Operation) -> bool:
    is_standard = domain_of(op.node) == "" and op.type in _WIDENED
    return is_standard and dtype_of(op.inputs[0]) in (torch.float16, torch.bfloat16)


def _look_up(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise ValueError(f"nothing in the model gives the value {name!a}")
    return scope[name]


def _naming(node: NodeProto, error: Exception) -> str:
    message = str(error)
    return message if message.startswith(f"{node.op_type} node") else f"{describe(node)}: {message}"


def _read_constant(op: Operation) -> tuple[Tensor, Place]:
    if len(names := [attribute.name for attribute in op.node.attribute]) != 1:
        raise ValueError(f"expected one attribute, got {names!a}")
    value = op.attribute(name := names[0])
    if name == "value":
        return from_proto(value), value
    if name == "sparse_value":
        return from_sparse_proto(value, MAX_FOLDED_BYTES), value
    if name not in ("value_int", "value_ints", "value_float", "value_floats"):
        raise NotImplementedError(f"constants given by {name!a} are not supported")
    dtype = torch.float32 if "float" in name else torch.int64
    return torch.tensor(value, dtype=dtype), op.node.attribute[0]
