"""Gives counting loops their number of steps, and replaces loops over a cell by one call.

This runs on the assembled module and removes no member, so state dicts keep their keys.
"""

import copy
from typing import Any

from torch import fx

from .._passes.rewriting import remove_unused
from .._runtime import Loop
from .._runtime.checkpoints import snapshot_of
from .calls import LoopCall
from .counting import count_steps, scan_sequences
from .fusion import fuse
from .samples import Sample


def simplify_loops(root: Any) -> None:
    calls = [
        LoopCall(node, loop)
        for module in reversed([x for x in root.modules() if isinstance(x, fx.GraphModule)])
        for node in module.graph.nodes
        if node.op == "call_module" and isinstance(loop := getattr(module, node.target), Loop)
    ]
    if not calls:
        return
    before = snapshot_of(root)
    counted = [call for call in calls if _changed(call, count_steps)]
    samples = {call: Sample.of(call) for call in counted}
    late = {call: x for call, x in samples.items() if x and x.broadcasts_states}
    for call, sample in samples.items():
        if call not in late and not (sample and _changed(call, fuse, sample)):
            _changed(call, scan_sequences)
    # Version 0.2.0 kept the others as loops, and its frozen state dicts have their layers.
    for_freezing = _tidy_snapshot(root) if late else None
    for call, sample in late.items():
        if _changed(call, fuse, sample):
            root._for_freezing = for_freezing
        else:
            _changed(call, scan_sequences)
    for module in {call.node.graph.owning_module for call in calls}:
        _tidy(module)

    used = {number for call in counted for number in call.used_numbers}
    scalars = ((key, x.item()) for key, x in root.named_buffers(recurse=False) if x.dim() == 0)
    if numbers := {key: x for key, x in scalars if x in used}:
        root._before_loops = numbers, before


def _changed(call: LoopCall, change: Any, *arguments: Any) -> bool:
    with call.node.graph.inserting_before(call.node):
        return change(call, *arguments)


def _tidy_snapshot(root: Any) -> Any:
    other = copy.deepcopy(root, {id(x): x for x in (*root.parameters(), *root.buffers())})
    for module in other.modules():
        if isinstance(module, fx.GraphModule) and (module is other or list(module.children())):
            _tidy(module)
    return snapshot_of(other)


def _tidy(module: Any) -> None:
    remove_unused(module.graph)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    module.recompile()
