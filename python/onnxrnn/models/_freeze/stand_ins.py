"""Packs the float layers that stand in for a quantised model's exact ones, as `convert` ends.

Up to version 0.2.0 the exact layers ran. The module has been assembled with them, so its members
have the names that they had then, and `_runtime/checkpoints.py` can pack a state dict of that time.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from ..._packed import Packed
from .. import _runtime
from .._passes.quantised_layers import grid_of, in_place_of, is_same, weights_to_pack
from .._passes.rewriting import remove_unused
from .._runtime import checkpoints, graph_records
from .constants import Constants
from .feedforward import LAYERS, Match
from .graphs import _return_contiguous


def pack_stand_ins(module: Any) -> None:
    graph = module.graph
    if not (pairs := graph.find_nodes(op="call_function", target=in_place_of)):
        return
    checkpoints.forget_snapshots(module)
    for pair in pairs:
        pair.replace_all_uses_with(pair.args[0])
    remove_unused(graph)
    weights = graph.find_nodes(op="call_function", target=weights_to_pack)
    for node in weights:
        node.target = _runtime.dequantise
    recipe = graph_records.write(graph), [node.name for node in weights]
    layers = _pack(graph, recipe[1], dict(module.named_buffers(recurse=False)))
    for name, layer in layers.items():
        module.add_module(name, layer)
    remove_unused(graph)
    members = {node.target for node in graph.find_nodes(op="get_attr")}
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    retired = members - {node.target for node in graph.find_nodes(op="get_attr")}
    saved = set(module.state_dict())
    module._stand_ins = recipe, sorted(retired & saved), sorted(members & saved)
    for name in retired:
        delattr(module, name)
    module._folded = [name for name in module._folded if name not in retired]
    module._folded += [f"{name}.packed" for name in layers]
    if any(layer.form[0] > 0 for layer in layers.values()):  # a convolution
        _return_contiguous(module)
    module.recompile()


def packed_again(recipe: Any, members: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of the layers that `pack_stand_ins` would make from these members."""
    records, weights = recipe
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        layers = _pack(graph_records.read(records), weights, members)
    return {f"{name}.packed": layer.packed for name, layer in layers.items()}


def _pack(graph: fx.Graph, weights: list[str], members: dict[str, Tensor]) -> dict[str, Packed]:
    """Changes the graph. `weights` names the nodes that dequantise."""
    holder: Any = SimpleNamespace(**members, graph=graph)
    constants, layers = Constants(holder, None, {}), dict[str, Packed]()
    for node in list(graph.nodes):
        weight: Any = node.args[1] if node.target in LAYERS and len(node.args) > 1 else None
        if getattr(weight, "name", None) not in weights:
            continue
        if (match := Match.read(node, constants, True)) is None:
            continue
        # A layer that has absorbed a factor has left the file's grid, and stays in float.
        on_grid = match.layer.rank == 0 and torch.equal(match.layer.weight, constants[weight].t())
        read = on_grid and grid_of([constants[each] for each in weight.args], -2)
        storage, grids = (torch.int8, read[1:]) if read else (torch.float32, ())
        if (layer := match.layer.pack(storage, match.layer.rank > 0, grids)) is None:
            continue
        alike = (name for name, other in layers.items() if is_same(other, layer))
        layers.setdefault(name := next(alike, f"_quantised_{len(layers)}"), layer)
        for reader in match.size_readers:
            reader.update_arg(0, node)
        if match.last is not node:
            match.last.replace_all_uses_with(node)
        node.op, node.target, node.args, node.kwargs = "call_module", name, (match.source,), {}
    return layers
