"""Turns a builder's graph into a module."""

import operator
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch.modules import unsaved_buffers
from . import _runtime
from ._graph.builder import Builder
from ._graph.values import EXTERNAL, Value, place_of
from ._read.names import Namespace
from ._read.tensors import dtype_name

TENSORS = typing.List[Tensor]  # noqa: UP006  the form that FX writes as TorchScript reads it


def assemble_model(
    b: Builder, name_of: Callable[[Tensor], str], is_stored: Callable[[Tensor], bool], source: str
) -> tuple[_runtime.ConvertedModule, dict[str, Tensor]]:
    """The module, and the tensor from which each of its members was made."""
    externals = _place_externals(b)
    names = Namespace()
    unsaved = {id(x): f"_like_{dtype_name(dtype)}" for dtype, x in b.unsaved.items()}
    members: dict[str, Any] = {}
    holders: dict[Any, str] = {}
    copies, folded, origins = {}, [], {}
    # Parameters choose first, so that their names do not depend on what was folded.
    for node in sorted(externals, key=lambda x: not isinstance(x.meta[EXTERNAL], nn.Parameter)):
        tensor = node.meta[EXTERNAL]
        # A repeated tensor claims a name too, or the later keys would differ from saved ones.
        name = unsaved.get(id(tensor)) or names.claim(name_of(tensor))
        is_weight = tensor.numel() > 0 and 0 not in tensor.stride()  # not one number, spread out
        holder = holders.setdefault(place_of(tensor), name) if is_weight else name
        origins[name] = tensor
        if holder != name:
            copies[name] = holder
        elif isinstance(tensor, nn.Parameter):
            members[name] = tensor
        else:
            members[name] = tensor.clone(memory_format=torch.contiguous_format)
            if tensor.is_floating_point() and tensor.numel() > 1 and not is_stored(tensor):
                folded.append(name)
        _substitute(node, "get_attr", holder)
    module = _assemble(b, members, source)
    unsaved_buffers(module).update(members.keys() & unsaved.values())
    module._copies, module._folded = copies, folded
    return module, origins


def assemble_subgraphs(
    builders: list[Builder], arguments: list[fx.Node]
) -> tuple[list[nn.Module], list[Value]]:
    """Modules that all take one list, [*arguments, *operands], and the operands to pass."""
    externals = [_place_externals(b) for b in builders]
    sources = {id(node.meta[EXTERNAL]): node.meta[EXTERNAL] for each in externals for node in each}
    positions = {key: position for position, key in enumerate(sources, len(arguments))}
    for b, nodes in zip(builders, externals, strict=True):
        with b.graph.inserting_before(None):
            values = b.graph.placeholder("values", TENSORS)
        b.graph.output_node().type = TENSORS
        for node in nodes:
            position = positions[id(node.meta[EXTERNAL])]
            _substitute(node, "call_function", operator.getitem, values, position)
        for position, node in enumerate(arguments):
            _substitute(node, "call_function", operator.getitem, values, position)
    return [_assemble(b, {}, "") for b in builders], list(sources.values())


def _place_externals(b: Builder) -> list[fx.Node]:
    """The graph's stand-ins, each moved to its first use."""
    externals: dict[fx.Node, None] = {}
    for node in list(b.graph.nodes):
        for argument in node.all_input_nodes:
            if EXTERNAL in argument.meta and argument not in externals:
                externals[argument] = None
                node.prepend(argument)
    for node in list(b.graph.nodes):
        if EXTERNAL in node.meta and node not in externals:
            b.graph.erase_node(node)
    return list(externals)


def _substitute(node: fx.Node, op: str, target: Any, *args: Any) -> None:
    with node.graph.inserting_before(node):
        node.replace_all_uses_with(node.graph.create_node(op, target, args))
    node.graph.erase_node(node)


def _assemble(b: Builder, members: dict[str, Any], source: str) -> _runtime.ConvertedModule:
    # A copy, since outer graphs still read the `meta` of this one's nodes.
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in b.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        name = node.name if node.op == "placeholder" else None
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name, node.type)
    return _runtime.assemble(graph, members | b.modules, source).eval()
