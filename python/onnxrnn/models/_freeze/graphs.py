"""Replaces an FX graph's recurrent calls on constant weights by packed layers."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from ..._packed import CALL_INPUTS, Packed, pack_call
from .._runtime import ConvertedModule, If, Loop

_OPERATORS = {
    target: name
    for name in ("lstm", "gru", "rnn")
    for target in (getattr(torch.ops.onnxrnn, name), getattr(torch.ops.onnxrnn, name).default)
}
_WEIGHTS = ("W", "R", "B", "P")


class _Varies(Exception):
    """A value is not the same in every call."""


class _Constants:
    """Computes the nodes that follow from a module's members alone."""

    def __init__(self, module: fx.GraphModule, outer: "_Constants | None", operands: Any) -> None:
        self._module, self._outer = module, outer
        self._operands: dict[int, fx.Node] = operands  # of a subgraph, by their place in its list
        self._known: dict[fx.Node, Any] = {}
        self._varying: set[fx.Node] = set()
        for node in module.graph.nodes:
            is_call = node.op in ("call_function", "call_method")
            if not (node.op == "get_attr" or self._is_operand(node)) and (
                not is_call or not self._varying.isdisjoint(node.all_input_nodes)
            ):
                self._varying.add(node)

    def _is_operand(self, node: Any) -> bool:
        is_read = node.target is operator.getitem and node.args[0].op == "placeholder"
        return is_read and self._outer is not None and node.args[1] in self._operands

    def __getitem__(self, node: Any) -> Any:
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Any) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module)
        if node in self._varying:
            raise _Varies
        if self._outer and self._is_operand(node):
            return self._outer[self._operands[node.args[1]]]
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.__getitem__)
        before = torch.get_rng_state()
        if node.op == "call_method":
            result = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            result = node.target(*args, **kwargs)
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)
            raise _Varies
        return result


def pack_graph(module: fx.GraphModule, weights: torch.dtype) -> None:
    """In place. What only the packed calls needed is dropped."""
    members = {node.target for node in module.graph.find_nodes(op="get_attr")}
    _pack(module, _Constants(module, None, {}), weights, {})
    for name in members - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        owner, _, member = str(name).rpartition(".")
        delattr(module.get_submodule(owner), member)
    if isinstance(module, ConvertedModule):
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
        packed = [f"{n}.packed" for n, each in module.named_modules() if isinstance(each, Packed)]
        module._folded = [name for name in module._folded if hasattr(module, name)] + packed
        module._copies = {}


def _pack(module: Any, constants: _Constants, weights: torch.dtype, made: dict[Any, Any]) -> None:
    graph, names = module.graph, {}
    for node in list(graph.nodes):
        if node.op == "call_module":
            _pack_subgraphs(module.get_submodule(node.target), node, constants, weights, made)
        elif node.op == "call_function" and node.target in _OPERATORS:
            op = _OPERATORS[node.target]
            parameters = getattr(torch.ops.onnxrnn, op).default._schema.arguments
            arguments = dict(zip((each.name for each in parameters), node.args, strict=False))
            arguments |= node.kwargs
            inputs = tuple(arguments.pop(name, None) for name in CALL_INPUTS)
            try:
                arguments = dict(fx.map_arg(arguments, constants.__getitem__))
            except _Varies:
                continue
            tensors = {name: arguments.pop(name) for name in _WEIGHTS if name in arguments}
            # Nodes that share their weights share the packed layer. The entry keeps the ids taken.
            key = repr((op, {name: _identity(x) for name, x in tensors.items()}, arguments))
            if key not in made:
                made[key] = pack_call(op, tensors, weights, arguments), tensors
            if key not in names:
                names[key] = _free_name(module)
                module.add_module(names[key], made[key][0])
            sources = node.all_input_nodes
            node.op, node.target, node.args, node.kwargs = "call_module", names[key], inputs, {}
            _erase_if_unused(sources)
    module.recompile()


def _identity(tensor: Tensor | None) -> Any:
    return tensor if tensor is None else (tensor.data_ptr(), tensor.shape, tensor.stride())


def _free_name(module: Any) -> str:
    return f"_packed_{sum(name.startswith('_packed_') for name in module._modules)}"


def _pack_subgraphs(
    callee: Any, node: Any, constants: _Constants, weights: torch.dtype, made: dict[Any, Any]
) -> None:
    """A subgraph takes one list, which ends with the operands that its caller passes."""
    subgraphs: list[Any]
    if isinstance(callee, If):
        subgraphs, position, first = [callee.then_branch, callee.else_branch], 1, 0
    elif isinstance(callee, Loop):
        subgraphs, position = [callee.body], 4
        first = 1 + len(node.args[3]) + sum(map(len, node.args[7:]))
    else:
        return
    operands = dict(enumerate(node.args[position], first))
    reads = []
    for each in subgraphs:
        _pack(each, _Constants(each, constants, operands), weights, made)
        reads += each.graph.find_nodes(op="placeholder")[0].users
    kept = sorted({read.args[1] for read in reads} & operands.keys())
    places = {old: new for new, old in enumerate(kept, first)}
    for read in reads:
        read.update_arg(1, places.get(read.args[1], read.args[1]))
    node.update_arg(position, [operands[old] for old in kept])
    _erase_if_unused(list(operands.values()))
    for each in subgraphs:
        each.recompile()


def _erase_if_unused(nodes: list[fx.Node]) -> None:
    while nodes:
        node = nodes.pop()
        if not node.users and node.op != "placeholder" and not node._erased:
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
