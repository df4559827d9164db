"""Inlines a model's own functions."""

import graphlib

import onnx
import onnx.inliner
from onnx import FunctionProto, ModelProto, NodeProto

from .graphs import domain_of, read_opsets, walk

MAX_INLINED_NODES = 1_000_000


def _callee(node: NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def inline_functions(model: ModelProto, label: str) -> ModelProto:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    # Functions that call each other can stand for exponentially many nodes, so count them first.
    calls = {key: [_callee(node) for node in walk(f.node)] for key, f in functions.items()}
    counts: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            counts[key] = sum(counts[callee] for callee in calls[key]) if key in calls else 1
    except graphlib.CycleError:
        raise ValueError(f"the functions of {label} call themselves") from None
    if sum(counts.get(_callee(node), 1) for node in walk(model.graph.node)) > MAX_INLINED_NODES:
        raise ValueError(f"the functions of {label} expand to over {MAX_INLINED_NODES:,} nodes")
    model = _spelled_out(model)
    try:
        inlined = onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the functions of {label} cannot be inlined: {error}") from None
    list(walk(inlined.graph.node))  # inlining can deepen the nesting
    return inlined


def _spelled_out(original: ModelProto) -> ModelProto:
    """A copy for ONNX's inliner, which drops default attributes and skips other opsets."""
    model = ModelProto()
    model.CopyFrom(original)
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    calls = [
        (caller, node, functions[_callee(node)])
        for caller in (None, *model.functions)
        for node in walk((caller or model.graph).node)
        if _callee(node) in functions
    ]
    for _, node, function in calls:
        given = {attribute.name for attribute in node.attribute}
        node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    _refuse_hidden_defaults(calls)
    for function in model.functions:
        _adopt_opset(function, read_opsets(model)[""])
    return model


def _refuse_hidden_defaults(
    calls: list[tuple[FunctionProto | None, NodeProto, FunctionProto]],
) -> None:
    """An attribute that one call leaves out may be passed on to a function that has a default."""
    absent: set[tuple[str, str]] = set()
    for _, node, function in calls:
        given = {attribute.name for attribute in node.attribute}
        absent.update((function.name, name) for name in function.attribute if name not in given)
    count = 0
    while count < (count := len(absent)):
        for caller, node, function in calls:
            for attribute in node.attribute:
                if caller is None or (caller.name, attribute.ref_attr_name) not in absent:
                    continue
                if attribute.name not in function.attribute:
                    raise NotImplementedError(
                        f"function {caller.name!a} passes on {attribute.ref_attr_name!a}, which a "
                        f"call leaves out, to {function.name!a}; give that attribute a default"
                    )
                absent.add((function.name, attribute.name))


def _adopt_opset(function: FunctionProto, opset: int) -> None:
    for entry in function.opset_import:
        if domain_of(entry) or entry.version == opset:
            continue
        for node in walk(function.node):
            if not domain_of(node) and _version(node, entry.version) != _version(node, opset):
                raise NotImplementedError(
                    f"function {function.name!a} has opset {entry.version} and the model {opset}, "
                    f"and {node.op_type!a} differs between them; onnx.inliner can convert it"
                )
        entry.version = opset


def _version(node: NodeProto, opset: int) -> int | None:
    is_known = onnx.defs.has(node.op_type, opset)
    return onnx.defs.get_schema(node.op_type, opset).since_version if is_known else None
