"""Ends the model's graph."""

import operator

import torch
from torch import fx

from .. import _runtime
from .._graph.builder import Builder
from .._graph.values import Value, dtype_of

_VIEWS = frozenset(
    {"expand", "expand_as", "flatten", "narrow", "permute", "reshape", "select", "squeeze", "t"}
    | {"to", "unsqueeze", operator.getitem, torch.movedim, torch.split, _runtime.unsqueeze}
)


def return_outputs(b: Builder, outputs: list[Value]) -> None:
    # A caller who changes an output in place must not change the module.
    results = [
        b.emit("clone", x) if dtype_of(x) and _may_alias_member(x) else x
        for x in b.localize(outputs)
    ]
    b.graph.output(results[0] if len(results) == 1 else tuple(results))


def _may_alias_member(node: fx.Node) -> bool:
    if node.target in _VIEWS and node.op != "placeholder":
        return _may_alias_member(node.all_input_nodes[0])
    return node.op == "get_attr" or (node.op == "call_module" and node.target[:5] != "_node")  # type: ignore[index]
