"""Replaces an FX graph's calls of layers on constant weights by packed layers."""

import hashlib
import itertools
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._operators.calls import RecurrentCall
from ..._packed import Packed, pack_call
from ..._torch.modules import is_erased
from .._graph.values import place_of
from .._runtime import ConvertedModule, If, Loop, copy_any, copy_each
from .._runtime.short_convolutions import as_product
from .constants import Constants, Varies
from .feedforward import LAYERS, Match


def pack_graph(module: fx.GraphModule, weights: torch.dtype) -> None:
    """In place. What only the packed calls needed is dropped."""
    members = {node.target for node in module.graph.find_nodes(op="get_attr")}
    packer = _Packer(weights, isinstance(module, ConvertedModule))
    packer.pack(module, Constants(module, None, {}))
    if packer.has_channels_last:
        _return_contiguous(module)
    called = {node.target for node in module.graph.nodes if node.op == "call_module"}
    for name in members - {node.target for node in module.graph.find_nodes(op="get_attr")}:
        owner, _, member = str(name).rpartition(".")
        # A submodule that is called may use its own member.
        if not any(f"{owner}.".startswith(f"{each}.") for each in called):
            delattr(module.get_submodule(owner), member)
    if isinstance(module, ConvertedModule):
        for name, parameter in list(module.named_parameters(recurse=False)):
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
        packed = [f"{n}.packed" for n, each in module.named_modules() if isinstance(each, Packed)]
        module._folded = [name for name in module._folded if hasattr(module, name)] + packed
        module._copies = {}
        if any(use.short for uses in packer.uses.values() for use in uses):
            module._recipes = module._recipes | {
                f"{place}.{name}".lstrip("."): _recipe_of(uses, f"{place}.".lstrip("."), module)
                for place, owner in module.named_modules()
                for (held_by, name), uses in packer.uses.items()
                if held_by is owner
            }


class _Use(NamedTuple):
    """A call of a packed layer."""

    was: str  # the name of the layer that version 0.2.0 called
    short: Match | None  # if it is a short convolution


def _recipe_of(uses: list[_Use], prefix: str, module: fx.GraphModule) -> dict[str, Any]:
    """As `short_convolutions.migrate` reads it."""
    steps = [step for use in uses if use.short for step in use.short.steps]
    keys = {x for _, *operands in steps for x in operands if isinstance(x, str)}
    recipe: dict[str, Any] = {
        "was": list(dict.fromkeys(prefix + use.was for use in uses)),
        "keys": sorted(key for key in keys if not hasattr(module, key)),
    }
    if (match := uses[0].short) is None:
        return recipe
    settings = {name: x for name, x in vars(match.layer).items() if name not in ("weight", "bias")}
    shape = list(match.layer.weight.shape)
    return recipe | {"shape": shape, "settings": settings, "steps": match.steps}


def _digest(layer: Packed) -> bytes:
    return hashlib.sha256(layer.packed.numpy().data).digest()


class _Packer:
    """Nodes that have the same weights share a packed layer, in subgraphs too."""

    def __init__(self, weights: torch.dtype, is_converted: bool) -> None:
        self._weights, self._is_converted = weights, is_converted
        self._made: dict[Any, Any] = {}
        self._names: dict[tuple[int, int], str] = {}
        self.has_channels_last = False
        self._old_names: dict[tuple[int, int], str] = {}
        self.uses: dict[tuple[fx.GraphModule, str], list[_Use]] = {}

    def pack(self, module: Any, constants: Constants) -> None:
        for node in list(module.graph.nodes):
            if node.op == "call_module":
                self._pack_subgraphs(module.get_submodule(node.target), node, constants)
            elif (call := RecurrentCall.of(node)) and not call.is_packed:
                self._pack_recurrent(module, node, call, constants)
            elif node.op == "call_function" and node.target in LAYERS and not is_erased(node):
                self._pack_feedforward(module, node, constants)
        module.recompile()

    def _pack_recurrent(
        self, module: Any, node: fx.Node, call: RecurrentCall, constants: Constants
    ) -> None:
        try:
            tensors, attributes = fx.map_arg((call.weights, call.attributes), constants.__getitem__)
        except Varies:
            return
        key = repr((call.name, {name: place_of(x) for name, x in tensors.items()}, attributes))
        if key not in self._made:  # the entry keeps the addresses taken
            self._made[key] = pack_call(call.name, tensors, self._weights, attributes), tensors
        self._call(module, node, self._made[key][0], call.inputs)

    def _pack_feedforward(self, module: Any, node: Any, constants: Constants) -> None:
        if (match := Match.read(node, constants, self._is_converted)) is None:
            return
        # The next convolution reads that layout fastest. Other code may need torch's, for `view`.
        channels_last = self._is_converted and match.layer.rank > 0
        if (layer := match.pack(self._weights, channels_last)) is None:
            return
        self.has_channels_last |= channels_last
        layer = self._made.setdefault(_digest(layer), layer)
        short = match if node.target is as_product else None
        for reader in match.size_readers:
            reader.update_arg(0, node)
        if match.last is not node:
            match.last.replace_all_uses_with(node)
            _erase_if_unused([match.last])
        self._call(module, node, layer, (match.source,), short)

    def _call(
        self,
        module: Any,
        node: fx.Node,
        layer: Packed,
        inputs: tuple[Any, ...],
        short: Match | None = None,
    ) -> None:
        if (key := (id(module), id(layer))) not in self._names:
            names = (f"_packed_{number}" for number in itertools.count(len(self._names)))
            self._names[key] = next(name for name in names if not hasattr(module, name))
            module.add_module(self._names[key], layer)
        self._note_use(module, self._names[key], layer, short)
        sources = node.all_input_nodes
        node.op, node.target, node.args, node.kwargs = "call_module", self._names[key], inputs, {}
        _erase_if_unused(sources)

    def _note_use(self, module: Any, name: str, layer: Packed, short: Match | None) -> None:
        """Version 0.2.0 shared short convolutions by their kernels, which shifts later numbers."""
        if short and (linear := short.as_linear().pack(self._weights, channels_last=False)):
            layer = self._made.setdefault(_digest(linear), linear)
        was = self._old_names.setdefault((id(module), id(layer)), f"_packed_{len(self._old_names)}")
        self.uses.setdefault((module, name), []).append(_Use(was, short))

    def _pack_subgraphs(self, callee: Any, node: Any, constants: Constants) -> None:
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
            self.pack(each, Constants(each, constants, operands))
            reads += each.graph.find_nodes(op="placeholder")[0].users
        kept = sorted({read.args[1] for read in reads} & operands.keys())
        places = {old: new for new, old in enumerate(kept, first)}
        for read in reads:
            read.update_arg(1, places.get(read.args[1], read.args[1]))
        node.update_arg(position, [operands[old] for old in kept])
        _erase_if_unused(list(operands.values()))
        for each in subgraphs:
            each.recompile()


def _return_contiguous(module: fx.GraphModule) -> None:
    """The callers' own code may depend on it."""
    output = module.graph.output_node()
    for result in output.all_input_nodes:
        if result.target not in (copy_any, copy_each, "contiguous"):
            with module.graph.inserting_before(output):
                output.replace_input_with(result, module.graph.call_method("contiguous", (result,)))
    module.recompile()


def _erase_if_unused(nodes: list[fx.Node]) -> None:
    while nodes:
        node = nodes.pop()
        if not node.users and node.op != "placeholder" and not is_erased(node):
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
