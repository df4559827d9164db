"""Rewrites what `torch.export` captures as an FX module that TorchScript compiles."""

import operator
import typing
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._torch import capture, pytree
from ..._torch.operators import HigherOrderOperator
from ..._torch.scripting import scriptable_assert
from .. import _runtime
from .._read.names import Namespace
from .program import export_without_assumptions

_aten = torch.ops.aten
_REPLACEMENTS: dict[Any, Any] = {
    _aten.sym_size.int: _aten.size,
    _aten.sym_numel.default: _aten.numel,
    _aten.sym_stride.int: _aten.stride,
    capture.ASSERT_SCALAR: scriptable_assert,
    torch.sym_float: torch.ops.aten.Float,
    torch.sym_int: torch.ops.aten.Int,
    torch.sym_max: torch.ops.prim.max,
    torch.sym_min: torch.ops.prim.min,
    torch.sym_not: torch.ops.aten.__not__,
}
_ONLY_FOR_COMPILERS = (
    capture.ASSERT_METADATA,
    _aten.sym_constrain_range_for_size.default,
)


def export_as_scriptable(module: nn.Module, inputs: tuple, dynamic_shapes: Any) -> fx.GraphModule:
    annotations = [annotation_of(value) for value in inputs]
    # So all that export assumes about sizes is stated in the program.
    program = export_without_assumptions(
        module, inputs, dynamic_shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    if any("functorch" in getattr(node.target, "__module__", "") for node in program.graph.nodes):
        program = program.run_decompositions({})  # which writes torch.vmap out
    exported = program.module(check_guards=False)

    graph = fx.Graph()
    names = Namespace(for_arguments=True)
    given = program.module_call_graph[0].signature.forward_arg_names or []  # type: ignore[union-attr]
    arguments = []
    for position, annotation in enumerate(annotations):
        name = names.claim(given[position] if position < len(given) else "argument")
        arguments.append(graph.create_node("placeholder", name, name=name, type_expr=annotation))
    tensors = [leaf for pair in zip(arguments, inputs, strict=True) for leaf in _leaves(*pair)]
    copies = dict(zip(exported.graph.find_nodes(op="placeholder"), tensors, strict=True))
    _check_sizes(graph, copies, program.range_constraints)

    results = _copy_calls(exported, graph, copies)
    graph.output(pytree.tree_unflatten(results, program.call_spec.out_spec))
    result = _runtime.ConvertedModule(exported, graph).train(module.training)
    if isinstance(module, _runtime.ConvertedModule):
        result.onnx_source = module.onnx_source  # type: ignore[assignment]
    return result


def _copy_calls(source: fx.GraphModule, graph: fx.Graph, copies: dict[fx.Node, Any]) -> Any:
    """Returns the copies of the results."""
    for node in source.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        if node.op == "output":
            return args[0]
        if node.target is torch.ops.higher_order.scan:
            copies[node] = _loop_for(source, node, graph, *args[1:4])
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not args[0]:
            inner: Any = source.get_submodule(node.args[1].target)
            given = dict(zip(inner.graph.find_nodes(op="placeholder"), args[2:], strict=True))
            results = _copy_calls(inner, graph, given)
            copies[node] = [graph.call_method("detach", (x,)) for x in results]
        elif node.target is operator.getitem and isinstance(args[0], list):
            copies[node] = args[0][args[1]]
        elif node.op == "get_attr" and isinstance(
            getattr(source, node.target, None), fx.GraphModule
        ):
            copies[node] = None
        elif node.op != "placeholder" and node.target not in _ONLY_FOR_COMPILERS:
            copies[node] = graph.create_node(node.op, _target(node), args, kwargs)


def _loop_for(
    owner: fx.GraphModule, scan: fx.Node, graph: fx.Graph, state: Any, xs: Any, others: Any
) -> fx.Node:
    """torch's scan as the loop of a converted model, which passes sizes as tensors."""
    name, *_, given = scan.args[:4]
    step: Any = owner.get_submodule(name.target)  # type: ignore[union-attr, arg-type]
    are_sizes = [not isinstance(getattr(x, "meta", {}).get("val"), Tensor) for x in given]  # type: ignore[union-attr]

    body = fx.Graph()
    values: Any = fx.Proxy(body.placeholder("values", list[Tensor]))
    copies = {}
    flags = [*[False] * (len(state) + len(xs)), *are_sizes]
    for i, node in enumerate(step.graph.find_nodes(op="placeholder")):
        value = values[1 + i].node
        copies[node] = body.call_function(_aten.Int, (value,)) if flags[i] else value
    results = _copy_calls(step, body, copies)
    ys = [body.call_method("unsqueeze", (y, 0)) for y in results[len(state) :]]
    body.output([values[0].node, *results[: len(state)], *ys])
    loop = _runtime.Loop("onnxrnn.scan", _runtime.ConvertedModule(step, body), False)
    owner.add_module(f"{scan.name}_loop", loop)

    def as_tensor(size: Any) -> fx.Node:
        return graph.call_function(torch.full, ([], size), {"dtype": torch.int64})

    operands = [
        as_tensor(x) if is_size else x for x, is_size in zip(others, are_sizes, strict=True)
    ]
    steps = graph.call_method("size", (xs[0], 0))
    empties = [graph.call_function(torch.empty, ([0],)) for _ in ys]
    arguments = steps, True, as_tensor(0), [*state], operands, [0] * len(ys), empties, [*xs]
    return graph.call_module(f"{scan.name}_loop", arguments)


def annotation_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, tuple):
        return typing.Tuple[tuple(map(annotation_of, value))]  # noqa: UP006  as TorchScript reads it
    raise TypeError(
        f"example_inputs must hold tensors or tuples of them, got {type(value).__name__}"
    )


def _leaves(node: fx.Node, value: Any) -> list[fx.Node]:
    if isinstance(value, Tensor):
        return [node]
    parts = (node.graph.call_function(operator.getitem, (node, i)) for i in range(len(value)))
    return [leaf for pair in zip(parts, value, strict=True) for leaf in _leaves(*pair)]


def _target(node: fx.Node) -> Any:
    if isinstance(node.target, HigherOrderOperator):
        raise RuntimeError(
            f"the module exports with {node.target.name()}, which TorchScript cannot hold; for an "
            "ONNX If, decide it with constants= or input_shapes="
        )
    if node.target in _REPLACEMENTS:
        return _REPLACEMENTS[node.target]
    return getattr(node.target, "overloadpacket", node.target)


def _check_sizes(graph: fx.Graph, inputs: dict[fx.Node, fx.Node], ranges: dict[Any, Any]) -> None:
    """Adds the checks that an exported program makes on its inputs, outside its graph."""
    symbols: dict[Any, Any] = {}
    for original, tensor in inputs.items():
        shape = original.meta["val"].shape
        sizes: list[Any] = [n if isinstance(n, int) else capture.expression_of(n) for n in shape]
        pattern = [-1 if getattr(size, "free_symbols", None) else int(size) for size in sizes]
        graph.call_function(_runtime.check_input, (tensor, original.name, pattern))
        for axis in (axis for axis, fixed in enumerate(pattern) if fixed < 0):
            size: Any = fx.Proxy(tensor).size(axis)
            expression = sizes[axis]
            (symbol,) = expression.free_symbols  # a Dim, or a linear function of one
            factor, offset = int(expression.coeff(symbol)), int(expression.subs(symbol, 0))
            root = symbols.setdefault(symbol, (size - offset) // factor)
            holds = size == root * factor + offset
            bounds = ranges[expression if expression in ranges else symbol]
            bounded = size if expression in ranges else root
            holds = holds & (bounded >= int(bounds.lower))
            if bounds.upper < 2**62:
                holds = holds & (bounded <= int(bounds.upper))
            message = f"axis {axis} of input {original.name} does not fit dynamic_shapes"
            graph.call_function(scriptable_assert, (holds.node, message))
